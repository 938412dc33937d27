"""Checks of the numbers and names that users pass."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def check_number(name: str, value: Any, low: float, high: float = math.inf, whole: bool = False) -> None:
    """Raises `ValueError` unless `value` is a finite number from `low` to `high`."""
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and low <= value <= high):
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a {'whole' if whole else 'finite'} number {span}, got {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Raises `ValueError` unless `value` is one of `choices`."""
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
