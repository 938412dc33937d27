"""Decides what each column of a table means."""

from ..data.files import find_column
from ..data.tables import Table
from .recipe import ROLES, DataSettings

# For each format, the names of its columns by their meaning. The first one has to be there.
_CHAT, _TEXT = {"messages": ["messages"]}, {"text": ["text"]}
_PAIR = {"prompt": ["prompt"], "completion": ["completion"]}
_ALPACA = {
    "prompt": ["instruction"],
    "input": ["input", "context"],
    "completion": ["output", "response", "completion"],
    "history": ["history"],
}
_FORMATS = (_CHAT, _PAIR, _TEXT, {"messages": ["conversations", "conversation"]}, _ALPACA)
_BESIDE_A_CHAT = {"system": ["system"], "tools": ["tools"]}


def header_names(data: DataSettings) -> list[str]:
    """Returns the names by which the header of a CSV file is known."""
    named = [name for role in ROLES if (name := getattr(data, f"{role}_column"))]
    return named or ["messages", "conversations", "conversation", "prompt", "completion", "instruction", "text"]


def _found(table: Table, form: dict[str, list[str]], named: dict[str, str]) -> dict[str, str]:
    """Returns the table's columns in one format, by their meaning. Those that are `named` stay as they are."""
    found = dict(named)
    for role, names in (form if "text" in form else form | _BESIDE_A_CHAT).items():
        for column in filter(None, (find_column(table.columns, name) for name in names)):
            if column not in found.values():
                found.setdefault(role, column)
    return {role: found[role] for role in (*form, *_BESIDE_A_CHAT) if role in found}


def find_formats(table: Table, data: DataSettings) -> list[dict[str, str]]:
    """Returns the formats that the rows may have, in the order to try them. Each maps meanings to columns."""
    named = {role: table.require(name) for role in ROLES if (name := getattr(data, f"{role}_column"))}
    if "completion" in named and not named.keys() & {"prompt", "messages"}:
        named["prompt"] = find_column(table.columns, "prompt") or find_column(table.columns, "instruction") or ""
        named["prompt"] = table.require(named["prompt"] or "prompt")
    if named:
        pair = _ALPACA if find_column([named.get("prompt", "")], "instruction") else _PAIR
        form = _CHAT if "messages" in named else pair if "prompt" in named else _TEXT
        return [_found(table, form, named)]
    formats = [found for form in _FORMATS if next(iter(form)) in (found := _found(table, form, {}))]
    if not formats:
        raise ValueError(
            f"{table.source} has no column named messages, conversations, prompt, instruction or text. Its columns "
            f"are {table.columns}. Rename one, or in a recipe name it, as in data.prompt_column=question."
        )
    return formats[:1] if "text" in formats[0] else [found for found in formats if "text" not in found]
