"""Limits on the JSON that a request may hold, checked before any work that grows with it."""

import json
from collections.abc import Iterator
from typing import Any

from .errors import ApiError

MAX_DEPTH, MAX_VALUES = 64, 100_000
MAX_SCHEMA_BYTES, MAX_REFERENCES, MAX_MIN_ITEMS = 64 * 1024, 200, 1000
MAX_OPTIONAL_PROPERTIES = 400  # llguidance gives up at 500.


def _containers(value: Any) -> Iterator[tuple[int, Any]]:
    """Yields each object and array within a JSON value, with its depth, and without recursion."""
    waiting = [(1, value)]
    while waiting:
        depth, container = waiting.pop()
        yield depth, container
        items = container.values() if isinstance(container, dict) else container
        waiting += ((depth + 1, item) for item in items if isinstance(item, dict | list))


def too_deep(param: str | None) -> ApiError:
    return ApiError(f"{param or 'The body'} has JSON that is nested more than {MAX_DEPTH} levels deep.", param)


def check_json(value: dict[str, Any] | list[Any], param: str | None = None) -> None:
    """Refuses JSON that is too deep, or has too many values."""
    count = 0
    for depth, container in _containers(value):
        if depth > MAX_DEPTH:
            raise too_deep(param)
        if (count := count + len(container)) > MAX_VALUES:
            raise ApiError(f"{param or 'The body'} has more than {MAX_VALUES:,} JSON values.", param)


def check_schema(schema: dict[str, Any]) -> None:
    """Raises `ValueError` for a JSON schema that is past a limit."""
    if (size := len(json.dumps(schema, ensure_ascii=False, separators=(",", ":")).encode())) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema has {size:,} bytes, over the limit of {MAX_SCHEMA_BYTES:,}.")
    parts = [part for _, part in _containers(schema) if isinstance(part, dict)]
    if len({part["$ref"] for part in parts if isinstance(part.get("$ref"), str)}) > MAX_REFERENCES:
        raise ValueError(f"the schema has more than {MAX_REFERENCES} different values of $ref.")
    for part in parts:
        if isinstance(part.get("minItems"), int | float) and part["minItems"] > MAX_MIN_ITEMS:
            raise ValueError(f"minItems must be at most {MAX_MIN_ITEMS:,}.")
        properties, required = part.get("properties"), part.get("required")
        required = set(map(str, required)) if isinstance(required, list) else set()
        if isinstance(properties, dict) and len(properties.keys() - required) > MAX_OPTIONAL_PROPERTIES:
            raise ValueError(f"an object may have at most {MAX_OPTIONAL_PROPERTIES} optional properties.")
