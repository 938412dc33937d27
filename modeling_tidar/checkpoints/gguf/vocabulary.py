"""Checks the `tokenizer.*` keys of a GGUF file, and builds from them a tokenizer that gives llama.cpp's ids."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from .builtin_templates import BUILTIN_TEMPLATES
from .pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from .special_tokens import ID_KEYS, Tokens

Metadata = Mapping[str, Any]

_GGML = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_SPACE = "▁"  # How SentencePiece spells a space.
_MODELS = ("llama", "gpt2", "gemma4")
_SENTENCEPIECE = PreTokenizer((), adds_bos=True, is_byte_level=False)

# The type of each key that is applied. That of an array's items stands in a list.
_APPLIED: dict[str, Any] = {
    _GGML + "model": str,
    _GGML + "pre": str,
    _GGML + "tokens": [str],
    _GGML + "token_type": [int],
    _GGML + "scores": [int | float],
    _GGML + "merges": [str],
    _GGML + "suppress_tokens": [int],
    _GGML + "add_bos_token": int,
    _GGML + "add_eos_token": int,
    _GGML + "add_space_prefix": int,
    _TEMPLATE: str,
    **dict.fromkeys(ID_KEYS.values(), int),
}
_HARMLESS = {
    # For encoders and rerankers.
    _GGML + "cls_token_id",
    _GGML + "add_sep_token",
    _GGML + "token_type_count",
    # Whether to drop spaces before punctuation in decoding. We never do, and nor does llama.cpp while it generates.
    _GGML + "clean_spaces",
    # Whether the original composes accents with their letters. llama.cpp leaves the text as it is for these models.
    _GGML + "normalizer.nfc",
    # These repeat what other keys hold.
    "tokenizer.chat_templates",
    "tokenizer.huggingface.json",
}
_HARMLESS_IF_OFF = {
    _GGML + "remove_extra_whitespaces",
    _GGML + "precompiled_charsmap",
    _GGML + "normalizer.lowercase",
    _GGML + "normalizer.strip_accents",
    _GGML + "dna_auto_tags",
    _GGML + "add_padding_token",
    _GGML + "add_unknown_token",
}


def _has_vocabulary(metadata: Metadata) -> bool:
    if _GGML + "model" in metadata:
        return metadata[_GGML + "model"] not in ("none", "no_vocab")
    return _GGML + "tokens" in metadata


def _has_type(value: Any, expected: Any) -> bool:
    if isinstance(expected, list):  # The items of a GGUF array all have one type.
        return isinstance(value, list) and all(isinstance(item, expected[0]) for item in value[:1])
    return isinstance(value, expected)


def _is_harmless(key: str, metadata: Metadata) -> bool:
    if key == _GGML + "metaspace.prepend_scheme":  # For SentencePiece, llama.cpp goes by `add_space_prefix` alone.
        return metadata[key] == "never" or metadata.get(_GGML + "model") == "llama"
    return key in _HARMLESS or (key in _HARMLESS_IF_OFF and not metadata[key])


def _named_templates(metadata: Metadata) -> dict[str, Any]:
    """A name becomes that of a file when the tokenizer is saved, so it must be one word."""
    matches = (re.fullmatch(rf"{re.escape(_TEMPLATE)}\.(\w+)", key) for key in metadata)
    return {match[1]: metadata[match[0]] for match in matches if match}


def _rules_of(metadata: Metadata) -> PreTokenizer:
    model = metadata.get(_GGML + "model")
    if model not in _MODELS:
        raise ValueError(f"This GGUF file has the tokenizer model {model!r}. TiDAR reads {', '.join(_MODELS)}.")
    if model == "llama":
        return _SENTENCEPIECE
    if model == "gemma4":
        return PRE_TOKENIZERS["gemma4"]
    name = metadata.get(_GGML + "pre") or "default"
    if name not in PRE_TOKENIZERS:
        raise ValueError(f"This GGUF file has the pre-tokenizer {name!r}, which TiDAR does not read.")
    return PRE_TOKENIZERS[name]


def check_vocabulary(metadata: Metadata) -> None:
    """Raises `ValueError` for a tokenizer that we cannot reproduce. A file that has none passes."""
    if not _has_vocabulary(metadata):
        return
    types = _APPLIED | {f"{_TEMPLATE}.{name}": str for name in _named_templates(metadata)}
    for key, expected in types.items():
        if key in metadata and not _has_type(metadata[key], expected):
            raise ValueError(f"This GGUF file is damaged: {key} has the wrong type.")
    _rules_of(metadata)
    template = metadata.get(_TEMPLATE)
    if template and "{" not in template and template not in BUILTIN_TEMPLATES:
        raise ValueError(f"This GGUF file has {_TEMPLATE} = {template!r:.80}, the name of a template that TiDAR lacks.")

    others = (key for key in metadata if key.startswith("tokenizer.") and key not in types)
    refused = [key for key in others if not _is_harmless(key, metadata)]
    if refused:
        raise ValueError(f"This GGUF file sets {', '.join(refused)}, which TiDAR does not apply.")

    count = len(metadata.get(_GGML + "tokens", ()))
    if not count:
        raise ValueError(f"This GGUF file is damaged: it has no {_GGML}tokens.")
    if metadata[_GGML + "model"] != "llama" and _GGML + "merges" not in metadata:
        raise ValueError(f"This GGUF file is damaged: it has no {_GGML}merges.")
    for key in (_GGML + "token_type", _GGML + "scores"):
        if key in metadata and len(metadata[key]) < count:
            raise ValueError(f"This GGUF file is damaged: {key} is shorter than its {count:,} tokens.")


def end_token_ids(metadata: Metadata) -> list[int]:
    """Returns the tokens at which llama.cpp ends an answer. Without a vocabulary, those that the file states."""
    if not _has_vocabulary(metadata):
        return sorted({metadata[ID_KEYS[role]] for role in ("eos", "eot", "eom") if ID_KEYS[role] in metadata})
    check_vocabulary(metadata)
    return sorted(Tokens(metadata).ends())


def suppressed_token_ids(metadata: Metadata) -> list[int]:
    """Returns the tokens that the model must never write, for the generation config's `suppress_tokens`."""
    count = len(metadata.get(_GGML + "tokens", ()))
    return [index for index in metadata.get(_GGML + "suppress_tokens", ()) if 0 <= index < count]


