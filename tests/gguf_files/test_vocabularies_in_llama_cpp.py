"""Compares the tokenizers of GGUF files with llama.cpp, on its real vocabularies, and for each pre-tokenizer."""

# ruff: noqa: RUF001 (The texts are meant to be awkward.)

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from modeling_tidar.chat.text import Detokenizer
from modeling_tidar.checkpoints.gguf import special_tokens
from modeling_tidar.checkpoints.gguf.header import read_header
from modeling_tidar.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS
from modeling_tidar.checkpoints.gguf.vocabulary import end_token_ids, tokenizer_of

if "LLAMA_CPP_SOURCE" not in os.environ:
    pytest.skip("needs llama.cpp's source in LLAMA_CPP_SOURCE", allow_module_level=True)
llama_cpp = pytest.importorskip("llama_cpp")

SOURCE = Path(os.environ["LLAMA_CPP_SOURCE"])
REAL = sorted(path for path in SOURCE.glob("models/ggml-vocab-*.gguf") if "bert" not in path.name)
SEPARATOR = "\n__ggml_vocab_test__\n"  # Between the texts of a vocabulary's test cases.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

PIECES = [
    *(" " * count for count in (1, 1, 1, 1, 2, 3, 4, 7, 17, 35)),
    *("\n" * count for count in (1, 1, 2, 3, 5, 33)),
    *("\t", "\t\t", "\r", "\r\n", " \n", "\u00a0", "\u3000", "\u2003", "\u2028", "\u0085", "\x0b", "\u200b", "\u200d"),
    *("1", "42", "007", "2024", "1234567", "3.14", "٣٤٥٦", "²", "½", "Ⅷ", "１２"),
    *("'s", "'S", "'t", "'re", "'RE", "'Ve", "'m", "'ll", "'lL", "'d", "'", "’s", "'ſ"),
    *("a", "I", "the", "Hello", "world", "camelCase", "HTTPServer", "snake_case", "ÜBER", "Straße", "naïve", "õ", "ǅ"),
    *(
        "привет",
        "МИР",
        "Ελλάδα",
        "中文",
        "我想",
        "ひらがな",
        "カタカナ",
        "한국어",
        "ไทยน้ำ",
        "हिन्दी",
        "مرحبا",
        "ＡＢ",
        "𐐀",
    ),
    *("e\u0301", "\u0308", "🦙", "😶‍🌫️", "✅", "🇩🇪", "€", "©", "\ue000", "𝒜"),
    *'.,!?;:/\\()[]{}<>|`~^$+=-_*&#@%"',
    *("...", "!!!", "://", "/\n", "```", "。", "，", "、", "…", "—", "“", "！", "।", "،"),
]


def awkward_texts(count, more=(), seed=0):
    generator = random.Random(seed)
    pieces = [*PIECES, *more]
    mixed = ("".join(generator.choices(pieces, k=generator.randint(2, 12))) for _ in range(count))
    return ["", *pieces, *mixed]


class LlamaCpp:
    def __init__(self, path):
        self._model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
        vocabulary = llama_cpp.llama_model_get_vocab(self._model.model)
        ids = range(self._model.n_vocab())
        self.ends = [index for index in ids if llama_cpp.llama_vocab_is_eog(vocabulary, index)]
        self._vocabulary = vocabulary

    def encode(self, text, add_special_tokens):
        data = text.encode()
        ids = (llama_cpp.llama_token * (len(data) * 3 + 8))()
        count = llama_cpp.llama_tokenize(self._vocabulary, data, len(data), ids, len(ids), add_special_tokens, True)
        return ids[:count]

    def decode(self, ids):
        """Joins the tokens' pieces, as llama.cpp does while it generates."""
        buffer = bytes(1024)
        pieces = []
        for index in ids:
            length = llama_cpp.llama_token_to_piece(self._vocabulary, index, buffer, len(buffer), 0, True)
            pieces.append(buffer[:length])
        return b"".join(pieces).decode(errors="replace")


