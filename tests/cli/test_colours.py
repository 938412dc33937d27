"""`--show-drafts` adds colours to the answer, and changes nothing else."""

import random
import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from modeling_tidar.cli.colours import coloured

TEXT = "né 日本語 👩‍🚀🙂 a\ufffd ✓"


def byte_tokenizer(kind):
    if kind == "fallback":
        backend = Tokenizer(models.BPE({f"<0x{i:02X}>": i for i in range(256)} | {"a": 256}, [], byte_fallback=True))
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    else:
        backend = Tokenizer(models.BPE({own: i for i, own in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("kind", ["fallback", "byte level"])
def test_characters_that_span_tokens_stay_whole(kind):
    tokenizer, rng = byte_tokenizer(kind), random.Random(0)
    tokens = tokenizer(TEXT)["input_ids"]
    assert tokenizer.decode(tokens) == TEXT
    for length in range(1, len(tokens) + 1):
        shown = coloured(tokenizer, tokens[:length], rng.choices(["model", "mask", "lookup"], k=length))
        assert re.sub(r"\033\[\d+m", "", shown).splitlines()[0] == tokenizer.decode(tokens[:length])
    sources = ["model"] * 2 + ["mask"] * 3 + ["lookup"]
    shown = coloured(tokenizer, tokenizer("日本")["input_ids"], sources)
    assert re.sub(r"\033\[\d+m", "", shown).splitlines()[0] == "日本"
    assert shown.startswith("\033[0m\033[32m日\033[36m本")
