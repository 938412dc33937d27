"""Small vocabularies of each family's kind, with its control tokens, saved as its checkpoints have them."""

import functools
import io
import json
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

VOCABULARY_SIZE = 768
TEXT = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
TEXT += ["a\n\n1 2024 1000000 it's WE'LL    naïve 日本語\t\t\n\n\n"] * 30


class Style(NamedTuple):
    """`pre` is llama.cpp's name for the pre-tokenizer. `controls` begins with the start token and the end token."""

    kind: str
    pre: str
    controls: str


CHATML = "<|endoftext|> <|im_end|> <|im_start|>"
LLAMA3 = "<|begin_of_text|> <|eot_id|> <|end_of_text|> <|eom_id|> <|start_header_id|>"
DEEPSEEK = "<｜begin▁of▁sentence｜> <｜end▁of▁sentence｜> <｜User｜> <｜Assistant｜>"  # noqa: RUF001
STARCODER = "<fim_pad> <|endoftext|> <fim_prefix> <fim_middle> <fim_suffix> <reponame>"
STYLES = {
    "llama-spm": Style("sentencepiece", "default", "<s> </s> [INST]"),
    "phi3-spm": Style("sentencepiece", "default", "<s> <|endoftext|> </s> <|user|> <|end|>"),
    "gemma-spm": Style("sentencepiece", "default", "<bos> <eos> <start_of_turn> <end_of_turn>"),
    "gemma4": Style("byte fallback", "", "<bos> <eos> <|turn> <turn|> <|tool_response> <|channel>"),
    "harmony": Style("bytes", "gpt-4o", "<|startoftext|> <|return|> <|endoftext|> <|call|> <|end|> <|channel|>"),
    "phi4-mini": Style("bytes", "gpt-4o", "<|user|> <|endoftext|> <|end|>"),
    "tekken": Style("bytes", "tekken", "<s> </s> [INST] [TOOL_CALLS]"),
    "lfm2": Style("bytes", "lfm2", "<|startoftext|> <|im_end|> <|endoftext|>"),
    "minimax-m2": Style("bytes", "minimax-m2", "]~!b[ [e~[ ]~b]"),
}
for names, controls in (
    ("llama-bpe smaug-bpe", LLAMA3),
    ("smollm qwen2 qwen35 dbrx stablelm2 gpt-2 falcon", CHATML),
    ("deepseek-coder deepseek-r1-qwen", DEEPSEEK),
    ("refact starcoder", STARCODER),
):
    STYLES |= {name: Style("bytes", name, controls) for name in names.split()}


@functools.cache
def _sentencepiece(controls):
    import sentencepiece

    start, end, *others = controls.split()
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY_SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        bos_piece=start,
        eos_piece=end,
        control_symbols=others,
        minloglevel=2,
    )
    return model.getvalue()


def _trained(style):
    controls, size = style.controls.split(), VOCABULARY_SIZE
    if style.kind == "bytes":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        first = {"special_tokens": controls, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        size -= 8  # The embeddings of most such models have unused rows.
    else:
        backend = Tokenizer(models.BPE(byte_fallback=True))
        backend.normalizer = normalizers.Replace(" ", "▁")
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        first = {"special_tokens": controls + [f"<0x{byte:02X}>" for byte in range(256)]}
    backend.train_from_iterator(TEXT, trainers.BpeTrainer(vocab_size=size, show_progress=False, **first))
    saved = json.loads(backend.to_str())
    saved["added_tokens"] = [token for token in saved["added_tokens"] if token["content"] in controls]
    return Tokenizer.from_str(json.dumps(saved))


def save_tokenizer(name, folder):
    style = STYLES[name]
    start, end, *_ = style.controls.split()
    if style.kind == "sentencepiece":
        (folder / "tokenizer.model").write_bytes(_sentencepiece(style.controls))
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
        return
    PreTrainedTokenizerFast(tokenizer_object=_trained(style), bos_token=start, eos_token=end).save_pretrained(folder)
    if name in ("dbrx", "phi4-mini"):  # By this the converter tells Phi-4 from Phi-3.
        saved = json.loads((folder / "tokenizer_config.json").read_text())
        (folder / "tokenizer_config.json").write_text(json.dumps(saved | {"tokenizer_class": "GPT2Tokenizer"}))
