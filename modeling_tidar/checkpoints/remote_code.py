"""Copies the model's code into a checkpoint, for `trust_remote_code=True`."""

import functools
import os
import re
from pathlib import Path

_RELATIVE_IMPORT = re.compile(r"^(\s*from )(\.+)([\w.]+)(?= import )", re.MULTILINE)


def write_code(entry: Path, folder: str | os.PathLike[str]) -> None:
    """Writes the module at `entry`, and all that it imports, side by side into `folder`.

    Transformers follows only imports of the form `from .name import thing`. So `engine/row.py` becomes `engine_row.py`,
    and the imports are changed to match. Code that is flat already, as it is in a checkpoint, stays the same.
    """
    sources: dict[tuple[str, ...], str] = {}
    needed: list[tuple[str, ...]] = [(entry.stem,)]

    def flat_import(module: tuple[str, ...], found: re.Match[str]) -> str:
        needed.append((*module[: -len(found[2])], *found[3].split(".")))
        return f"{found[1]}.{'_'.join(needed[-1])}"

    while needed:
        if (module := needed.pop()) not in sources:
            text = entry.parent.joinpath(*module).with_suffix(".py").read_text(encoding="utf-8")
            sources[module] = _RELATIVE_IMPORT.sub(functools.partial(flat_import, module), text)
    for module, text in sources.items():
        Path(folder, f"{'_'.join(module)}.py").write_text(text, encoding="utf-8")