def _listed_merges(merges: list[str], ids: dict[str, int]) -> list[tuple[str, str]]:
    pairs = []
    for merge in dict.fromkeys(merges):  # Of two equal merges, the first counts.
        cut = merge.find(" ", 1)
        left = merge[:cut]
        right = merge[cut + 1 :]
        if cut > 0 and left in ids and right in ids and left + right in ids:
            pairs.append((left, right))
    return pairs


def _merges_by_score(scores: list[float], ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that give the token with the best score, and of equals the leftmost.

    Merges cannot tie. Runs of spaces do, in Llama 2 and Mistral. There, the merge with the longer left side comes
    first, which also makes a run grow from the left. Other ties go by id, the order in which tokens were learned.
    """
    ranked = []
    for text, index in ids.items():
        is_run = not text.strip(_SPACE)
        for cut in range(1, len(text)):
            if text[:cut] in ids and text[cut:] in ids:
                ranked.append((-scores[index], len(ids) if is_run else index, -cut, text[:cut], text[cut:]))
    return [(left, right) for *_, left, right in sorted(ranked)]


def _bpe(metadata: Metadata, tokens: Tokens, rules: PreTokenizer) -> models.BPE:
    if rules is _SENTENCEPIECE:
        merges = _merges_by_score(metadata.get(_GGML + "scores") or [0.0] * len(tokens.texts), tokens.ids)
        return models.BPE(tokens.ids, merges, unk_token=tokens.texts[tokens.roles["unknown"]], byte_fallback=True)
    merges = _listed_merges(metadata[_GGML + "merges"], tokens.ids)
    return models.BPE(tokens.ids, merges, ignore_merges=rules.ignores_merges, byte_fallback=not rules.is_byte_level)


def _byte_level_decoder(added: Iterable[AddedToken]) -> decoders.Decoder:
    """Added tokens are plain text. DeepSeek's "ü" would pass for one byte, so it is spelled in bytes first."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    steps = []
    for text in (token.content for token in added):
        if not text.isascii() and alphabet.issuperset(text):
            [(spelling, _)] = in_bytes.pre_tokenize_str(text)
            steps.append(decoders.Replace(Regex(rf"\A{re.escape(text)}\z"), spelling))
    return decoders.Sequence([*steps, decoders.ByteLevel()]) if steps else decoders.ByteLevel()


def _fill(backend: Tokenizer, metadata: Metadata, tokens: Tokens) -> None:
    rules = _rules_of(metadata)
    backend.model = _bpe(metadata, tokens, rules)
    added = tokens.added()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    if rules.is_byte_level:
        in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, in_bytes])
        backend.decoder = _byte_level_decoder(added)
    else:
        normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
        decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if rules is _SENTENCEPIECE and metadata.get(_GGML + "add_space_prefix", True):
            normalizing.insert(0, normalizers.Prepend(_SPACE))  # Also after each added token, as in llama.cpp.
            decoding.append(decoders.Strip(" ", left=1))
        backend.normalizer = normalizers.Sequence(normalizing)
        backend.decoder = decoders.Sequence(decoding)
        if cuts:
            backend.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    backend.add_tokens(added)
    backend.post_processor = _start_and_end(metadata, tokens, rules)


