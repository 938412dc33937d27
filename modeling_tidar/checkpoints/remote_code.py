"""Makes the copy of the model's code that a checkpoint carries for `trust_remote_code=True`.

Transformers follows only imports of the form `from .name import thing`. So the modules that the model needs from one
folder become one file: those in `engine/` become `tidar_engine.py`. No two of them may use one name for two things.
"""

import ast
import functools
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class _Statement:
    """A top-level statement, its `text` with the comments above it, and the `file` that it goes into."""

    file: str
    text: str
    node: ast.stmt

    @functools.cached_property
    def names(self) -> set[str]:
        return {node.id for node in ast.walk(self.node) if isinstance(node, ast.Name)}


def _file_of(module: tuple[str, ...]) -> str:
    """The prefix keeps these files apart from the user's scripts."""
    return module[0] if module[0].endswith("_tidar") else f"tidar_{module[0]}"


def _statements(module: tuple[str, ...], seen: set[tuple[str, ...]]) -> Iterator[_Statement]:
    """Yields the statements of a module, after those of the modules that it imports. Its docstring gets its path."""
    seen.add(module)
    text = Path(__file__).parents[1].joinpath(*module).with_suffix(".py").read_text(encoding="utf-8")
    body, lines = ast.parse(text).body, text.split("\n")
    for node in body:
        if isinstance(node, ast.ImportFrom) and node.level:
            source = (*module[: -node.level], *str(node.module).split("."))
            yield from () if source in seen else _statements(source, seen)
            node.module, node.level = _file_of(source), 1
    lines[0], start = "\n" + lines[0].replace('"""', f'"""{"/".join(module)}.py: ', 1), 0
    for node in body:
        yield _Statement(_file_of(module), "\n".join(lines[start : node.end_lineno]), node)
        start = node.end_lineno or start


def _needed(statements: list[_Statement]) -> list[_Statement]:
    """Leaves out each undecorated function and each constant that nothing else mentions."""
    mentions = Counter(name for statement in statements for name in statement.names)

    def is_needed(statement: _Statement) -> bool:
        if isinstance(node := statement.node, ast.FunctionDef):
            return bool(node.decorator_list) or mentions[node.name] > (node.name in statement.names)
        is_constant = isinstance(node, ast.Assign) and all(name.isupper() for name in statement.names)
        return not is_constant or any(mentions[name] > 1 for name in statement.names)

    kept = list(filter(is_needed, statements))
    return kept if len(kept) == len(statements) else _needed(kept)


def _joined(file: str, statements: list[_Statement]) -> str:
    """Returns the text of a file: the imports that it needs, each once, and then its other statements."""
    used, imports, body = {name for statement in statements for name in statement.names}, defaultdict(set), []
    for statement in statements:
        if not isinstance(node := statement.node, ast.Import | ast.ImportFrom):
            body.append(statement.text)
            continue
        source = "." * node.level + str(node.module) if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            if (alias.asname or alias.name.partition(".")[0]) in used and source != f".{file}":
                imports[source].add(ast.unparse(alias))
    lines = [f"import {name}" for name in sorted(imports.pop("", ()))]
    for source in sorted(imports, key=lambda source: (source.startswith("."), source)):
        names = ", ".join(sorted(imports[source]))
        wrapped = textwrap.wrap(f"from {source} import ({names})", 120, subsequent_indent="    ")
        lines += wrapped if len(wrapped) > 1 else [f"from {source} import {names}"]
    return "\n".join(lines + body) + "\n"


@functools.cache
def flat_code() -> dict[str, str]:
    """Returns the text of each file, by its name."""
    files = defaultdict(list)
    for statement in _needed(list(_statements(("modeling_tidar",), set()))):
        files[statement.file].append(statement)
    return {f"{file}.py": _joined(file, statements) for file, statements in files.items()}
