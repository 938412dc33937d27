"""A tokenizer's tokens as bytes, which is how two models with different tokens compare their texts."""

import bisect
import codecs
import functools
import re
from collections.abc import Iterable

import numpy as np
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}


def whole_characters(text: bytes) -> bytes:
    """Returns a text without the first bytes of a character that it may end in."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    decoder.decode(text[-4:])
    return text[: len(text) - len(decoder.getstate()[0])]


class Spelling:
    """Goes from tokens to bytes and back. Threads may share it.

    It uses only the first `vocabulary` tokens, since a tokenizer may have more than its model has embeddings. It
    switches the tokenizer's padding and truncation off, and nobody may switch them on again. So a user's needs a copy.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocabulary: int | None = None) -> None:
        self.tokenizer = tokenizer
        self._size = len(tokenizer) if vocabulary is None else min(len(tokenizer), vocabulary)
        # A step tokenizes some twenty short texts, and the wrapper takes twice as long for one as its backend.
        self._backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if self._backend is not None:
            self._backend.no_padding()
            self._backend.no_truncation()
        bos = [self.tokenizer.bos_token_id]
        self._start = bos if self._tokenize("a", add_special_tokens=True)[:1] == bos else []
        # A token is decoded after this one, since a tokenizer may drop the space that a text starts with.
        self._lead = self.encode(b"a")[-1:]
        self._lead_length = len(self._decode(self._lead))
        self._bytes: dict[int, bytes] = {}

    def _tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Returns no tokens for a text that the tokenizer refuses, as one without an unknown token may."""
        try:
            if self._backend is None:
                tokens = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
            else:
                tokens = self._backend.encode(text, add_special_tokens=add_special_tokens).ids
        except Exception:  # The library `tokenizers` raises this very class.
            return []
        return [token for token in tokens if token < self._size]

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def bytes_of(self, token: int) -> bytes:
        """Returns what a token stands for, which may be part of a character. A spare id stands for nothing."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token) if token < self._size else b""
        return self._bytes[token]

    def _spell(self, token: int) -> bytes:
        """Decoding loses parts of characters, and may strip spaces. Then the token's name tells its bytes."""
        name = str(self.tokenizer.convert_ids_to_tokens(token))
        if re.fullmatch(r"<0x[0-9A-F]{2}>", name):  # A byte of SentencePiece.
            return bytes.fromhex(name[3:5])
        if re.fullmatch("▁+", name):  # Its spaces.
            return b" " * len(name)
        text = self._decode([*self._lead, token])[self._lead_length :]
        if "\N{REPLACEMENT CHARACTER}" in text and all(symbol in _BYTE_OF_SYMBOL for symbol in name):  # Byte-level BPE.
            return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in name)
        return text.encode()

    def text_of(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.bytes_of, tokens))

    def encode(self, text: bytes, is_start: bool = False) -> list[int]:
        """Returns the tokenizer's own tokens for the whole characters of a text. One that `is_start` may get a BOS."""
        tokens = self._tokenize(text.decode(errors="ignore"))
        return self._start + tokens if is_start and tokens[:1] != self._start else tokens

    def ending(self, context: bytes, text: bytes) -> tuple[list[int], int]:
        """Returns the last tokens of `context + text` that spell nothing but `text`, and how many bytes they leave.

        They leave some if a token lies across the two, or if the tokenizer changes the text. It must end in a whole
        character.
        """
        tokens = self.encode(context + text)
        first, left = len(tokens), len(text)
        while first and left:
            spelled = self.bytes_of(tokens[first - 1])
            if not spelled or not text.endswith(spelled, 0, left):
                break
            first -= 1
            left -= len(spelled)
        return tokens[first:], left

    @functools.cached_property
    def _sorted(self) -> tuple[list[bytes], np.ndarray]:
        """The bytes of all tokens in their order, and the id of each."""
        ids = sorted(range(self._size), key=self.bytes_of)
        return list(map(self.bytes_of, ids)), np.array(ids)

    def prepare(self) -> None:
        """Spells all tokens now, which the first search among them would otherwise do."""
        self._sorted  # noqa: B018

    def starting_with(self, start: bytes) -> np.ndarray:
        """Returns the ids of the tokens whose bytes begin with `start`."""
        spellings, ids = self._sorted
        first = bisect.bisect_left(spellings, start)
        end = bisect.bisect_right(spellings, start, first, key=lambda spelled: spelled[: len(start)])
        return ids[first:end]

    def tokens_after(self, context: bytes, text: bytes) -> list[int]:
        """Returns tokens that spell `text`: the tokenizer's own as far as they do, and otherwise the longest ones."""
        unfinished = len(context + text) - len(whole_characters(context + text))
        whole = text[: max(0, len(text) - unfinished)]
        tokens, left = self.ending(context, whole)
        return [*self._longest_tokens(whole[:left]), *tokens, *self._longest_tokens(text[len(whole) :])]

    def _longest_tokens(self, text: bytes) -> list[int]:
        """Takes the longest token again and again. A byte that no token starts with is left out."""
        spellings, ids = self._sorted
        tokens = []
        while text:
            longest = 1
            for length in range(1, len(text) + 1):
                index = bisect.bisect_left(spellings, text[:length])
                if index == len(spellings) or not spellings[index].startswith(text[:length]):
                    break
                if spellings[index] == text[:length]:
                    longest = length
            index = bisect.bisect_left(spellings, text[:longest])
            if spellings[index : index + 1] == [text[:longest]]:
                tokens.append(int(ids[index]))
            text = text[longest:]
        return tokens
