"""Tokenizes plain text of any length, and cuts it into training rows.

A tokenizer takes about 300 bytes for each character that it is given at once, so a long text is read in windows.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from ..model.blocks import IGNORE

Ids = NDArray[np.int32]
# In characters. The margin is longer than any usual token, and small beside the window.
_WINDOW, _MARGIN = 2**14, 2**7
# How many short texts the tokenizer's threads share.
_TEXTS_AT_ONCE = 16


def _window(tokenizer: PreTrainedTokenizerBase, text: str, start: int, end: int) -> NDArray[np.int64]:
    """Returns the (position in `text`, id) of each token of `text[start:end]`."""
    encoded = tokenizer(text[start:end], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    positions = [start + first for first, _ in encoded["offset_mapping"]]
    return np.array([positions, encoded["input_ids"]], np.int64).T


def _between(tokens: NDArray[np.int64], start: int, end: int) -> NDArray[np.int64]:
    return tokens[(start <= tokens[:, 0]) & (tokens[:, 0] < end)]


def token_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> Ids:
    """Returns the ids that the tokenizer gives for the whole text, without special tokens.

    The ends of a window may be tokenized wrongly. So windows overlap, and are joined at a seam around which both have
    the same tokens. Where they differ, the first window grows.
    """
    if len(text) <= _WINDOW or not tokenizer.is_fast:
        return np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32)
    pieces, start, done, size = [], 0, 0, _WINDOW
    while start + size < len(text):
        tokens, seam = _window(tokenizer, text, start, start + size), start + size - 2 * _MARGIN
        next_start = int(_between(tokens, start, seam - 2 * _MARGIN)[:, 0].max(initial=start))
        following = _window(tokenizer, text, next_start, seam + 4 * _MARGIN)
        before, after = (_between(window, seam - _MARGIN, seam + _MARGIN) for window in (tokens, following))
        if len(before) and np.array_equal(before, after):
            pieces.append(_between(tokens, done, seam)[:, 1].astype(np.int32))
            start, done, size = next_start, seam, max(_WINDOW, seam - next_start + _WINDOW // 2)
        else:
            size *= 2
    pieces.append(_between(_window(tokenizer, text, start, len(text)), done, len(text) + 1)[:, 1].astype(np.int32))
    return np.concatenate(pieces)


def _documents(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> Iterator[Ids]:
    for first in range(0, len(texts), _TEXTS_AT_ONCE):
        group = texts[first : first + _TEXTS_AT_ONCE]
        short = tokenizer(
            [text if len(text) <= _WINDOW else "" for text in group], add_special_tokens=False, verbose=False
        )
        for text, ids in zip(group, short["input_ids"], strict=True):
            yield np.array(ids, np.int32) if ids else token_ids(tokenizer, text)


def special_tokens_around(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Returns the special tokens that the tokenizer puts before a text, and those that it puts after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, text = encoded["input_ids"], [i for i, is_added in enumerate(encoded["special_tokens_mask"]) if not is_added]
    return (ids[: text[0]], ids[text[-1] + 1 :]) if text else ([], [])


def text_rows(
    tokenizer: PreTrainedTokenizerBase, texts: list[str], end: int | None, length: int
) -> list[dict[str, Ids]]:
    """Joins texts, each closed by the token `end`, and cuts them into rows that start as any text does."""
    start = np.array(special_tokens_around(tokenizer)[0], np.int32)
    no_label, id_parts, label_parts = np.full_like(start, IGNORE), [start[:0]], [start[:0]]
    for document in _documents(tokenizer, texts):
        if np.array_equal(document[: len(start)], start):
            document = document[len(start) :]
        if end is not None and end not in document[-1:]:
            document = np.append(document, np.int32(end))
        id_parts += [start, document]
        label_parts += [no_label, document]
    ids, labels = np.concatenate(id_parts), np.concatenate(label_parts)
    rows, first, room = [], 0, max(1, length - len(start))
    while first < len(ids) - (not len(start)):
        if labels[first] == IGNORE:
            first += 1
            continue
        last = min(first + room, len(ids))
        while labels[last - 1] == IGNORE:
            last -= 1
        rows.append({"input_ids": np.append(start, ids[first:last]), "labels": np.append(no_label, labels[first:last])})
        first = last
    return rows
