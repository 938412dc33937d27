"""Opens users' files, compressed or not, and reads JSON without changing a value."""

import contextlib
import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

import fsspec

_FORMATS = {".txt": "text", ".md": "text", ".jsonl": "json", ".ndjson": "json", ".json": "json"}
_FORMATS |= {".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
ENDINGS = f"{', '.join(_FORMATS)}, which {', '.join(_COMPRESSIONS)} may follow"


def suffix_of(source: str | Path) -> str:
    """Returns the ending that tells a file's format: ".csv" for "Rows.CSV.gz"."""
    path = Path(str(source).lower())
    return Path(path.stem).suffix if path.suffix in _COMPRESSIONS else path.suffix


def file_format(source: str | Path) -> str | None:
    return _FORMATS.get(suffix_of(source))


def find_column(columns: Collection[str], name: str) -> str | None:
    """Returns the column called `name`, whatever its letter case and the spaces around it."""
    plain = name.strip().casefold()
    found = [name] if name in columns else [column for column in columns if column.strip().casefold() == plain]
    if len(found) > 1:
        raise ValueError(f"The columns {found} could each be {name!r}. Rename all but one.")
    return found[0] if found else None


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[IO[str]]:
    """Opens UTF-8 text. Other bytes, and a damaged archive, raise a `ValueError` that names the file."""
    compression = _COMPRESSIONS.get(path.suffix.lower())
    if compression not in fsspec.available_compressions():
        raise ImportError(f"Reading {path} needs another package: pip install zstandard")
    local = fsspec.filesystem("file")
    try:
        with fsspec.core.OpenFile(local, str(path), "rt", compression, "utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        around = error.object[max(0, error.start - 30) : error.start + 30]
        raise ValueError(f"{path} is not UTF-8: it holds {around!r}. Save it as UTF-8.") from error
    except ValueError:
        raise
    except Exception as error:  # Each kind of compression raises another class.
        raise ValueError(f"Cannot read {path}: {error}") from error


class _Typed(float):
    """A number that remembers how it was typed, so that the answer 1.50 does not become 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


def _json_values(file: IO[str], path: Path) -> Iterator[Any]:
    """Yields the JSON values of a file: line by line, until one spreads over several."""
    decoder, filled = json.JSONDecoder(parse_float=_Typed), re.compile(r"[^\s\ufeff]")
    for number, text in enumerate(file):
        position, has_rest = 0, False
        while start := filled.search(text, position):
            try:
                value, position = decoder.raw_decode(text, start.start())
            except json.JSONDecodeError as error:
                if has_rest or filled.search(text, error.pos):
                    raise ValueError(f"Cannot read {path}: line {number + error.lineno}: {error.msg}.") from error
                text, has_rest = text + file.read(), True
            else:
                yield value


def json_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the rows of JSON Lines, or of a JSON list.

    The reader of `datasets` gives each column one type. That turns dates into timestamps, and gives each tool the
    parameters of all the others.
    """
    with open_file(path) as file:
        for value in _json_values(file, path):
            for row in value if isinstance(value, list) else [value]:
                if not isinstance(row, dict | str):
                    raise ValueError(f"Cannot read {path}: a row must be a JSON object, got {row!r:.80}.")
                cells = row.items() if isinstance(row, dict) else [("text", row)]
                yield {name: _cell(cell) for name, cell in cells}


def _cell(value: object) -> object:
    if isinstance(value, _Typed):
        return value.text
    if isinstance(value, list):  # Of a chat's numbers, only those in the place of a text become one.
        return [
            {key: _cell(item) if key in ("content", "value") else item for key, item in turn.items()}
            if isinstance(turn, dict)
            else turn
            for turn in value
        ]
    return None if isinstance(value, float) and math.isnan(value) else value  # As pandas writes an empty cell.
