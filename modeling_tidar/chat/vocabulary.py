"""A tokenizer's tokens as bytes, which is how a grammar sees them."""

from collections.abc import Collection
from typing import Any

import llguidance.hf
from llguidance import LLTokenizer, TokenizerWrapper


class _PlainTokens:
    """A tokenizer for llguidance in which only the end tokens are special."""

    bos_token_id = None

    def __init__(self, stock: LLTokenizer, tokens: list[bytes]) -> None:
        self._stock, self.tokens = stock, tokens
        self.eos_token_id, self.special_token_ids = stock.eos_token, stock.eos_tokens

    def __call__(self, text: bytes) -> list[int]:
        return self._stock.tokenize_bytes(text, parse_special=True)


class Vocabulary:
    """Has `size` tokens, as the model's logits do.

    llguidance takes any added token for a special one, which no string can hold. Here each stands for its text, so
    a mark may be one token or spelled out, and a tool's argument may hold `</think>`.
    """

    def __init__(self, tokenizer: Any, size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self.end_tokens = tokenizer, end_tokens
        self._tokens: list[bytes] = []
        self._for_grammars: LLTokenizer | str
        count = max(tokenizer.get_vocab().values()) + 1  # The ids may have gaps.
        try:
            stock = llguidance.hf.from_tokenizer(tokenizer, max(size, count), sorted(end_tokens), slices=[])
        except ValueError as error:
            self._for_grammars = f"llguidance cannot read this model's tokenizer: {error}"
            return
        self._tokens = [stock.decode_bytes([token]) for token in range(count)]
        for token, added in tokenizer.added_tokens_decoder.items():
            if stock.is_special_token(token):
                self._tokens[token] = added.content.encode()
        self._tokens += [b""] * (stock.vocab_size - count)
        plain = TokenizerWrapper(_PlainTokens(stock, self._tokens))
        self._for_grammars = LLTokenizer(plain, eos_token=stock.eos_tokens)

    @property
    def for_grammars(self) -> LLTokenizer:
        """Raises `ValueError` if llguidance cannot read the tokenizer."""
        if isinstance(self._for_grammars, str):
            raise ValueError(self._for_grammars)
        return self._for_grammars

    def bytes_of(self, token: int) -> bytes:
        """Returns what a token stands for, which may be part of a character."""
        return self._tokens[token] if self._tokens else self._tokenizer.decode([token]).encode()

    def tokens_of(self, text: bytes) -> list[int]:
        return self.for_grammars.tokenize_bytes(text)
