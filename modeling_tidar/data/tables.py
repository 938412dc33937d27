"""Opens a user's file or a Hub dataset through `datasets`, and finds its columns."""

import csv
import itertools
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeAlias

import datasets

_FORMATS = {".txt": "text", ".md": "text", ".jsonl": "json", ".ndjson": "json", ".json": "json"}
_FORMATS |= {".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}

Table: TypeAlias = "datasets.Dataset | datasets.IterableDataset"


def file_format(source: str) -> str | None:
    return _FORMATS.get(Path(source).suffix.lower())


def _plain(name: str) -> str:
    return name.strip().casefold()


def find_column(columns: Collection[str], name: str) -> str | None:
    """Returns the column called `name`, whatever its letter case and the spaces around it."""
    found = [name] if name in columns else [column for column in columns if _plain(column) == _plain(name)]
    if len(found) > 1:
        raise ValueError(f"The columns {found} could each be {name!r}. Rename all but one.")
    return found[0] if found else None


def _check_utf8(path: Path) -> None:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                line.decode()
            except UnicodeDecodeError as error:
                around = line[max(0, error.start - 30) : error.start + 30]
                raise ValueError(f"{path} is not UTF-8: line {number} has {around!r}. Save it as UTF-8.") from error


def _csv_options(path: Path, names: Collection[str]) -> dict[str, Any]:
    """Finds the header, which may stand under a title, and the separator, by looking for one of `names`."""
    with path.open(encoding="utf-8-sig") as file:
        lines = list(itertools.islice(file, 20))
    for (number, line), separator in itertools.product(enumerate(lines), "\t,;|" if path.suffix == ".tsv" else ",;\t|"):
        header = [cell.strip() for cell in next(csv.reader([line], delimiter=separator), [])]
        if any(find_column(header, name) for name in names):
            header = [cell or f"column {index + 1}" for index, cell in enumerate(header)]
            if len(set(header)) < len(header):
                raise ValueError(f"{path} has two columns of one name: {header}.")
            # Read as a row, the header fixes the width: pandas then refuses a longer row, where it would cut it.
            features = datasets.Features({cell: datasets.Value("string") for cell in header})
            options = {"sep": separator, "skiprows": number, "names": header, "header": None, "na_filter": False}
            return options | {"features": features, "skipinitialspace": separator + " " in line}
    raise ValueError(f"{path} has no header with a column named {' or '.join(names)}. It starts {lines[:1]}.")


def open_table(
    source: str, names: Collection[str], name: str | None = None, split: str = "train", streaming: bool = False
) -> Table:
    """Returns the rows of a file, a folder or a Hub dataset. `names` are columns that a CSV header may hold."""
    path, builder = Path(source), file_format(source)
    if not path.exists() and (builder or not path.name or source.startswith(("/", ".", "~")) or len(path.parts) > 2):
        raise FileNotFoundError(f"No such file: {source}")
    if not path.is_file():
        return datasets.load_dataset(source, name, split=split, streaming=streaming)
    if builder is None:
        raise ValueError(f"Cannot tell the format of {source}. Its name must end in {', '.join(_FORMATS)}.")
    if not path.stat().st_size:
        raise ValueError(f"{source} is empty.")
    if builder != "parquet":
        _check_utf8(path)
    options = _csv_options(path, names) if builder == "csv" else {}
    options |= {"encoding": "utf-8-sig"} if builder in ("text", "csv") else {}
    # `datasets` reads a file name as a pattern, in which brackets and stars have a meaning.
    pattern = "".join(f"[{letter}]" if letter in "[*?" else letter for letter in str(path.absolute()))
    try:
        rows = datasets.load_dataset(builder, data_files=pattern, split=split, streaming=streaming, **options)
    except (datasets.exceptions.DatasetGenerationError, StopIteration, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot read {source}: {str(error.__cause__ or error).strip() or 'it has no rows'}"
        ) from error
    if builder != "csv":
        return rows
    if not streaming and len(rows) == 1:
        raise ValueError(f"{source} has a header and no rows.")
    return rows.skip(1)


def columns_of(rows: Table) -> list[str]:
    return list(rows.column_names or next(iter(rows), {}))


def require_column(rows: Table, name: str, source: str) -> str:
    if (column := find_column(columns_of(rows), name)) is None:
        raise ValueError(f"{source} has no column {name!r}. Its columns are {columns_of(rows)}.")
    return column


def text_of(value: object, column: str, number: int) -> str:
    """Returns a cell's text, with Unix line ends. `number` counts rows from 0."""
    if isinstance(value, list | dict):
        raise ValueError(f"Row {number + 1}: {column!r} must be text, got {value!r:.80}.")
    return "" if value is None else str(value).replace("\r\n", "\n")
