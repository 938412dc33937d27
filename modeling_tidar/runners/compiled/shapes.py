"""The few shapes that steps are rounded up to."""

# The slots of a row. A larger step, like one of more than `MOST_IN_ALL` slots, runs on the backbone's own layers.
MOST_SLOTS = 256
MOST_IN_ALL = 2048


def _at_least(count: int, size: int, factor: int) -> int:
    while size < count:
        size *= factor
    return size


def rounded_rows(rows: int) -> int:
    """1, 4, 16, 32, 64 and so on."""
    return _at_least(rows, 1, 4) if rows <= 16 else _at_least(rows, 16, 2)


def rounded_keys(keys: int) -> int:
    return _at_least(keys, 512, 2)


def shape_of(rows: int, slots: int) -> tuple[int, int]:
    """Returns the rows, and the slots of each. The compiled code takes any number of slots in all but one."""
    return rounded_rows(rows), max(_at_least(slots, 1, 4), 3 - rows)
