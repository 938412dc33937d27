"""Puts the files of a save into a folder: all of them or none, and never in the place of someone else's."""

import contextlib
import filecmp
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

# Trainer uploads no name that starts with an underscore.
STAGING, SOURCE_FILE = "_unfinished-save", "_local_sources.json"
MODEL_CLASS = "modeling_tidar.TiDARForCausalLM"
_STAMP = "# Written by modeling-tidar. A later save replaces this file, unless it has changed. Checksum: "
_SETTINGS = rf"(|generation_|adapter_)config\.json|model\.safetensors\.index.*\.json|{SOURCE_FILE}"
# Without our config, "backbone." proves nothing: stock models such as Mamba keep their `layers` under it too.
_ADAPTER_TENSOR = r"base_model\.model\.(drafter\.|input_projection\.|backbone\.(?!layers\.|embeddings\.))"
_ONLY_OUR_TENSOR = rf"(drafter\.)?mask_embeddings\.|{_ADAPTER_TENSOR}"
_OUR_TENSOR = rf"(backbone|drafter|input_projection)\.|{_ONLY_OUR_TENSOR}"


def checkpoint_names(code: Iterable[str], variant: str | None) -> str:
    """Returns a pattern for the files that a checkpoint writes or makes obsolete, however its weights are sharded."""
    infix = re.escape(f".{variant}") if variant else ""
    weights = rf"(shard-\d+-)?model{infix}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{infix}\.json"
    return "|".join([weights, *map(re.escape, ["config.json", "generation_config.json", SOURCE_FILE, *code])])


def _stamped(name: str, text: str) -> str:
    """Returns code with a first line that holds a checksum of the rest, and of the `name`, so that no copy passes."""
    text = text.partition("\n")[2] if text.startswith(_STAMP) else text
    return f"{_STAMP}{zlib.crc32((name + text).encode()):08x}\n{text}"


def standalone_code() -> dict[str, str]:
    """Returns the text of each file of code that a checkpoint carries, by its name."""
    return {path.name: path.read_text(encoding="utf-8") for path in Path(__file__).parents[1].glob("standalone/*.py")}


def write_code(code: Mapping[str, str], folder: Path) -> None:
    for name, text in code.items():
        (folder / name).write_text(_stamped(name, text), encoding="utf-8")


def code_in(folder: Path, model_class: str = MODEL_CLASS) -> dict[str, str]:
    """Returns the text of each file that a saved class needs. A file counts if it defines what is imported from it."""
    code: dict[str, str] = {}
    waiting = [model_class.rpartition(".")[::2]]
    for module, name in waiting:
        if (path := folder / f"{module}.py").name not in code and path.is_file():
            text = path.read_text(encoding="utf-8", errors="replace")
            if re.search(rf"^(class |def |[\w, ]+, )?{re.escape(name)}\b", text, re.MULTILINE):
                code[path.name] = text
                waiting += re.findall(r"^\s*from \.(\w+) import \(?\s*(\w+)", text, re.MULTILINE)
    return code


def _holds_tensor(path: Path, pattern: str) -> bool | None:
    """Whether the name of a tensor in a safetensors file starts with `pattern`. None if the file is damaged."""
    try:
        return any(re.match(pattern, name) for name in list(safe_open(path, "pt").keys()))
    except (OSError, SafetensorError):
        return None


def _our_config(folder: Path) -> dict[str, Any] | None:
    """Returns the config of our earlier save in `folder`, or None without such a save. An adapter's is empty."""
    content = path.read_bytes() if (path := folder / "config.json").is_file() else b""
    try:
        settings = json.loads(content)
    except ValueError:
        is_cut_short = b'{\n  "'.startswith(content[:5])
        has_weights = any(_holds_tensor(path, _ONLY_OUR_TENSOR) for path in folder.glob("*.safetensors"))
        return {} if is_cut_short and has_weights else None
    is_ours = isinstance(settings, dict) and settings.get("model_type") == "tidar" and "format_version" in settings
    return settings if is_ours else None


def _earlier_save(folder: Path) -> tuple[set[str], set[str]]:
    """Returns the names of the files that our earlier saves wrote, and of those among them that are our code."""
    scripts = {path.name: path.read_text("utf-8", "replace") for path in folder.glob("*.py") if path.is_file()}
    code = {name for name, text in scripts.items() if text == _stamped(name, text)}
    if (config := _our_config(folder)) is None:
        return code, code
    model_code = code_in(folder).keys()
    if not any(_STAMP in text for text in scripts.values()):  # The release that saved it had no stamps.
        code |= model_code
    # Transformers copies the files of a user's subclass, which get no stamp.
    subclass = code_in(folder, config.get("auto_map", {}).get("AutoModelForCausalLM", MODEL_CLASS)).keys() - model_code
    weights = {path.name for path in folder.glob("*.safetensors") if _holds_tensor(path, _OUR_TENSOR) is not False}
    if {_holds_tensor(path, _OUR_TENSOR) for path in folder.glob("sharded/*")} == {True}:
        weights.add("sharded")  # Where Transformers 5.17 puts the pieces of a distributed checkpoint.
    return code | subclass | weights | {name for name in os.listdir(folder) if re.fullmatch(_SETTINGS, name)}, code


def _refuse(folder: Path, names: Iterable[str]) -> None:
    if names := sorted(name for name in names if (folder / name).exists() and (folder / name).stat().st_size):
        raise FileExistsError(
            f"Saving in {folder} would replace files that TiDAR did not write, or that were edited since: "
            f"{', '.join(names)}. Move them, or choose another folder."
        )


def check_replaceable(folder: Path, pattern: str) -> None:
    """Raises `FileExistsError` if the name of a file in `folder` matches `pattern`, and the file is not ours."""
    ours, _ = _earlier_save(folder)
    _refuse(folder, {path.name for path in folder.glob("*") if re.fullmatch(pattern, path.name)} - ours)


def _swap(staging: Path, folder: Path, new: set[str], obsolete: set[str]) -> None:
    """Moves all old files aside and only then the `new` ones in, so that a killed process leaves no mix of two saves.

    The config goes last and comes first, since it tells the next save whose the other files are. An error undoes all.
    """
    aside = Path(tempfile.mkdtemp(dir=folder, prefix="_replaced-"))
    names = sorted(new | obsolete, key=lambda name: name == "config.json")
    moves = [(folder / name, aside / name) for name in names if os.path.lexists(folder / name)]
    moves += [(staging / name, folder / name) for name in reversed(names) if name in new]
    try:
        for source, target in moves:
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                target.replace(source)
        aside.rmdir()
        raise
    shutil.rmtree(aside)


@contextlib.contextmanager
def replacing(folder: Path, pattern: str) -> Iterator[Path]:
    """Yields an empty place to write in, whose files move into `folder` if no error occurs.

    A new config.json ends the earlier save: what is left of its code, and its files that match `pattern`, are deleted.
    """
    check_replaceable(folder, pattern)
    folder.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(staging := folder / STAGING, ignore_errors=True)  # A killed process leaves it behind.
    staging.mkdir(exist_ok=True)
    try:
        yield staging
        new = set(os.listdir(staging))
        ours, code = _earlier_save(folder)
        _refuse(folder, new - ours - set(filecmp.cmpfiles(staging, folder, new - ours, shallow=False)[0]))
        for path in filter(Path.is_file, staging.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        obsolete = {name for name in ours if name in code or re.fullmatch(pattern, name)}
        _swap(staging, folder, new, obsolete if "config.json" in new else set())
    finally:
        shutil.rmtree(staging, ignore_errors=True)