def assert_agrees(path, count=300, more=()):
    """Returns our tokenizer for the file, once it has given llama.cpp's ids, texts and end tokens."""
    metadata = read_header(path).metadata
    tokenizer = tokenizer_of(metadata)
    reference = LlamaCpp(path)
    assert end_token_ids(metadata) == reference.ends

    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    has_prefix = metadata["tokenizer.ggml.model"] == "llama" and metadata.get("tokenizer.ggml.add_space_prefix", True)
    for text in awkward_texts(count, [*added[:12], *added[-4:], *more]):
        if any(token.rstrip for token in tokenizer.added_tokens_decoder.values()):
            # After Phi-3's marks llama.cpp strips only ASCII white space. We strip all, as the original does.
            text = "".join(letter for letter in text if letter.isascii() or not letter.isspace())
        assert tokenizer.encode(text) == reference.encode(text, True), repr(text)
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == reference.encode(text, False), repr(text)

        expected = reference.decode(ids).removeprefix(" " if has_prefix else "")
        assert tokenizer.decode(ids) == expected
        stream = Detokenizer(tokenizer, [])
        assert "".join(map(stream.add, ids)) + stream.pending_text() == expected
    return tokenizer


def write(path, model, tokens, types, name="tiny", **keys):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    writer.add_tokenizer_model(model)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    for key, value in keys.items():
        add = {bool: writer.add_bool, int: writer.add_uint32, str: writer.add_string, list: writer.add_array}
        add[type(value)](f"tokenizer.ggml.{key}", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def write_bpe(tmp_path_factory):
    """Writes a vocabulary that was learned without cutting words, so that a cut in the wrong place changes the ids."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=6000, initial_alphabet=alphabet, show_progress=False)
    learner.train_from_iterator(awkward_texts(2000), trainer)
    learned = json.loads(learner.to_str())["model"]
    words = [*learned["vocab"], "unmerged"]  # No merge leads to the last one.
    merges = [" ".join(pair) for pair in learned["merges"]]

    def write_file(marks=(), mark_type=CONTROL, **keys):
        tokens = [*words, "<bos>", "<stop>", "<think>", *marks, "[PAD1]"]
        types = [NORMAL] * len(words) + [CONTROL, CONTROL, USER_DEFINED] + [mark_type] * len(marks) + [UNUSED]
        keys = {"merges": merges, "bos_token_id": len(words), "eos_token_id": len(words) + 1} | keys
        keys = {key: value for key, value in keys.items() if value is not None}
        return write(tmp_path_factory.mktemp("bpe") / "tiny.gguf", "gpt2", tokens, types, **keys)

    return write_file


def test_the_source_has_its_vocabularies():
    assert sum(Path(f"{path}.inp").exists() for path in REAL) >= 14


@pytest.mark.parametrize("path", REAL, ids=lambda path: path.stem.removeprefix("ggml-vocab-"))
def test_a_real_vocabulary_gives_llama_cpps_ids(path):
    tokenizer = assert_agrees(path, more=["</s>"])
    if Path(f"{path}.inp").exists():
        texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
        expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
        assert tokenizer(texts, add_special_tokens=False)["input_ids"] == expected


@pytest.mark.parametrize("name", [None, *(name for name, rules in PRE_TOKENIZERS.items() if rules.is_byte_level)])
def test_each_pre_tokenizer_cuts_as_in_llama_cpp(write_bpe, name):
    assert_agrees(write_bpe(pre=name), more=["unmerged"])


def test_gemma_4s_pre_tokenizer_also_counts_under_the_model_gpt2(tmp_path):
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "<bos>", "a", "▁", "\n", "▁a", "a\n", "\n\n"]
    types = [BYTE] * 256 + [CONTROL] + [NORMAL] * 6
    keys = {"pre": "gemma4", "merges": ["a \n", "▁ a", "\n \n"], "bos_token_id": 256, "add_bos_token": False}
    assert_agrees(write(tmp_path / "tiny.gguf", "gpt2", tokens, types, **keys), more=["a\n", " a"])


@pytest.mark.parametrize(
    "keys",
    [
        {"pre": "llama-bpe", "add_bos_token": False},
        {"pre": "qwen2", "add_bos_token": True, "add_eos_token": True},
        {"pre": "qwen2", "bos_token_id": None, "eos_token_id": None, "add_bos_token": True},
        {"pre": "qwen2", "eos_token_id": 10**6, "eot_token_id": 5, "eom_token_id": 6, "padding_token_id": 0},
        {"pre": "qwen2", "fim_pad_token_id": 7, "fim_rep_token_id": 8, "fim_sep_token_id": 9, "prefix_token_id": 10},
        {"pre": "qwen2", "normalizer.nfc": True, "clean_spaces": True, "add_space_prefix": True, "add_sep_token": True},
    ],
    ids=lambda keys: ",".join(list(keys)[1:]),
)
def test_keys_act_as_in_llama_cpp(write_bpe, keys):
    marks = ["<|fim_pad|>", "<|fim_prefix|>"]
    assert_agrees(write_bpe(marks, NORMAL, **keys), 50, marks)


FIM_TEXTS = [texts.split() for texts in special_tokens._FIM_TEXTS.values()]


@pytest.mark.parametrize(
    "marks",
    [
        special_tokens._END_TEXTS,
        [text for text in special_tokens._END_TEXTS if text not in ("<|tool_response>", "<|call|>", "<|calls|>")],
        ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"],
        ["<|end|>", "<|calls|>", "<|flush|>"],
        ["<|end|>", "<|call|>"],
        *([texts[turn % len(texts)] for texts in FIM_TEXTS] for turn in range(max(map(len, FIM_TEXTS)))),
    ],
)
@pytest.mark.parametrize("mark_type", [NORMAL, USER_DEFINED])
def test_tokens_are_known_by_their_text_as_in_llama_cpp(write_bpe, marks, mark_type):
    assert_agrees(write_bpe(marks, mark_type, pre="qwen2"), 20, marks)


@pytest.mark.parametrize("add_space_prefix", [False, True])
def test_sentencepiece_with_user_defined_white_space_as_in_gemma_3(tmp_path, add_space_prefix):
    llama = read_header(SOURCE / "models/ggml-vocab-llama-spm.gguf").metadata
    runs = [letter * count for letter in " \n\t" for count in range(1 + (letter == " "), 32)]
    marks = ["<start_of_turn>", "<end_of_turn>", "<table>", *runs]
    tokens = llama["tokenizer.ggml.tokens"] + marks
    types = llama["tokenizer.ggml.token_type"] + [CONTROL] * 2 + [USER_DEFINED] * (len(marks) - 2)
    scores = llama["tokenizer.ggml.scores"] + [-1000.0] * len(marks)
    keys = {"scores": scores, "add_space_prefix": add_space_prefix, "metaspace.prepend_scheme": "first"}
    assert_agrees(write(tmp_path / "tiny.gguf", "llama", tokens, types, **keys))


@pytest.mark.download
@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"],
)
def test_a_converted_tokenizer_is_llama_cpps_and_the_originals(tmp_path, name):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.jinja"], ignore_patterns=["*index*", "*/*"])
    path = tmp_path / "vocabulary.gguf"
    command = [sys.executable, SOURCE / "convert_hf_to_gguf.py", folder, "--vocab-only", "--outfile", path]
    subprocess.run(command, check=True)
    tokenizer = assert_agrees(path)

    original = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.get_vocab() == original.get_vocab()
    assert tokenizer.eos_token == original.eos_token
    # No digit follows a run of white space here. The converter gives Granite 3.1 the name "refact", which cuts digits
    # off first where the original does not, so there llama.cpp itself differs from the original.
    chat = [{"role": "user", "content": "Sum:\n\nAdd 12 + 345"}, {"role": "assistant", "content": "It's 357. 🦙"}]
    text = original.apply_chat_template(chat, tokenize=False)
    assert tokenizer.apply_chat_template(chat, tokenize=False) == text
    assert tokenizer.encode(text) == Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids
