"""The tokenizer and the end tokens of a GGUF file, from its keys alone."""

# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars.)

import pytest
from tokenizers import pre_tokenizers
from transformers import AutoConfig, AutoTokenizer

from modeling_tidar.chat.text import Detokenizer
from modeling_tidar.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS
from modeling_tidar.checkpoints.gguf.vocabulary import (
    check_vocabulary,
    end_token_ids,
    suppressed_token_ids,
    tokenizer_of,
)
from modeling_tidar.data.encoding import ChatEncoder

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ALPHABET = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()), NORMAL)
BYTES = {f"<0x{byte:02X}>": BYTE for byte in range(256)}
TEXT = "a  aa\n\n12 über 中文 🦙 e\u0301 , it 's"


def vocabulary(model, types, **keys):
    """`types` has the type of each token. A key that holds an id is given as the token's text."""
    tokens = list(types)
    keys = {key: tokens.index(value) if key.endswith("_id") else value for key, value in keys.items()}
    keys |= {"model": model, "tokens": tokens, "token_type": list(types.values())}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def byte_level(pre="gpt-2", merges=("o a",), more=None, **keys):
    words = {merge.replace(" ", ""): NORMAL for merge in merges}
    types = ALPHABET | words | {"<s>": CONTROL, "<stop>": CONTROL} | (more or {})
    keys = {"pre": pre, "merges": list(merges), "bos_token_id": "<s>", "eos_token_id": "<stop>"} | keys
    return vocabulary("gpt2", types, **keys)


def sentencepiece(scores=None, more=None, **keys):
    scores = {"▁": -9.0, "a": -9.0, "b": -9.0, "▁a": -5.0} | (scores or {})
    types = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | BYTES | dict.fromkeys(scores, NORMAL) | (more or {})
    return vocabulary("llama", types, scores=[scores.get(text, 0.0) for text in types], **keys)


def gemma4(**keys):
    words = dict.fromkeys(["a", "▁", "\n", "▁a", "\n\n", "</s>"], NORMAL)
    marks = dict.fromkeys(["<|channel>", "<|tool_response>", '<|"|>'], USER_DEFINED)
    types = dict.fromkeys(["<eos>", "<bos>", "<turn|>"], CONTROL) | marks | BYTES | words
    return vocabulary("gemma4", types, merges=["▁ a", "\n \n"], bos_token_id="<bos>", eos_token_id="<eos>", **keys)


def pieces(metadata, text):
    tokenizer = tokenizer_of(metadata)
    return [metadata["tokenizer.ggml.tokens"][index] for index in tokenizer.encode(text)]


def ends(metadata):
    return {metadata["tokenizer.ggml.tokens"][index] for index in end_token_ids(metadata)}


KINDS = {
    "byte level": byte_level("llama-bpe", more={"  ": USER_DEFINED, "<think>": USER_DEFINED, "[PAD9]": UNUSED}),
    "sentencepiece": sentencepiece(more={"<think>": USER_DEFINED}),
    "sentencepiece without a prefix": sentencepiece(more={"  ": USER_DEFINED}, add_space_prefix=False),
    "gemma4": gemma4(),
}
each_kind = pytest.mark.parametrize("metadata", KINDS.values(), ids=KINDS)


@pytest.mark.parametrize(
    ("pre", "merges", "text", "expected"),
    [
        *((pre, ["Ċ Ċ"], "a\n\n1", ["a", "ĊĊ", "1"]) for pre in ("smollm", "refact", "starcoder")),
        ("gpt-2", ["Ċ Ċ"], "a\n\n1", ["a", "Ċ", "Ċ", "1"]),
        ("gpt-2", ["3 4", "1 2"], "1234", ["12", "34"]),
        ("dbrx", ["3 4", "1 2"], "1234", ["12", "3", "4"]),
        ("qwen2", ["3 4", "1 2"], "1234", ["1", "2", "3", "4"]),
        ("", ["3 4", "Ġ !"], "1234 !", ["1", "2", "3", "4", "Ġ", "!"]),
        ("gpt-4o", ["a B", "B '"], "aB's", ["a", "B'", "s"]),
        ("gpt-2", ["a b", "b c", "a b"], "abc", ["ab", "c"]),
    ],
)
def test_text_is_cut_as_the_pre_tokenizer_says(pre, merges, text, expected):
    assert pieces(byte_level(pre, merges), text) == expected


@pytest.mark.parametrize("pre", [name for name, rules in PRE_TOKENIZERS.items() if rules.is_byte_level])
def test_no_pre_tokenizer_loses_text(pre):
    tokenizer = tokenizer_of(byte_level(pre))
    assert tokenizer.decode(tokenizer.encode(TEXT), skip_special_tokens=True) == TEXT


def test_llama_3_takes_a_whole_word_that_no_merge_gives():
    assert pieces(byte_level("llama-bpe", more={"xyz": NORMAL}), "xyz") == ["<s>", "xyz"]
    assert pieces(byte_level("smaug-bpe", more={"xyz": NORMAL}), "xyz") == ["x", "y", "z"]


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        *((byte_level(pre), ["<s>", "a"]) for pre in ("llama-bpe", "falcon3", "tekken", "lfm2")),
        (byte_level("llama-bpe", add_bos_token=False), ["a"]),
        (byte_level("qwen2"), ["a"]),
        (byte_level("qwen2", add_bos_token=True, add_eos_token=True), ["<s>", "a", "<stop>"]),
        (sentencepiece(), ["<s>", "▁a"]),
        (sentencepiece(add_bos_token=False, add_space_prefix=False), ["a"]),
        (gemma4(add_bos_token=False), ["<bos>", "a"]),
    ],
)
def test_a_text_starts_and_ends_as_in_llama_cpp(metadata, expected):
    assert pieces(metadata, "a") == expected


def test_sentencepiece_merges_by_score_and_of_equals_the_leftmost():
    assert pieces(sentencepiece({"ab": -1.0}), "ab") == ["<s>", "▁", "ab"]
    assert pieces(sentencepiece({"ab": -7.0}), "ab") == ["<s>", "▁a", "b"]
    runs = sentencepiece(dict.fromkeys(["▁▁", "▁▁▁▁", "▁▁▁"], -1e9))
    assert pieces(runs, " " * 6 + "aé") == ["<s>", "▁▁▁▁", "▁▁", "▁a", "<0xC3>", "<0xA9>"]


def test_phi_3s_marks_swallow_white_space():
    metadata = sentencepiece(more={"<|user|>": CONTROL})
    assert pieces(metadata, "<|user|>\na") == ["<s>", "<|user|>", "▁", "<0x0A>", "a"]
    assert pieces(metadata | {"general.name": "Phi3"}, "<|user|>\na<s> ") == ["<s>", "<|user|>", "▁a", "<s>", "▁", "▁"]


def test_control_tokens_keep_their_ids_whatever_their_characters():
    marks = ["<｜begin▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"]
    metadata = byte_level("deepseek-r1-qwen", more=dict.fromkeys(marks, CONTROL), bos_token_id=marks[0])
    metadata["tokenizer.chat_template"] = "{{ bos_token }}<｜User｜>{{ messages[0].content }}<｜Assistant｜>"
    tokenizer = tokenizer_of(metadata)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}])["input_ids"]
    assert [metadata["tokenizer.ggml.tokens"][index] for index in ids] == [*marks[:2], "h", "i", marks[2]]
    assert tokenizer.decode(ids) == "<｜begin▁of▁sentence｜><｜User｜>hi<｜Assistant｜>"
    assert len(tokenizer) == len(metadata["tokenizer.ggml.tokens"])


