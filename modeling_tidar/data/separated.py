"""Reads CSV and TSV files. One that could be read in two ways that give other rows is refused."""

import csv
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from .files import find_column, open_file, suffix_of

_SEPARATORS = ",;\t|"
_TITLE_LINES = 20
_LONGEST_CELL = 2**31 - 1


def _filled_cells(line: str, separator: str) -> list[str]:
    return [cell for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if cell.strip()]


def _could_be_a_row(above: list[str], width: int) -> bool:
    """Whether a line of `width` cells may lie under another header, and not under a title."""
    widths = [max(len(_filled_cells(line, separator)) for separator in _SEPARATORS) for line in above]
    return max(widths, default=0) >= max(2, width) or (width == 1 and len(above) > 1 and all(widths))


def _find_header(path: Path, names: Collection[str]) -> tuple[int, dict[str, Any]]:
    """Looks for one of `names`. Returns the number of lines above the header, and the arguments of `csv.reader`."""
    with open_file(path) as file:
        lines = list(itertools.islice(file, _TITLE_LINES))
    if not lines:
        raise ValueError(f"{path} has no rows.")
    refusal = f"{path} has no header with a column named {' or '.join(names)}. It starts {lines[0][:200]!r}."
    separators = "\t" * (suffix_of(path) == ".tsv") + _SEPARATORS
    for (start, line), separator in itertools.product(enumerate(lines), separators):
        cells = _filled_cells(line, separator)
        if matches := sum(find_column(cells, name) is not None for name in names):
            if matches == 1 and _could_be_a_row(lines[:start], len(cells)):
                raise ValueError(f"{refusal} If line {start + 1} is the header, delete the lines above it.")
            return start, {"delimiter": separator, "skipinitialspace": separator + " " in line}
    raise ValueError(refusal)


def _records(path: Path, start: int, dialect: dict[str, Any]) -> Iterator[tuple[int, int, list[str]]]:
    """Yields the first line, the last line and the cells of each record, from the header on."""
    with open_file(path) as file:
        reader, last = csv.reader(itertools.islice(file, start, None), strict=True, **dialect), start
        try:
            for cells in reader:
                first, last = last + 1, start + reader.line_num
                if len(cells) > 1 or "".join(cells).strip():
                    yield first, last, cells
        except csv.Error as error:
            raise ValueError(
                f"Cannot read {path}: a quote in the row on line {last + 1} does not enclose a whole cell. Put the "
                'cell in quotes, with no space after them, and write a quote within it as "".'
            ) from error


def _is_table(path: Path, start: int, dialect: dict[str, Any]) -> bool:
    try:
        return len({len(cells) for _, _, cells in _records(path, start, dialect)}) == 1
    except ValueError:
        return False


def separated_rows(path: Path, names: Collection[str]) -> Iterator[dict[str, str]]:
    """Yields the rows of a file whose header holds one of `names`."""
    csv.field_size_limit(_LONGEST_CELL)
    start, dialect = _find_header(path, names)
    # Spreadsheets put quotes around the cells of a TSV file, and most programs do not.
    unquoted = dialect | {"quoting": csv.QUOTE_NONE}
    lines_are_rows = dialect["delimiter"] == "\t" and _is_table(path, start, unquoted)
    records = _records(path, start, unquoted if lines_are_rows and not _is_table(path, start, dialect) else dialect)
    header = [cell.strip() or f"column {index + 1}" for index, cell in enumerate(next(records)[2])]
    if len(set(header)) < len(header):
        raise ValueError(f"{path} has two columns of one name: {header}.")
    for first, last, cells in records:
        if first < last and (lines_are_rows or len(cells) != len(header)):
            raise ValueError(
                f"Cannot read {path}: a quote on line {first} closes on line {last}, so those lines may be one row or "
                "several. Save the file as CSV from a spreadsheet, or as JSON Lines."
            )
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"Cannot read {path}: line {first} has {len(cells)} cells, and the header {len(header)}. "
                f"Put quotes around a cell that holds {dialect['delimiter']!r}."
            )
        yield dict(zip(header, cells + [""] * len(header), strict=False))
