"""Reads CSV and TSV files. Where one can be read in two ways that give other rows, it is refused."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from .files import open_file, suffix_of
from .names import find_column

_SEPARATORS = ",;\t|"
_TITLE_LINES = 20
_LONGEST_CELL = 2**31 - 1


@dataclass(frozen=True)
class Separated:
    """A file, and the way to read it.

    Attributes:
        path: The file.
        separator: What stands between cells.
        start: The number of lines above the header.
        is_spaced: Whether a space follows each separator.
        has_quoting: Whether quotes enclose cells. Otherwise they are text.
        is_padded: Whether to drop the spaces between a closing quote and the separator.
    """

    path: Path
    separator: str
    start: int
    is_spaced: bool
    has_quoting: bool = True
    is_padded: bool = False

    def records(self) -> Iterator[tuple[int, int, list[str]]]:
        """Yields the first line, the last line and the cells of each record. Raises `csv.Error` for a stray quote."""
        csv.field_size_limit(_LONGEST_CELL)
        with open_file(self.path) as file:
            lines = itertools.islice(file, self.start, None)
            padding = re.compile(rf'(?<!")("(?:"")*) +(?=[{self.separator}\r\n]|\Z)')
            reader = csv.reader(
                (padding.sub(r"\1", line) for line in lines) if self.is_padded else lines,
                delimiter=self.separator,
                skipinitialspace=self.is_spaced,
                quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
                strict=True,
            )
            last = self.start
            try:
                for cells in reader:
                    first, last = last + 1, self.start + reader.line_num
                    if len(cells) > 1 or "".join(cells).strip():
                        yield first, last, cells
            except csv.Error as error:
                raise csv.Error(f"a quote in the row on line {last + 1} does not enclose a whole cell") from error

    def rows(self) -> Iterator[dict[str, str]]:
        records = self.records()
        header = [cell.strip() or f"column {index + 1}" for index, cell in enumerate(next(records)[2])]
        if len(set(header)) < len(header):
            raise ValueError(f"{self.path} has two columns of one name: {header}.")
        for first, _, cells in records:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(
                    f"Cannot read {self.path}: line {first} has {len(cells)} cells, and the header {len(header)}. "
                    f"Put quotes around a cell that holds {self.separator!r}."
                )
            yield dict(zip(header, cells + [""] * len(header), strict=False))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _first_records(lines: list[str], separator: str) -> dict[int, list[str]]:
    """Returns the cells of each record, by the number of lines above it."""
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    ends = [(cells, reader.line_num) for cells in reader]
    return {start: cells for (_, start), (cells, _) in itertools.pairwise([([], 0), *ends])}


def _could_be_a_row(start: int, own: dict[int, list[str]], readings: Collection[dict[int, list[str]]]) -> bool:
    """Whether the line `start` may lie under another header, and not under a title. `own` is one of `readings`."""
    for records in readings:
        widest = max((_filled(cells) for line, cells in records.items() if line < start), default=0)
        if widest > 1 and (start not in records or (len(records[start]) > 1 and _filled(records[start]) <= widest)):
            return True
    above = [_filled(cells) for line, cells in own.items() if line < start]
    return len(own[start]) == 1 and len(above) > 1 and all(above)


def _find_header(path: Path, names: Collection[str]) -> Separated:
    """Finds the header, which may stand under a title, and the separator, by looking for one of `names`."""
    with open_file(path) as file:
        lines = list(itertools.islice(file, 2 * _TITLE_LINES))
    separators = dict.fromkeys("\t" * (suffix_of(path) == ".tsv") + _SEPARATORS)
    readings = {separator: _first_records(lines, separator) for separator in separators}
    refusal = f"{path} has no header with a column named {' or '.join(names)}. It starts {lines[0][:200]!r}."
    for start, (separator, records) in itertools.product(range(_TITLE_LINES), readings.items()):
        if matches := sum(find_column(records.get(start, []), name) is not None for name in names):
            if matches == 1 and _could_be_a_row(start, records, readings.values()):
                raise ValueError(f"{refusal} If line {start + 1} is the header, delete the lines above it.")
            return Separated(path, separator, start, separator + " " in lines[start])
    raise ValueError(refusal)


def _is_table(file: Separated) -> bool:
    return len({len(cells) for _, _, cells in file.records()}) == 1


def open_separated(path: Path, names: Collection[str]) -> Separated:
    """Settles how to read a file. Spreadsheets put quotes around the cells of a TSV file, and most programs do not."""
    return _settled(_find_header(path, names))


def _settled(quoted: Separated) -> Separated:
    path = quoted.path
    is_tsv, literal = quoted.separator == "\t", replace(quoted, has_quoting=False)
    try:
        width = len(next(quoted.records())[2])
        spread = [(first, last, len(cells)) for first, last, cells in quoted.records() if first < last]
    except csv.Error as error:
        if is_tsv and _is_table(literal):
            return literal
        if not quoted.is_padded:
            return _settled(replace(quoted, is_padded=True))
        raise ValueError(f'Cannot read {path}: {error}. Put the cell in quotes, and write its own as "".') from error
    misfits = [record for record in spread if record[2] != width]
    if spread and is_tsv and _is_table(literal):
        if misfits:
            return literal
        misfits = spread
    for first, last, _ in misfits:
        raise ValueError(
            f"Cannot read {path}: a quote on line {first} closes on line {last}, so those lines may be one row or "
            "several. Save the file as CSV from a spreadsheet, or as JSON Lines."
        )
    return quoted