def test_tokens_are_special_as_in_the_original():
    def specialness(metadata):
        return {token.content: token.special for token in tokenizer_of(metadata).added_tokens_decoder.values()}

    more = {"<think>": USER_DEFINED, "<|channel|>": USER_DEFINED, "<|im_end|>": NORMAL, "<b>": NORMAL}
    special = dict.fromkeys(["<s>", "<stop>", "<|channel|>", "<|im_end|>"], True)
    assert specialness(byte_level(more=more)) == special | {"<think>": False}
    marks = ["<eos>", "<bos>", "<turn|>", "<|channel>", "<|tool_response>", '<|"|>']
    assert specialness(gemma4()) == dict.fromkeys(marks, True)


def test_a_word_is_never_named_as_a_special_token():
    metadata = byte_level(padding_token_id="o", unknown_token_id="<unk>", more={"<unk>": NORMAL})
    del metadata["tokenizer.ggml.bos_token_id"]  # llama.cpp then takes the comma.
    assert tokenizer_of(metadata).special_tokens_map == {"eos_token": "<stop>", "unk_token": "<unk>"}
    assert pieces(metadata, "oa") == ["oa"]


def test_an_added_letter_is_not_decoded_as_a_byte():
    metadata = byte_level("deepseek-coder", more={"ü": USER_DEFINED})
    tokenizer = tokenizer_of(metadata)
    assert pieces(metadata, "für") == ["f", "ü", "r"]
    assert tokenizer.decode(tokenizer.encode("für")) == "für"


def test_rows_that_pad_the_embeddings_have_no_text():
    metadata = KINDS["byte level"]
    assert tokenizer_of(metadata).decode([len(metadata["tokenizer.ggml.tokens"]) - 1]) == ""


