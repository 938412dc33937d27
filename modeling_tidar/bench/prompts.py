"""The prompts of benchmarks: a file's, or one of two known sets. Each prompt comes as (category, text)."""

import json
import sys
import zlib
from collections import defaultdict
from pathlib import Path

import datasets

from ..data.prompts import read_prompts

_PER_CATEGORY = 24
# Short first turns from six of MT-Bench's categories, known by the CRC-32 of their first 48 characters.
_MT_BENCH = """
    39f3830b 195b4491 34bd96df a69d979f 024d53cb 8c5fdadd 3ee72c80 3d776c4f 24a1e122 381eb6ac 09dc5aa6 43a7d9f0
    41a5acf0 2497c37f 4097f9d6 f4a5fe77 401ce7d5 d1fee9de 2b255646 919b64fa a698859d a979a261 aae3e821 c8cda4fe
"""


def prompts_by_category(name: str | None, column: str = "prompt") -> dict[str, list[str]]:
    """Returns the prompts of a file, the public ones for "public", or without a name those of the package."""
    rows = public_prompts() if name == "public" else read_prompts(name, column) if name else default_prompts()
    if not (filled := [row for row in rows if row[1].strip()]):
        raise ValueError(f"{name} holds no prompts.")
    if len(filled) < len(rows):
        print(f"Rows left out as empty: {len(rows) - len(filled)}", file=sys.stderr)
    groups = defaultdict(list)
    for category, text in filled:
        groups[category].append(text)
    return dict(sorted(groups.items()))


def thinking_variables(thinking: str | None, index: int) -> dict[str, bool]:
    """Returns what tells a chat template whether to reason on a category's prompt with this `index`."""
    if thinking is None:
        return {}
    return {"enable_thinking": thinking == "on" or (thinking == "half" and index % 2 == 1)}


def default_prompts() -> list[tuple[str, str]]:
    """Returns the 25 prompts that come with the package."""
    rows = map(json.loads, Path(__file__).with_suffix(".jsonl").read_bytes().splitlines())
    return [(row["category"], row["prompt"]) for row in rows]


def public_prompts() -> list[tuple[str, str]]:
    """Reads 24 each from the Hub's GSM8K and HumanEval (OpenAI, MIT) and MT-Bench (LMSYS, Apache 2.0)."""
    math = datasets.load_dataset("openai/gsm8k", "main", split="test")[:_PER_CATEGORY]["question"]
    code = datasets.load_dataset("openai/openai_humaneval", split="test")[:_PER_CATEGORY]["prompt"]
    turns = datasets.load_dataset("HuggingFaceH4/mt_bench_prompts", split="train")["prompt"]
    by_checksum = {f"{zlib.crc32(first[:48].encode()):08x}": first for first, *_ in turns}
    chat = [by_checksum[checksum] for checksum in _MT_BENCH.split() if checksum in by_checksum]
    if len(chat) < _PER_CATEGORY:
        print(f"MT-Bench on the Hub has only {len(chat)} of the {_PER_CATEGORY} questions.", file=sys.stderr)
    code = [f"Complete this Python function:\n{start}" for start in code]
    return [(name, text) for name, texts in (("math", math), ("code", code), ("chat", chat)) for text in texts]
