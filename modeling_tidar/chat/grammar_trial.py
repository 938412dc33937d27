"""A script that compiles the grammars on its standard input, under caps, and prints why that fails, if it does.

Within all stated limits, a schema of 2 KB can take llguidance gigabytes, and a longer one can overflow its stack. No
exception reports either, so only another process can find out. This file imports none of the package, to start quickly.
"""

import contextlib
import re
import sys

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_SECONDS, MAX_MEGABYTES = 2, 512
SEPARATOR = "\0"  # No grammar holds it.
_STACK_BYTES = 2 * 1024**2  # No thread of the server has less.
_MAX_LEXER_STATES = 50_000  # With the default, five times as many, one pattern holds up a step for two seconds.


def new_matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    limits = LLParserLimits(max_lexer_states=_MAX_LEXER_STATES, verbose_errors=False)
    return LLMatcher(vocabulary, grammar, log_level=0, limits=limits)


def explained(error: str) -> str:
    """Returns llguidance's error in words about the schema."""
    if "coerce_one_of" in error:
        return "oneOf cannot be honoured here. Use anyOf."
    if "NoExtensionBias" in error:
        return "no text fits the schema, as when a $ref points to itself."
    if "symbols.len()" in error:
        return "the schemas are too large for one grammar."
    reason = re.split(r"\n\s*\d+ \| |<non-verbose|<backtrace", error)[0]  # The grammar's lines follow.
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(reason.split()))[:500]


def _cap_resources() -> None:
    import resource

    caps = {"CPU": MAX_SECONDS, "DATA": MAX_MEGABYTES * 1024**2, "STACK": _STACK_BYTES, "CORE": 0}
    for name, cap in caps.items():
        with contextlib.suppress(ValueError, OSError):  # The system has a lower one, or none of this kind.
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (cap, cap))


if __name__ == "__main__":
    if sys.platform != "win32":
        _cap_resources()
    vocabulary = LLTokenizer("byte")
    for grammar in sys.stdin.buffer.read().decode().split(SEPARATOR):
        matcher = new_matcher(vocabulary, grammar)
        matcher.compute_logit_bias()  # A schema that allows no text fails only here.
        if matcher.is_error():
            sys.stdout.buffer.write(matcher.get_error().encode())
            break
