"""Limits on the JSON that a request may hold, checked before any work that grows with it."""

from typing import Any

from ..chat.schemas import containers
from .errors import ApiError

MAX_DEPTH, MAX_VALUES = 64, 100_000


def too_deep(param: str | None) -> ApiError:
    return ApiError(f"{param or 'The body'} has JSON that is nested more than {MAX_DEPTH} levels deep.", param)


def check_json(value: dict[str, Any] | list[Any], param: str | None = None) -> None:
    """Refuses JSON that is too deep, or has too many values."""
    count = 0
    for depth, container in containers(value):
        if depth > MAX_DEPTH:
            raise too_deep(param)
        if (count := count + len(container)) > MAX_VALUES:
            raise ApiError(f"{param or 'The body'} has more than {MAX_VALUES:,} JSON values.", param)
