"""What each name in `tokenizer.ggml.pre` stands for: how text is cut into words before BPE merges them.

A file has only the name. The rules are those by which llama.cpp cuts, which in a few places are not the original's.
A name belongs here only while `tests/gguf_files/test_vocabularies_in_llama_cpp.py` passes with it.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """The rules behind one name.

    Attributes:
        patterns: Each in turn cuts the pieces that those before it have left, at both ends of each match.
        ignores_merges: Whether a word that is in the vocabulary becomes that token, whatever the merges would give.
        adds_bos: Whether a text gets the start token, if the file does not say.
        is_byte_level: Whether tokens spell bytes in GPT-2's alphabet. Otherwise they are spelled as in SentencePiece.
    """

    patterns: tuple[str, ...]
    ignores_merges: bool = False
    adds_bos: bool = False
    is_byte_level: bool = True


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # A word takes along one space or sign before it.
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}+"
_UP_TO_THREE_DIGITS = r"\p{N}{1,3}"
_THREE_DIGITS = r"[0-9]{3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"

_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?{_DIGITS}|{_SIGNS}|\s+(?!\S)|\s+"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_BLOOM = r" ?[^\s()|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"

# llama.cpp knows the case of ASCII letters only. Any other letter counts as both.
_UPPER = r"[\p{L}\p{M}&&[^a-z]]"
_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"

# In llama.cpp no range of characters holds white space beyond ASCII.
_DEEPSEEK_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
_DEEPSEEK_SIGNS = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"
_DEEPSEEK_LETTERS = (
    r"\s?[A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    r"\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    r"\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    r"\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    r"\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    r"\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    r"\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    r"\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    r"\uff41-\uff5a\x{10400}-\x{1044f}\x{104b0}-\x{104d3}\x{104d8}-\x{104fb}\x{10c80}-\x{10cb2}\x{10cc0}-\x{10cf2}"
    r"\x{118a0}-\x{118df}\x{1e900}-\x{1e943}]+"
)
_DEEPSEEK_V3 = (
    _UP_TO_THREE_DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


def _like_gpt4(number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}|{_SIGNS}[\r\n]*|{_SPACES}"


def _like_gpt4o(number: str, word_end: str = "") -> str:
    """A capital after a small letter starts a new word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{word_end}|{_LEAD}{_UPPER}+{_LOWER}*{word_end}"
    return rf"{words}|{number}|{_SIGNS}[\r\n/]*|{_SPACES}"


_LLAMA3 = _like_gpt4(_UP_TO_THREE_DIGITS)
_GPT4O = _like_gpt4o(_UP_TO_THREE_DIGITS, f"(?:{_CONTRACTION})?")

_NAMES = {
    PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, _THREE_DIGITS)): "default",
    PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, _THREE_DIGITS)): "falcon",
    PreTokenizer((_GPT2,)): "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling",
    PreTokenizer((_DIGIT, _GPT2)): "starcoder refact smollm command-r codeshell exaone minerva-7b mellum2",
    PreTokenizer((_LLAMA3,)): "dbrx smaug-bpe chatglm-bpe",
    PreTokenizer((_LLAMA3,), ignores_merges=True): "glm4 glm5",
    PreTokenizer((_LLAMA3,), ignores_merges=True, adds_bos=True): (
        "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano"
    ),
    PreTokenizer((_UP_TO_THREE_DIGITS, _like_gpt4(_DIGITS)), ignores_merges=True): "minicpm5",
    PreTokenizer((_like_gpt4(_DIGIT),)): (
        "qwen2 deepseek-r1-qwen stablelm2 kormo f2llmv2 megrez domyn-edge hunyuan solar-open grok-2"
    ),
    PreTokenizer((_QWEN35,)): "qwen35",
    PreTokenizer((rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}|{_SIGNS}|{_SPACES}",)): "seed-coder",
    PreTokenizer((_like_gpt4o(_DIGIT),), ignores_merges=True, adds_bos=True): "tekken pixtral",
    PreTokenizer((_like_gpt4o(_THOUSANDS),), ignores_merges=True, adds_bos=True): "tekken-num3",
    PreTokenizer((_GPT4O,)): "gpt-4o llama4 kanana2 talkie minimax-m2",
    PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)): "deepseek-coder",
    PreTokenizer((r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_SIGNS, r"\s+\z", _DEEPSEEK_CJK, _DIGITS)): "deepseek-llm",
    PreTokenizer(_DEEPSEEK_V3): "deepseek-v3 hunyuan-dense joyai-llm",
    PreTokenizer((_BLOOM,)): "bloom poro-chat gpt3-finnish",
    PreTokenizer((_BLOOM, _DIGIT)): "viking",
    PreTokenizer((r"\n+",), adds_bos=True, is_byte_level=False): "gemma4",
}
PRE_TOKENIZERS = {name: rules for rules, names in _NAMES.items() for name in names.split()}
