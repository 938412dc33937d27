"""Takes apart the JSON schema of a tool's arguments, and holds a schema to its limits."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
KINDS = ("string", "number", "boolean", "null", "array", "object")
MAX_SCHEMA_BYTES, MAX_REFERENCES, MAX_MIN_ITEMS = 64 * 1024, 200, 1000
MAX_OPTIONAL_PROPERTIES = 400  # llguidance gives up at 500.
_MAX_STEPS = 5000  # For the choices of one value. Unions within an intersection multiply.
SCHEMA_ERRORS = (ValueError, TypeError, AttributeError, LookupError, RecursionError)
_KIND_OF_TYPE = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
# The keywords that limit a value of each kind. All others that are left in a choice only describe it.
KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
}
_LIMITING = {"type", "enum", *(keyword for keywords in KEYWORDS.values() for keyword in keywords)}


def kind_of(value: Any) -> str:
    return _KIND_OF_TYPE.get(type(value), "null")


def kind_in(choice: Schema) -> str:
    return "number" if choice["type"] == "integer" else choice["type"]


def containers(value: Any) -> Iterator[tuple[int, Any]]:
    """Yields each object and array within a JSON value, with its depth, and without recursion."""
    waiting = [(1, value)]
    while waiting:
        depth, container = waiting.pop()
        yield depth, container
        items = container.values() if isinstance(container, dict) else container
        waiting += ((depth + 1, item) for item in items if isinstance(item, dict | list))


def check_schema(schema: Schema) -> None:
    """Raises `ValueError` for a JSON schema that is past a limit."""
    if (size := len(json.dumps(schema, ensure_ascii=False, separators=(",", ":")).encode())) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema has {size:,} bytes, over the limit of {MAX_SCHEMA_BYTES:,}.")
    parts = [part for _, part in containers(schema) if isinstance(part, dict)]
    if len({part["$ref"] for part in parts if isinstance(part.get("$ref"), str)}) > MAX_REFERENCES:
        raise ValueError(f"the schema has more than {MAX_REFERENCES} different values of $ref.")
    for part in parts:
        if isinstance(part.get("minItems"), int | float) and part["minItems"] > MAX_MIN_ITEMS:
            raise ValueError(f"minItems must be at most {MAX_MIN_ITEMS:,}.")
        properties, required = part.get("properties"), part.get("required")
        required = set(map(str, required)) if isinstance(required, list) else set()
        if isinstance(properties, dict) and len(properties.keys() - required) > MAX_OPTIONAL_PROPERTIES:
            raise ValueError(f"an object may have at most {MAX_OPTIONAL_PROPERTIES} optional properties.")


def _referred_to(reference: str, root: Schema) -> Any:
    start, *path = unquote(reference).split("/")
    if start != "#":
        raise ValueError(f"the $ref {reference!r:.80} points outside the schema.")
    target: Any = root
    for step in path:
        target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    return target


def _types_in(schema: Schema) -> list[str]:
    types = schema.get("type", list(KINDS))
    types = [types] if isinstance(types, str) else types
    if not {*types} <= {*KINDS, "integer"}:
        raise ValueError(f"the type {schema['type']!r:.80} is not known.")
    return types


def property_in(schema: Schema, key: str) -> Any:
    """Returns the schema of an object's member. One that a pattern may govern is taken to be anything."""
    other = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    return schema.get("properties", {}).get(key, other)


def _intersection(first: Schema, second: Schema) -> Schema:
    """Returns a schema for what fits two. Where that takes more than this can do, it is wider, and has "is_wider"."""
    both = first | second
    for keyword in first.keys() & second.keys():
        one, other = first[keyword], second[keyword]
        if keyword == "type":
            pair = _types_in(first), _types_in(second)
            has_integer = all({"integer", "number"} & {*types} for types in pair)
            both[keyword] = [name for name in pair[0] if name in pair[1]]
            if has_integer and not {"integer", "number"} & {*both[keyword]}:
                both[keyword].append("integer")
        elif keyword == "enum":
            both[keyword] = [value for value in one if value in other]
        elif keyword == "required":
            both[keyword] = [*one, *other]
        elif keyword in ("items", "additionalProperties"):
            both[keyword] = one if one == other else {"allOf": [one, other]}
        elif keyword != "properties" and one != other:
            both["is_wider"] = True
    if "properties" in both:
        both["properties"] = {}
        for key in first.get("properties", {}) | second.get("properties", {}):
            parts = [part for part in (property_in(first, key), property_in(second, key)) if part is not True]
            both["properties"][key] = parts[0] if len(parts) == 1 else {"allOf": parts}
    return both


def _expanded(schema: Any, root: Schema, steps: Iterator[int], references: tuple[str, ...] = ()) -> list[Schema]:
    """Returns schemas without references and unions, of which a value must fit one. Each takes one of the `steps`."""
    if next(steps, None) is None:
        raise ValueError("the schema is too complex.")
    if isinstance(schema, bool):
        return [{}] if schema else []
    if (reference := schema.get("$ref")) in references:
        return []
    factors = [_expanded(part, root, steps, references) for part in schema.get("allOf", ())]
    if "const" in schema:
        factors.append([{"enum": [schema["const"]]}])
    if reference is not None:
        factors.append(_expanded(_referred_to(reference, root), root, steps, (*references, reference)))
    for union in ("anyOf", "oneOf"):
        if union in schema:
            factors.append([choice for part in schema[union] for choice in _expanded(part, root, steps, references)])
    choices = [{keyword: value for keyword, value in schema.items() if keyword in _LIMITING}]
    for factor in factors:
        pairs = list(zip(itertools.product(choices, factor), steps, strict=False))
        if len(pairs) < len(choices) * len(factor):
            raise ValueError("the schema is too complex.")
        choices = [_intersection(*pair) for pair, _ in pairs]
    return choices


def choices_in(schema: Any, root: Schema) -> list[Schema]:
    """Returns schemas of which a value must fit one, each with one `type`. References point into `root`.

    A faulty schema may raise any of `SCHEMA_ERRORS`.
    """
    choices = []
    for choice in _expanded(schema, root, iter(range(_MAX_STEPS))):
        for name in _types_in(choice):
            typed = choice | {"type": name}
            if "enum" in choice:
                typed["enum"] = [value for value in choice["enum"] if kind_of(value) == kind_in(typed)]
            if typed.get("enum") != []:
                choices.append(typed)
    return choices


def choices_for_arguments(parameters: Schema, keys: Iterable[str]) -> dict[str, list[Schema]]:
    """Returns `choices_in` the schemas of some arguments of a tool. Where that cannot be told, one may be anything."""
    try:
        objects = [choice for choice in choices_in(parameters, parameters) if choice["type"] == "object"]
    except SCHEMA_ERRORS:
        objects = []
    by_key = {}
    for key in keys:
        try:
            choices = [choice for whole in objects for choice in choices_in(property_in(whole, key), parameters)]
        except SCHEMA_ERRORS:
            choices = []
        by_key[key] = choices or choices_in(True, {})
    return by_key
