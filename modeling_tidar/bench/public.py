"""The public prompts: 24 each from GSM8K (OpenAI, MIT), HumanEval (OpenAI, MIT) and MT-Bench (LMSYS, Apache 2.0)."""

import sys
import zlib

import datasets

_COUNT = 24
# Short first turns from six of MT-Bench's categories, known by the CRC-32 of their first 48 characters.
_MT_BENCH = """
    39f3830b 195b4491 34bd96df a69d979f 024d53cb 8c5fdadd 3ee72c80 3d776c4f 24a1e122 381eb6ac 09dc5aa6 43a7d9f0
    41a5acf0 2497c37f 4097f9d6 f4a5fe77 401ce7d5 d1fee9de 2b255646 919b64fa a698859d a979a261 aae3e821 c8cda4fe
"""


def public_prompts() -> list[tuple[str, str]]:
    """Reads them from the Hub, and returns them as (category, prompt)."""
    math = datasets.load_dataset("openai/gsm8k", "main", split="test")[:_COUNT]["question"]
    code = datasets.load_dataset("openai/openai_humaneval", split="test")[:_COUNT]["prompt"]
    turns = datasets.load_dataset("HuggingFaceH4/mt_bench_prompts", split="train")["prompt"]
    by_checksum = {f"{zlib.crc32(first[:48].encode()):08x}": first for first, *_ in turns}
    chat = [by_checksum[checksum] for checksum in _MT_BENCH.split() if checksum in by_checksum]
    if len(chat) < _COUNT:
        print(f"MT-Bench on the Hub has only {len(chat)} of the benchmark's {_COUNT} questions.", file=sys.stderr)
    code = [f"Complete this Python function:\n{start}" for start in code]
    return [(name, prompt) for name, own in (("math", math), ("code", code), ("chat", chat)) for prompt in own]