@pytest.mark.parametrize(
    ("marks", "others"),
    [
        (["<|end|>", "<|endoftext|>"], ["<|user|>"]),
        (["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"], ["<|python_tag|>"]),
        (["<|im_end|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], ["<|fim_prefix|>"]),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
        (["<｜end▁of▁sentence｜>", "[e~["], []),
    ],
)
def test_end_tokens_are_known_by_their_text(marks, others):
    assert ends(byte_level(more=dict.fromkeys(marks + others, CONTROL))) == {"<stop>", *marks}


def test_end_tokens_by_key_and_by_default():
    assert ends(byte_level(eot_token_id="x", eom_token_id="y", padding_token_id="z")) == {"<stop>", "x", "y"}
    assert ends(sentencepiece()) == {"</s>"}
    assert ends(gemma4()) == {"<eos>", "<turn|>", "<|tool_response>"}


def test_suppressed_tokens_are_those_in_the_vocabulary():
    assert suppressed_token_ids(gemma4(suppress_tokens=[3, -1, 10**6, 5])) == [3, 5]
    assert suppressed_token_ids(gemma4()) == []


@each_kind
def test_decoding_gives_the_text_back_whole_and_token_by_token(metadata):
    tokenizer = tokenizer_of(metadata)
    for text in (TEXT, f" {TEXT} "):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert tokenizer.decode(ids) == text
        assert "".join(map(Detokenizer(tokenizer, []).add, ids)) == text


@each_kind
def test_llguidance_reads_the_bytes_of_each_token(metadata):
    tokenizer = tokenizer_of(metadata)
    size = len(metadata["tokenizer.ggml.tokens"])
    guidance = pytest.importorskip("llguidance.hf").from_tokenizer(tokenizer, size, end_token_ids(metadata))
    assert guidance.decode_bytes(tokenizer.encode(TEXT, add_special_tokens=False)).lstrip() == TEXT.encode()
    assert guidance.decode_bytes(guidance.tokenize_str(TEXT)) == TEXT.encode()
    assert guidance.is_special_token(tokenizer.eos_token_id)


@each_kind
def test_a_message_cannot_forge_a_control_token(metadata):
    tokenizer = tokenizer_of(metadata | {"tokenizer.chat_template": "{{ messages[0].content }}{{ eos_token }}"})
    encoder = ChatEncoder(tokenizer)
    chat = [{"role": "user", "content": f"a{tokenizer.eos_token}a"}]
    ids = encoder.encode(
        encoder.render(lambda turns, _: tokenizer.apply_chat_template(turns, tokenize=False), chat, None)
    )
    assert ids.index(tokenizer.eos_token_id) == len(ids) - 1
    assert tokenizer.decode(ids[:-1]) == chat[0]["content"]


@each_kind
@pytest.mark.parametrize("model_type", [None, "llama", "qwen3", "gemma3_text", "gpt2", "phi3", "mistral"])
def test_a_saved_tokenizer_opens_unchanged(metadata, model_type, tmp_path):
    templates = {"tokenizer.chat_template": "{{ plain }}", "tokenizer.chat_template.tool_use": "tools"}
    tokenizer = tokenizer_of(metadata | templates | {"tokenizer.chat_templates": ["tool_use"], "general.name": "phi3"})
    tokenizer.save_pretrained(tmp_path)
    if model_type:
        AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    opened = AutoTokenizer.from_pretrained(tmp_path)
    text = f"{TEXT}<think> a{tokenizer.eos_token} a"
    assert opened.encode(text) == tokenizer.encode(text)
    assert opened.decode(opened.encode(text)) == tokenizer.decode(tokenizer.encode(text))
    assert opened.added_tokens_decoder == tokenizer.added_tokens_decoder
    assert opened.special_tokens_map == tokenizer.special_tokens_map
    assert opened.chat_template == {"default": "{{ plain }}", "tool_use": "tools"}


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("ggml.model", "bert", "'bert'"),
        ("ggml.pre", "kimi-k2", "'kimi-k2'"),
        ("ggml.something_new", 1, None),
        ("ggml.normalizer.lowercase", True, None),
        ("ggml.remove_extra_whitespaces", True, None),
        ("ggml.metaspace.prepend_scheme", "first", None),
        ("chat_template.two words", "text", None),
        ("ggml.tokens", [], None),
        ("ggml.tokens", [1, 2], None),
        ("ggml.token_type", [1], None),
        ("ggml.eos_token_id", "2", None),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(key, value, named):
    metadata = byte_level() | {f"tokenizer.{key}": value}
    for function in (check_vocabulary, tokenizer_of, end_token_ids):
        with pytest.raises(ValueError, match=named or f"tokenizer.{key}"):
            function(metadata)


def test_harmless_keys_change_nothing():
    keys = {"normalizer.nfc": True, "normalizer.lowercase": False, "clean_spaces": True, "add_sep_token": False}
    assert pieces(byte_level(**keys), TEXT) == pieces(byte_level(), TEXT)
    keys = {"metaspace.prepend_scheme": "first", "pre": "anything"}
    assert pieces(sentencepiece(**keys), TEXT) == pieces(sentencepiece(), TEXT)


def test_a_damaged_vocabulary_is_named():
    metadata = byte_level()
    metadata["tokenizer.ggml.tokens"][1] = "!"
    with pytest.raises(ValueError, match="'!' twice"):
        tokenizer_of(metadata)
    for key in ("tokenizer.ggml.merges", "tokenizer.ggml.bos_token_id"):
        with pytest.raises(ValueError, match=f"no {key}"):
            tokenizer_of({name: value for name, value in gemma4().items() if name != key})


@pytest.mark.parametrize("metadata", [{}, {"tokenizer.ggml.model": "none"}, {"tokenizer.ggml.model": "no_vocab"}])
def test_a_file_without_a_vocabulary_passes_the_check_and_has_no_tokenizer(metadata):
    check_vocabulary(metadata)
    assert end_token_ids(metadata) == []
    assert end_token_ids(metadata | {"tokenizer.ggml.eos_token_id": 7}) == [7]
    with pytest.raises(ValueError, match="has no tokenizer"):
        tokenizer_of(metadata)


def test_the_name_of_a_template_stands_for_its_text_or_is_refused():
    tokenizer = tokenizer_of(byte_level() | {"tokenizer.chat_template": "mistral-v7-tekken"})
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "<s>[INST]Hi[/INST]"
    with pytest.raises(ValueError, match=r"chat_template = 'vicuna'"):
        check_vocabulary(byte_level() | {"tokenizer.chat_template": "vicuna"})