def _start_and_end(metadata: Metadata, tokens: Tokens, rules: PreTokenizer) -> processors.TemplateProcessing:
    # Early files of Gemma 4 say that it takes no start token, which llama.cpp overrules.
    adds_bos = metadata.get(_GGML + "add_bos_token", rules.adds_bos) or rules is PRE_TOKENIZERS["gemma4"]
    before = ["bos"] if adds_bos else []
    after = ["eos"] if metadata.get(_GGML + "add_eos_token") else []
    special_tokens = []
    for role in before + after:
        if role not in tokens.roles:
            raise ValueError(f"This GGUF file is damaged: it has no {ID_KEYS[role]}, which each text needs.")
        index = tokens.roles[role]
        special_tokens.append({"id": role, "ids": [index], "tokens": [tokens.texts[index]]})
    first = [*before, "$A", *after]
    second = [f"{piece}:1" for piece in (*before, "$B", *after)]
    return processors.TemplateProcessing(single=first, pair=first + second, special_tokens=special_tokens)


def _chat_template(metadata: Metadata) -> str | dict[str, str] | None:
    default, others = metadata.get(_TEMPLATE, ""), _named_templates(metadata)
    if not default:
        return others or None
    default = BUILTIN_TEMPLATES.get(default) or default
    return {"default": default} | others if others else default


def tokenizer_of(metadata: Metadata) -> PreTrainedTokenizerFast:
    """Raises `ValueError` if the file has no tokenizer, or one that we cannot reproduce."""
    if not _has_vocabulary(metadata):
        raise ValueError("This GGUF file has no tokenizer.")
    check_vocabulary(metadata)
    tokens = Tokens(metadata)
    if len(tokens.ids) < len(tokens.texts):
        twice = next(text for index, text in enumerate(tokens.texts) if tokens.ids[text] != index)
        raise ValueError(f"This GGUF file is damaged: {_GGML}tokens has {twice!r} twice.")
    # Transformers copies the backend that it is given, which for a full one takes as long as building it.
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()),
        chat_template=_chat_template(metadata),
        clean_up_tokenization_spaces=False,
    )
    _fill(tokenizer.backend_tokenizer, metadata, tokens)
    for name, text in tokens.named().items():
        setattr(tokenizer, name, text)
    return tokenizer
