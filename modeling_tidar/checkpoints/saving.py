"""Puts the files of a save into a folder: all of them or none, and never in the place of someone else's."""

import contextlib
import filecmp
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from .carried_code import MODEL_CLASS, MODEL_CLASS_UP_TO_FORMAT_4, files_needed_by, has_stamp, is_unedited, scripts_in

# Trainer uploads no name that starts with an underscore.
STAGING = "_unfinished-save"
SOURCE_FILE = "_local_sources.json"
TOWER_FILE = "vision.safetensors"
_SETTINGS = rf"(|generation_|adapter_)config\.json|model\.safetensors\.index.*\.json|{SOURCE_FILE}"
# Without our config, "backbone." proves nothing: stock models such as Mamba keep their `layers` under it too.
_ADAPTER_TENSOR = r"base_model\.model\.(drafter\.|input_projection\.|backbone\.(?!layers\.|embeddings\.))"
_ONLY_OUR_TENSOR = rf"(drafter\.)?mask_embeddings\.|{_ADAPTER_TENSOR}"
_OUR_TENSOR = rf"(backbone|drafter|input_projection)\.|{_ONLY_OUR_TENSOR}"


@dataclass
class _EarlierSave:
    """The names of the files that our earlier saves have left in a folder.

    Attributes:
        data: Weights and settings.
        unedited_code: Code whose checksum fits.
        edited_code: Code of the model whose checksum does not fit, or was removed.
        unstamped_code: Code of the model from a release that wrote no checksums.
        subclass_code: Transformers' copy of a user's subclass, which has no checksum either.
    """

    data: set[str] = field(default_factory=set)
    unedited_code: set[str] = field(default_factory=set)
    edited_code: set[str] = field(default_factory=set)
    unstamped_code: set[str] = field(default_factory=set)
    subclass_code: set[str] = field(default_factory=set)

    @property
    def replaceable(self) -> set[str]:
        return self.data | self.unedited_code | self.unstamped_code | self.subclass_code


def _holds_tensor(path: Path, pattern: str) -> bool | None:
    """Whether the name of a tensor in a safetensors file starts with `pattern`. None if the file is damaged."""
    try:
        names = safe_open(path, "pt").keys()
    except (OSError, SafetensorError):
        return None
    return any(re.match(pattern, name) for name in names)


def _our_config(folder: Path) -> dict[str, Any] | None:
    """Returns the config of our earlier save in `folder`, or None without such a save. An adapter's is empty."""
    path = folder / "config.json"
    content = path.read_bytes() if path.is_file() else b""
    try:
        settings = json.loads(content)
    except ValueError:
        is_cut_short = b'{\n  "'.startswith(content[:5])
        has_weights = any(_holds_tensor(path, _ONLY_OUR_TENSOR) for path in folder.glob("*.safetensors"))
        return {} if is_cut_short and has_weights else None
    is_ours = isinstance(settings, dict) and settings.get("model_type") == "tidar" and "format_version" in settings
    return settings if is_ours else None


def _earlier_save(folder: Path) -> _EarlierSave:
    scripts = scripts_in(folder)
    save = _EarlierSave(unedited_code={name for name, text in scripts.items() if is_unedited(name, text)})
    config = _our_config(folder)
    if config is None:
        return save

    model_code = files_needed_by(MODEL_CLASS, scripts) | files_needed_by(MODEL_CLASS_UP_TO_FORMAT_4, scripts)
    if any(map(has_stamp, scripts.values())):
        save.edited_code = model_code - save.unedited_code
    else:
        save.unstamped_code = model_code
    saved_class = config.get("auto_map", {}).get("AutoModelForCausalLM", MODEL_CLASS)
    save.subclass_code = files_needed_by(saved_class, scripts) - model_code

    save.data = {name for name in os.listdir(folder) if re.fullmatch(_SETTINGS, name)}
    save.data |= {path.name for path in folder.glob("*.safetensors") if _holds_tensor(path, _OUR_TENSOR) is not False}
    if config.get("vision_language_config") and (folder / TOWER_FILE).exists():
        save.data.add(TOWER_FILE)
    if {_holds_tensor(path, _OUR_TENSOR) for path in folder.glob("sharded/*")} == {True}:
        save.data.add("sharded")  # Where Transformers 5.17 puts the pieces of a distributed checkpoint.
    return save


def _refuse(folder: Path, names: Iterable[str]) -> None:
    """Raises `FileExistsError` if a file with one of these names holds anything."""
    taken = sorted(name for name in names if (folder / name).exists() and (folder / name).stat().st_size)
    if taken:
        raise FileExistsError(
            f"Saving in {folder} would replace files that TiDAR did not write, or that were edited since: "
            f"{', '.join(taken)}. Move them, or choose another folder."
        )


def check_replaceable(folder: Path, pattern: str) -> None:
    """Raises `FileExistsError` if `folder` has edited code of ours, or another's file whose name matches `pattern`."""
    earlier = _earlier_save(folder)
    matching = {path.name for path in folder.glob("*") if re.fullmatch(pattern, path.name)}
    _refuse(folder, (matching - earlier.replaceable) | earlier.edited_code)


def _swap(staging: Path, folder: Path, new: set[str], obsolete: set[str]) -> Path:
    """Moves all old files aside and only then the `new` ones in, so that a killed process leaves no mix of two saves.

    The config goes last and comes first, since it tells the next save whose the other files are. An error undoes all.
    Returns the subfolder that holds the old files.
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
    return aside


def _discard(replaced: Path, kept: set[str]) -> None:
    """Deletes the folder of `replaced` files. Those that are `kept` go into a new one beside it."""
    paths = [path for path in replaced.iterdir() if path.name in kept]
    if not paths:
        shutil.rmtree(replaced)
        return
    aside = Path(tempfile.mkdtemp(dir=replaced.parent, prefix="_earlier-code-"))
    for path in paths:
        path.rename(aside / path.name)
    shutil.rmtree(replaced)
    warnings.warn(f"The earlier save's code has no checksum, so it may hold edits. It is now in {aside}.", stacklevel=1)


@contextlib.contextmanager
def replacing(folder: Path, pattern: str) -> Iterator[Path]:
    """Yields an empty place to write in, whose files move into `folder` if no error occurs.

    A new config.json ends the earlier save: what is left of its code, and its files that match `pattern`, go. Code
    without a checksum is set aside, and not deleted.
    """
    check_replaceable(folder, pattern)
    folder.mkdir(parents=True, exist_ok=True)
    staging = folder / STAGING
    shutil.rmtree(staging, ignore_errors=True)  # A killed process leaves it behind.
    staging.mkdir(exist_ok=True)
    try:
        yield staging
        new = set(os.listdir(staging))
        earlier = _earlier_save(folder)
        uncertain = (new - earlier.replaceable) | earlier.subclass_code
        unchanged = set(filecmp.cmpfiles(staging, folder, uncertain, shallow=False)[0])
        _refuse(folder, new - earlier.replaceable - unchanged)
        for path in filter(Path.is_file, staging.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        obsolete = set()
        if "config.json" in new:
            obsolete = {name for name in earlier.data if re.fullmatch(pattern, name)}
            obsolete |= earlier.unedited_code | earlier.unstamped_code
        replaced = _swap(staging, folder, new, obsolete)
        _discard(replaced, kept=(earlier.unstamped_code | earlier.subclass_code) - unchanged)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
