"""Turns a table of text, prompts, completions or chats into `input_ids` and `labels`."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

import datasets
from transformers import PreTrainedTokenizerBase

from ..data.chats import ASKING, chat_of, check_no_media
from ..data.digest import table_digest
from ..data.files import file_format
from ..data.tables import Cells, Stored, Table, cell_of, in_row, open_table, text_of
from ..data.templates import ChatTokens
from ..data.text import text_rows
from ..model.blocks import IGNORE
from .columns import find_formats, header_names
from .recipe import DataSettings

Row = dict[str, list[int]]
_FEATURES = datasets.Features({name: datasets.List(datasets.Value("int32")) for name in ("input_ids", "labels")})


def answered(prompt: list[int], answer: list[int]) -> Row:
    return {"input_ids": prompt + answer, "labels": [IGNORE] * len(prompt) + answer}


def awaits_answer(labels: list[int]) -> bool:
    """Whether a row ends in a prompt, which the backbone is to answer. All others end in a label."""
    return labels[-1] == IGNORE


def _balanced(table: Table, column: str) -> Stored:
    """Orders the rows so that the values of `column` take turns."""
    seen: Counter[str] = Counter()
    ranks = []
    for value in (str(cell_of(row, column)).strip().casefold() for row in table):
        ranks.append(seen[value])
        seen[value] += 1
    return table.stored.select(sorted(range(len(ranks)), key=ranks.__getitem__))


class TrainingRows:
    """The rows of one run.

    Attributes:
        formats: The columns that are read, by their meaning, for each format that the table has.
        needs_answers: Whether the backbone is to write all answers. It may have to write some in any case.
        left_out: Counts the rows that were dropped, by reason.
        notes: What else the user should know, and whether it has been said.
        has_logged_answers: Whether any row is trained on an answer from the table.
    """

    def __init__(self, data: DataSettings, takes_text_as_prompts: bool = False) -> None:
        table = open_table(str(data.source), header_names(data), data.name, data.split, data.streaming)
        self.data, self.formats = data, find_formats(table, data)
        if takes_text_as_prompts and "text" in self.formats[0]:
            self.formats = [{"prompt": self.formats[0]["text"]}]
        self.is_text = "text" in self.formats[0]
        has_answers = any(found.keys() & {"messages", "completion", "text"} for found in self.formats)
        self.needs_answers = data.answers == "own" or not has_answers
        self.left_out: Counter[str] = Counter()
        self.notes: dict[str, bool] = {}
        self.has_logged_answers = False
        if self.is_text and data.answers == "own":
            raise ValueError(f"data.answers=own needs prompts or chats, and {data.source} holds plain text.")
        if self.needs_answers and data.streaming:
            raise ValueError("data.streaming cannot go with answers that the backbone writes: those are written first.")
        used = dict.fromkeys(column for found in self.formats for column in found.values())
        if unused := [column for column in table.columns if column not in used]:
            self.notes[f"Reading the columns {list(used)}, and not {unused[:20]}."] = False
        stored = _balanced(table, table.require(data.balance_column)) if data.balance_column else table.stored
        if data.max_rows:
            stored = stored.take(data.max_rows if data.streaming else min(data.max_rows, len(stored)))
        self.table = dataclasses.replace(table, stored=stored)

    def digest(self) -> str | None:
        """Returns a hash of the rows of a folder or a Hub dataset."""
        return table_digest(self.table, self.data.name, self.data.split)

    def tokenized(
        self, tokenizer: PreTrainedTokenizerBase, stops: Collection[int] = (), can_answer: bool = True
    ) -> Stored:
        """Returns rows of at most `max_length` tokens. Those that await an answer leave room for it.

        `stops` are the tokens at which the model's `generate` ends. `can_answer` is whether there is a backbone.
        """
        if self.is_text:
            stored = self._map(self._text, lambda texts: self._text_rows(tokenizer, texts))
            # A stream would hand its compact arrays to the collator, which is slow with them.
            return stored.map(lambda row: {key: row[key].tolist() for key in row}) if self.data.streaming else stored
        for found in self.formats if not tokenizer.chat_template else ():
            for column in filter(None, [found.pop(role, None) for role in ("system", "tools")]):
                self._note(f"The tokenizer has no chat template, so the column {column!r} is not read.")
        tokens = ChatTokens(tokenizer, stops, self._note)
        return self._map(lambda row: self._chat_rows(tokens, row, can_answer), itertools.chain.from_iterable)

    def _note(self, note: str) -> None:
        self.notes.setdefault(note, False)

    def report(self, say: Callable[[str], None]) -> None:
        """Says what has come up since the last report."""
        for note in [note for note, was_said in self.notes.items() if not was_said]:
            self.notes[note] = True
            say(note)
        for reason, count in (+self.left_out).items():
            say(f"Rows left out as {reason}: {count}")
        self.left_out.clear()

    def _map(self, read: Callable[[Cells], Any], join: Callable[[list[Any]], Iterable[Any]]) -> Stored:
        """Calls `read` on each row of the table, and has `join` make training rows of a batch of its results."""
        # Datasets hashes the function, so that must not hold the rows.
        cells, stored = dataclasses.replace(self.table, stored=None).cells, self.table.stored

        def by_column(batch: dict[str, Any], numbers: list[int]) -> dict[str, list[list[int]]]:
            results = []
            for index, number in enumerate(numbers):
                with in_row(number):
                    results.append(read(cells({name: batch[name][index] for name in batch})))
            rows = list(join(results))
            return {name: [row[name] for row in rows] for name in _FEATURES}

        # A cached result would come without the counts of what was left out.
        options = {} if self.data.streaming else {"load_from_cache_file": False, "desc": "Tokenizing"}
        remove = stored.column_names or self.table.columns
        return stored.map(
            by_column, batched=True, with_indices=True, remove_columns=remove, features=_FEATURES, **options
        )

    def _cells(self, row: Cells) -> Cells:
        """Returns a row's cells by their meaning, in the first format that it has."""
        found = next((form for form in self.formats if cell_of(row, next(iter(form.values())))), self.formats[0])
        cells = {role: cell_of(row, column) for role, column in found.items()}
        if self.data.answers == "own" and not cells.get("completion"):
            cells.pop("completion", None)
        return cells

    def _chat_rows(self, tokens: ChatTokens, cells: Cells, can_answer: bool) -> list[Row]:
        """Returns one row for a chat, and another wherever a prompt does not go on from the answer before it."""
        check_no_media(cells)
        if not (chat := chat_of(self._cells(cells), self._note)):
            self.left_out["empty"] += 1
            return []
        chat = tokens.fitted(chat)
        data, turns, problem = self.data, chat.turns, None
        rows: list[Row] = []
        wanted = [index for index, turn in enumerate(turns) if index and self._is_wanted(turn)]
        if turns[-1]["role"] in ASKING:
            if can_answer and not data.streaming:
                wanted.append(len(turns))
            else:
                problem = f"unanswered, which needs {'data.streaming=false' if can_answer else 'a model.backbone'}"
        for index in wanted:
            is_open = data.answers == "own" or index == len(turns)
            prompt, answer = (tokens.prompt(chat, index), []) if is_open else tokens.exchange(chat, index)
            if len(prompt) + (data.max_new_tokens if is_open else len(answer)) > data.max_length:
                problem = f"longer than data.max_length={data.max_length}"
                problem += f", with data.max_new_tokens={data.max_new_tokens} for the answer" * is_open
                break
            row = answered(prompt, answer)
            if data.answers != "own" and rows and prompt[: len(rows[-1]["labels"])] == rows[-1]["input_ids"]:
                earlier = rows.pop()["labels"]
                row["labels"][: len(earlier)] = earlier
            rows.append(row)
            self.has_logged_answers |= not is_open
        if not rows:
            self.left_out[problem or "without an answer to train on"] += 1
        elif problem:
            self.left_out[f"{problem} (their last turns only)"] += 1
        return rows

    def _is_wanted(self, turn: dict[str, Any]) -> bool:
        is_written = (turn["content"] or "").strip() or "tool_calls" in turn or self.data.answers == "own"
        return turn["role"] == "assistant" and bool(is_written) and turn.get("weight") != 0

    def _text(self, row: Cells) -> str:
        return text_of(cell_of(row, self.formats[0]["text"]), "text")

    def _text_rows(self, tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[Any]:
        """The lines of a text file are one running text. The rows of a table are documents."""
        if file_format(self.table.source) == "text":
            return text_rows(tokenizer, ["\n".join(texts) + "\n"], None, self.data.max_length)
        documents = [text for text in texts if text.strip()]
        self.left_out["empty"] += len(texts) - len(documents)
        return text_rows(tokenizer, documents, tokenizer.eos_token_id, self.data.max_length)
