"""The code that a checkpoint carries: the files in `standalone/`, each with a checksum that shows an edit."""

import re
import zlib
from pathlib import Path

_STANDALONE = Path(__file__).parents[1] / "standalone"
# Under the name `modeling_tidar.py` it would hide the package from a program that runs in the checkpoint's folder.
MODEL_CLASS = "modeling_tidar_standalone.TiDARForCausalLM"
MODEL_CLASS_UP_TO_FORMAT_4 = "modeling_tidar.TiDARForCausalLM"
CODE_FILES = ("configuration_tidar.py", "modeling_tidar_standalone.py")
AUTO_MAP = {
    "AutoConfig": "configuration_tidar.TiDARConfig",
    "AutoModel": MODEL_CLASS,
    "AutoModelForCausalLM": MODEL_CLASS,
}
AUTO_MAP_FOR_IMAGES = AUTO_MAP | {"AutoModelForImageTextToText": MODEL_CLASS}
_STAMP = "# Written by modeling-tidar. A later save replaces this file, unless it has changed. Checksum: "


def _stamped(name: str, text: str) -> str:
    """Returns code with a first line that holds a checksum of the rest, and of the `name`, so that no copy passes."""
    if text.startswith(_STAMP):
        text = text.partition("\n")[2]
    return f"{_STAMP}{zlib.crc32((name + text).encode()):08x}\n{text}"


def has_stamp(text: str) -> bool:
    """Whether a file got a checksum when it was saved. Formats 1 to 3 had none."""
    return _STAMP in text


def is_unedited(name: str, text: str) -> bool:
    """Whether a file's checksum proves that it is as a save of ours wrote it."""
    return text == _stamped(name, text)


def write_code(folder: Path) -> None:
    for name in CODE_FILES:
        text = (_STANDALONE / name).read_text(encoding="utf-8")
        (folder / name).write_text(_stamped(name, text), encoding="utf-8")


def scripts_in(folder: Path) -> dict[str, str]:
    """Returns the text of each Python file in a folder, by its name."""
    return {path.name: path.read_text("utf-8", "replace") for path in folder.glob("*.py") if path.is_file()}


def files_needed_by(class_name: str, scripts: dict[str, str]) -> set[str]:
    """Returns the file of a class such as "module.Class", and those that it imports, as far as `scripts` has them.

    A file counts only if it defines what is imported from it, since a user's own may have taken its name.
    """
    needed = set()
    module, _, name = class_name.rpartition(".")
    waiting = [(module, name)]
    while waiting:
        module, name = waiting.pop()
        file = f"{module}.py"
        definition = rf"^(class |def |[\w, ]+, )?{re.escape(name)}\b"
        if file not in needed and re.search(definition, scripts.get(file, ""), re.MULTILINE):
            needed.add(file)
            waiting += re.findall(r"^\s*from \.(\w+) import \(?\s*(\w+)", scripts[file], re.MULTILINE)
    return needed
