"""Opens a user's file, a folder or a Hub dataset as a table, which `datasets` stores or streams."""

import contextlib
import datetime
import glob
import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import datasets
from datasets.fingerprint import Hasher

from .files import ENDINGS, file_format, find_column, json_rows, open_file
from .separated import separated_rows

Stored: TypeAlias = "datasets.Dataset | datasets.IterableDataset"
Cells: TypeAlias = dict[str, Any]
# A streamed file is not read ahead, so its columns are those of this many rows.
_STREAMED_SAMPLE = 1000


@dataclass(frozen=True)
class Table:
    """Rows, with each value as it was saved.

    Attributes:
        source: Where they come from, for messages.
        stored: The rows. Go through `cells` to read one.
        columns: The names of their columns.
        is_json: Whether each row is stored whole, as JSON.
    """

    source: str
    stored: Stored
    columns: list[str]
    is_json: bool = False

    def cells(self, stored: Cells) -> Cells:
        return json.loads(stored["json"]) if self.is_json else _without_filling(stored)

    def __iter__(self) -> Iterator[Cells]:
        return map(self.cells, self.stored)

    def require(self, name: str) -> str:
        if (column := find_column(self.columns, name)) is None:
            raise ValueError(f"{self.source} has no column {name!r}. Its columns are {self.columns}.")
        return column


def _without_filling(value: Any) -> Any:
    """Takes out the nulls with which Arrow gives all objects in a column the same keys."""
    if isinstance(value, dict):
        return {key: _without_filling(item) for key, item in value.items() if item is not None}
    return list(map(_without_filling, value)) if isinstance(value, list) else value


def _rows_in(paths: list[Path], names: Collection[str]) -> Iterator[Cells]:
    for path in paths:
        yield from separated_rows(path, names) if file_format(path) == "csv" else json_rows(path)


def _as_json(paths: list[Path], names: Collection[str]) -> Iterator[Cells]:
    return ({"json": json.dumps(row)} for row in _rows_in(paths, names))


def _cache_for(paths: Iterable[Path]) -> str:
    """Returns a cache folder for this version of the files. Datasets goes by a time that `cp -p` and `tar` set back."""
    versions = [(str(path), path.stat().st_size, path.stat().st_ctime_ns) for path in paths if path.is_file()]
    return str(Path(datasets.config.HF_DATASETS_CACHE, Hasher.hash(versions) if versions else ""))


def _read_files(source: str, paths: list[Path], names: Collection[str], streaming: bool) -> Table:
    """Returns the rows of JSON, CSV and TSV files. Datasets makes a shard of each path."""
    rows = itertools.islice(_rows_in(paths, names), _STREAMED_SAMPLE if streaming else None)
    if not (columns := list(dict.fromkeys(itertools.chain.from_iterable(rows)))):
        raise ValueError(f"{source} has no rows.")
    features, arguments = datasets.Features(json=datasets.Value("large_string")), {"paths": paths, "names": (*names,)}
    if streaming:
        stored = datasets.IterableDataset.from_generator(_as_json, features, arguments)
    else:
        stored = datasets.Dataset.from_generator(_as_json, features, _cache_for(paths), gen_kwargs=arguments)
    return Table(source, stored, columns, is_json=True)


def _split_of(source: str, files: dict[str, list[Path]], names: Collection[str], split: str, streaming: bool) -> Table:
    """Returns a split, which may be a slice such as "train[:10%]", of the `files` of each split."""
    if split in files:
        return _read_files(source, files[split], names, streaming)
    tables = {name: _read_files(source, paths, names, False) for name, paths in files.items()}
    lengths = {name: len(table.stored) for name, table in tables.items()}
    parts = datasets.ReadInstruction.from_spec(split).to_absolute(lengths)
    stored = datasets.concatenate_datasets(
        [tables[part.splitname].stored.select(range(lengths[part.splitname])[part.from_ : part.to]) for part in parts]
    )
    columns = list(dict.fromkeys(column for part in parts for column in tables[part.splitname].columns))
    return Table(source, stored.to_iterable_dataset() if streaming else stored, columns, is_json=True)


def open_table(
    source: str, names: Collection[str], name: str | None = None, split: str = "train", streaming: bool = False
) -> Table:
    """Returns the rows of a file, a folder or a Hub dataset. `names` are columns that a CSV header may hold."""
    path, builder = Path(source), file_format(source)
    if path.is_dir():
        config = datasets.load_dataset_builder(source, name).config
        files = {str(split): list(map(Path, paths)) for split, paths in (config.data_files or {}).items()}
        paths = list(itertools.chain.from_iterable(files.values()))
        has_settings = any(getattr(config, key, None) for key in ("field", "names", "column_names"))
        if (
            paths
            and not has_settings
            and all(file_format(file) in ("json", "csv") and file.is_file() for file in paths)
        ):
            return _split_of(source, files, names, split, streaming)
        stored = datasets.load_dataset(source, name, split=split, streaming=streaming, cache_dir=_cache_for(paths))
    elif not path.exists():
        if builder or not path.name or source.startswith(("/", ".", "~")) or len(path.parts) > 2:
            raise FileNotFoundError(f"No such file: {source}")
        stored = datasets.load_dataset(source, name, split=split, streaming=streaming)
    elif builder in ("json", "csv"):
        return _split_of(source, {"train": [path]}, names, split, streaming)
    elif builder:
        stored = _load_file(path, builder, split, streaming)
    else:
        raise ValueError(f"Cannot tell the format of {source}. Its name must end in {ENDINGS}.")
    return Table(source, stored, list(stored.column_names or next(iter(stored), {})))


def _load_file(path: Path, builder: str, split: str, streaming: bool) -> Stored:
    options = {"cache_dir": _cache_for([path])}
    if builder == "text":
        with open_file(path) as file:  # Datasets would not name the file, and a stream would fail in mid-run.
            if not sum(1 for _ in file):
                raise ValueError(f"{path} has no rows.")
        options["encoding"] = "utf-8-sig"
    try:
        pattern = glob.escape(str(path.absolute()))
        return datasets.load_dataset(builder, data_files=pattern, split=split, streaming=streaming, **options)
    except (datasets.exceptions.DatasetGenerationError, StopIteration, TypeError, ValueError) as error:
        raise ValueError(f"Cannot read {path}: {str(error.__cause__ or error).strip() or 'it has no rows'}") from error


def cell_of(row: Cells, column: str | None) -> Any:
    """Returns a row's cell, or None. The rows of a JSON file may differ in how they spell a column."""
    return row.get(find_column(row, column) or "") if column else None


def text_of(value: object, column: str) -> str:
    """Returns a cell's text, with Unix line ends."""
    if isinstance(value, datetime.datetime):
        raise ValueError(f"{column!r} was read as a timestamp, so its text is lost. Give the data as a local file.")
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{column!r} must be text, got {value!r:.80}.")
    text = "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
    text.encode()  # Raises a `ValueError` for half of an emoji, which JSON can hold and tokenizers cannot.
    return text.replace("\r\n", "\n")


@contextlib.contextmanager
def in_row(number: int) -> Iterator[None]:
    """Adds a row's number, which counts from 0, to what is wrong with it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Row {number + 1}: {error}") from error
