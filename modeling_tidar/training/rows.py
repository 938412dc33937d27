"""Turns a table of text, prompts, completions or chats into `input_ids` and `labels`."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import jinja2
from transformers import PreTrainedTokenizerBase

from ..data.prompts import encode_prompt
from ..data.tables import Table, columns_of, file_format, find_column, open_table, require_column, text_of
from ..objective.blocks import IGNORE
from .recipe import ROLES, DataSettings

Row = dict[str, list[int]]


def _find_roles(table: Table, data: DataSettings) -> dict[str, str]:
    """Returns the columns to train on by role: messages, prompt and completion, prompt alone, or text."""
    named = {role: getattr(data, f"{role}_column") for role in ROLES}
    if any(named.values()):
        found = {role: require_column(table, name, str(data.source)) for role, name in named.items() if name}
        if "completion" in found:
            found["prompt"] = found.get("prompt") or require_column(table, "prompt", str(data.source))
        elif "prompt" in found and (column := find_column(columns_of(table), "completion")):
            found["completion"] = column
    else:
        found = {role: column for role in ROLES if (column := find_column(columns_of(table), role))}
    for roles in (["messages"], ["prompt", "completion"], ["prompt"], ["text"]):
        if all(role in found for role in roles):
            return {role: found[role] for role in roles}
    raise ValueError(
        f"{data.source} has no column named messages, prompt or text. Its columns are {columns_of(table)}. "
        "Name one, as in data.prompt_column=question."
    )


def _balanced(table: Table, column: str) -> Table:
    """Orders the rows so that the values of `column` take turns."""
    seen: Counter[str] = Counter()
    ranks = []
    for value in map(str, table[column]):
        ranks.append(seen[value])
        seen[value] += 1
    return table.select(sorted(range(len(ranks)), key=ranks.__getitem__))


def answered(prompt: list[int], answer: list[int]) -> Row:
    return {"input_ids": prompt + answer, "labels": [IGNORE] * len(prompt) + answer}


class TrainingRows:
    """The rows of one run. `left_out` counts the rows that were dropped, by reason."""

    def __init__(self, data: DataSettings) -> None:
        names = [getattr(data, f"{role}_column") for role in ROLES]
        names = [name for name in names if name] or list(ROLES)
        table = open_table(str(data.source), names, data.name, data.split, data.streaming)
        self.data = data
        self.columns = _find_roles(table, data)
        self.needs_answers = list(self.columns) == ["prompt"]
        self.left_out: Counter[str] = Counter()
        if self.needs_answers and data.streaming:
            raise ValueError("data.streaming cannot go with prompts alone, whose answers are written first.")
        if data.balance_column:
            table = _balanced(table, require_column(table, data.balance_column, str(data.source)))
        if data.max_rows:
            table = table.take(data.max_rows if data.streaming else min(data.max_rows, len(table)))
        self.table = table

    def tokenized(self, tokenizer: PreTrainedTokenizerBase) -> Table:
        """Returns rows of at most `max_length` tokens. Prompts alone leave room for their answers."""
        room = self.data.max_length - (self.data.max_new_tokens if self.needs_answers else 0)
        left_out, columns = self.left_out, self.columns
        if "text" in columns:
            # The lines of a text file are one running text. The rows of a table are documents.
            in_lines = file_format(str(self.data.source)) == "text"

            def convert(batch: dict[str, Any], numbers: list[int]) -> list[Row]:
                texts = [text_of(*cell) for cell in zip(batch[columns["text"]], itertools.repeat("text"), numbers)]
                if in_lines:
                    ids = tokenizer("\n".join(texts) + "\n", add_special_tokens=False, verbose=False)["input_ids"]
                else:
                    left_out["empty"] += sum(not text.strip() for text in texts)
                    filled, end = [text for text in texts if text.strip()], _end(tokenizer)
                    documents = tokenizer(filled, verbose=False)["input_ids"] if filled else []
                    ids = [token for document in documents for token in document + end]
                return [answered([], ids[start : start + room]) for start in range(0, len(ids) - 1, room)]
        else:

            def convert(batch: dict[str, Any], numbers: list[int]) -> list[Row]:
                cells = [{role: batch[column][i] for role, column in columns.items()} for i in range(len(numbers))]
                rows = [_encode(tokenizer, *numbered) for numbered in zip(cells, numbers, strict=True)]
                left_out["empty"] += rows.count(None)
                left_out[f"longer than {room} tokens"] += sum(len(row["input_ids"]) > room for row in rows if row)
                return [row for row in rows if row and len(row["input_ids"]) <= room]

        return self._map(convert)

    def _map(self, convert: Callable[[dict[str, Any], list[int]], list[Row]]) -> Table:
        def by_column(batch: dict[str, Any], numbers: list[int]) -> dict[str, list[list[int]]]:
            rows = convert(batch, numbers)
            return {name: [row[name] for row in rows] for name in ("input_ids", "labels")}

        # A cached result would come without the counts of what was left out.
        options = {} if self.data.streaming else {"load_from_cache_file": False, "desc": "Tokenizing"}
        remove = columns_of(self.table)
        return self.table.map(by_column, batched=True, with_indices=True, remove_columns=remove, **options)


def _end(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def _encode(tokenizer: PreTrainedTokenizerBase, cells: dict[str, Any], number: int) -> Row | None:
    """Returns a row whose labels are its answers, or None for an empty one."""
    if "messages" in cells:
        return _encode_chat(tokenizer, cells["messages"], number) if cells["messages"] else None
    texts = {role: text_of(value, role, number) for role, value in cells.items()}
    if not all(text.strip() for text in texts.values()):
        return None
    prompt = encode_prompt(tokenizer, texts["prompt"])
    if "completion" not in texts:
        return answered(prompt, [])
    return answered(prompt, tokenizer(texts["completion"], add_special_tokens=False)["input_ids"] + _end(tokenizer))


def _encode_chat(tokenizer: PreTrainedTokenizerBase, messages: object, number: int) -> Row | None:
    if not isinstance(messages, list) or not all(
        isinstance(turn, dict) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)
        for turn in messages
    ):
        raise ValueError(f"Row {number + 1}: messages must be a list of role and content, got {messages!r:.80}.")
    messages = [turn | {"role": turn["role"].strip().lower()} for turn in messages]

    def render(turns: list[Any], **options: Any) -> list[int]:
        try:
            return cast(list[int], tokenizer.apply_chat_template(turns, return_dict=False, **options))
        except jinja2.TemplateError as error:
            raise ValueError(f"Row {number + 1}: the chat template refuses it: {error}") from error

    ids = render(messages)
    labels = [IGNORE] * len(ids)
    for index, turn in enumerate(messages):
        if index and turn["role"] == "assistant":
            before, through = render(messages[:index], add_generation_prompt=True), render(messages[: index + 1])
            if ids[: len(through)] != through:
                raise ValueError(f"Row {number + 1}: the chat template rewrites earlier turns. Give one answer a row.")
            labels[len(before) : len(through)] = ids[len(before) : len(through)]
    return {"input_ids": ids, "labels": labels} if set(labels) != {IGNORE} else None
