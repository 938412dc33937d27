"""Takes apart the schema of a tool's argument, for models that do not write their arguments as one JSON object."""

import contextlib
from typing import Any

Schema = dict[str, Any]
ANNOTATIONS = {"description", "title", "default", "examples"}
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_ALL_TYPES = [*dict.fromkeys(_TYPES.values()), "null"]


def _defined(reference: Any, parameters: Schema) -> Schema | None:
    with contextlib.suppress(AttributeError, ValueError, LookupError, TypeError):
        start, table, name = reference.split("/")
        return parameters[table][name] | {} if start == "#" else None
    return None


def choices_in(schema: Any, parameters: Schema) -> list[Schema]:
    """Returns schemas of which an argument must fit one. Each has one `type`, if that can be told."""
    choices, seen, waiting = list[Schema](), set[str](), [schema if isinstance(schema, dict) else {}]
    for own in waiting:
        union = next((name for name in ("anyOf", "oneOf") if isinstance(own.get(name), list)), None)
        values = [own["const"]] if "const" in own else own.get("enum")
        if (defined := _defined(reference := own.get("$ref"), parameters)) is not None:
            waiting += [_without(own, "$ref") | defined] * (reference not in seen)
            seen.add(str(reference))
        elif union:
            waiting += [_without(own, union) | (part if isinstance(part, dict) else {}) for part in own[union]]
        elif isinstance(own.get("type"), str):
            choices.append(own)
        elif isinstance(values, list):
            by_type: dict[str, list[Any]] = {}
            for value in values:
                by_type.setdefault(_TYPES.get(type(value), "null"), []).append(value)
            choices += [_without(own, "const") | {"type": kind, "enum": same} for kind, same in by_type.items()]
        else:
            kinds = _ALL_TYPES if own.keys() <= ANNOTATIONS else own.get("type")
            choices += [own | {"type": kind} for kind in kinds] if isinstance(kinds, list) else [own]
    return choices or [schema]


def _without(schema: Schema, keyword: str) -> Schema:
    return {name: value for name, value in schema.items() if name != keyword}


def with_plain_types(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool for Transformers' parser, which casts an argument by its `type` and follows no reference."""
    parameters = tool["function"].get("parameters") or {}
    given = parameters["properties"] if isinstance(parameters.get("properties"), dict) else {}
    properties = {
        key: {"anyOf": [{"type": own.get("type", _ALL_TYPES)} for own in choices_in(schema, parameters)]}
        for key, schema in given.items()
    }
    return tool | {"function": tool["function"] | {"parameters": {"properties": properties}}}
