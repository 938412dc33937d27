"""Matches the names of columns as people type them."""

from collections.abc import Collection


def find_column(columns: Collection[str], name: str) -> str | None:
    """Returns the column called `name`, whatever its letter case and the spaces around it."""
    plain = name.strip().casefold()
    found = [name] if name in columns else [column for column in columns if column.strip().casefold() == plain]
    if len(found) > 1:
        raise ValueError(f"The columns {found} could each be {name!r}. Rename all but one.")
    return found[0] if found else None
