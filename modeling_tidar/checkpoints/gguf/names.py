"""Finds the GGUF file that a name means, on disk or on the Hub. It chooses in a repository as llama.cpp does."""

import contextlib
import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import get_session, hf_hub_url, model_info, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers
from transformers.utils.hub import httpx  # The one that the client of the Hub is built on.

from ..downloads import WHOLE_MODEL, find_file, hub_options_in, is_unknown, naming_refusals
from .architectures import architecture_of, settings_in
from .header import parse_header
from .parts import parts_of

_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")  # Not "./folder".
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# Files with these in their names lie beside a model: a vision tower, drafters, and what the quantizer was given.
_NO_MODELS = ("mmproj", "mtp-", "dflash-", "dspark-", "eagle3-", "imatrix")
_OTHER_WEIGHTS = re.compile(r"\.safetensors(\.index\.json)?$|(pytorch|adapter)_model.*\.bin$")
_LISTING_SECONDS = 10
_HEADER_CHUNK, _LARGEST_HEADER = 2**24, 2**27  # The header of Gemma 4, with 262,144 tokens, fits into one chunk.


class GgufName(NamedTuple):
    """A `file` within a folder or a repository. Without such a `location`, it is a path."""

    location: str | None
    file: str


def locate_gguf(name: object, options: Mapping[str, Any]) -> GgufName | None:
    """Returns the GGUF file that a model's name means, if it means one. This downloads nothing.

    A name may be a file, `repository:tag`, or a repository whose only weights are in GGUF. `options` are those of
    `from_pretrained`, and may name a `gguf_file` within a folder or a repository.
    """
    if not isinstance(name, str | os.PathLike):
        return None
    name = os.fspath(name)
    hub = _hub_options(options)
    subfolder = options.get("subfolder") or ""
    if file := options.get("gguf_file"):
        if os.path.isfile(file):
            return GgufName(None, os.fspath(file))
        return GgufName(name, posixpath.join(subfolder, file))
    if os.path.exists(name):
        return GgufName(None, name) if os.path.isfile(name) else None
    if name.lower().endswith(".gguf"):
        raise FileNotFoundError(f"No such file: {name}")
    if not (found := _REPOSITORY.fullmatch(name)):
        return None
    repository, tag = found.groups()
    files = _files_with_tag(repository, hub) if tag else _files_without_tag(repository, hub)
    models = [file for file in files if _is_model(file) and Path(file).is_relative_to(subfolder)]
    if file := _choose(models, tag):
        return GgufName(repository, file)
    if tag:
        where = f"The cache of {repository!r}" if hub.get("local_files_only") else repr(repository)
        raise FileNotFoundError(f"{where} has no model in {tag}. It has {', '.join(models) or 'none'}.")
    return None


def find_gguf(name: object, options: Mapping[str, Any]) -> str | None:
    """Returns the local path of what `locate_gguf` finds, and downloads all its parts."""
    if (found := locate_gguf(name, options)) is None:
        return None
    return found.file if found.location is None else _fetch(found.location, found.file, _hub_options(options))


def _hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return hub_options_in(options) | {"revision": options.get("revision")}


def _is_model(file: str) -> bool:
    """Whether a file is a model in GGUF, or its first part."""
    is_beside = any(mark in posixpath.basename(file) for mark in _NO_MODELS)
    return file.endswith(".gguf") and not is_beside and file == parts_of(file)[0]


def _choose(models: list[str], tag: str | None) -> str | None:
    for wanted in (tag,) if tag else _DEFAULT_TAGS:
        # A tag is a whole word, so that F16 is not found in BF16. A name that ends with it comes first.
        for after in (r"\.gguf$", r"[.-]"):
            pattern = re.compile(rf"(^|[-._/]){re.escape(wanted)}{after}", re.IGNORECASE)
            if file := next(filter(pattern.search, models), None):
                return file
    return models[0] if models and not tag else None


def _cached_files(repository: str, hub: dict[str, Any]) -> list[str]:
    where: dict[str, Any] = {name: hub.get(name) for name in ("revision", "cache_dir")}
    try:
        folder = Path(snapshot_download(repository, allow_patterns=[], local_files_only=True, **where))
    except (LocalEntryNotFoundError, ValueError):
        return []
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _listed_files(repository: str, hub: dict[str, Any]) -> list[str]:
    if hub.get("local_files_only"):
        return _cached_files(repository, hub)
    info = model_info(repository, revision=hub.get("revision"), token=hub.get("token"), timeout=_LISTING_SECONDS)
    return sorted(file.rfilename for file in info.siblings or ())


def _files_with_tag(repository: str, hub: dict[str, Any]) -> list[str]:
    """Without the Hub, the cache decides."""
    try:
        with naming_refusals(repository):
            return _listed_files(repository, hub)
    except (httpx.TransportError, ConnectionError) as error:
        if files := _cached_files(repository, hub):
            return files
        if isinstance(error, ConnectionError):
            raise
        raise ConnectionError(f"Cannot reach the Hub for {repository!r}: {error}.") from error


def _files_without_tag(repository: str, hub: dict[str, Any]) -> list[str]:
    """Returns nothing for a repository with other weights. If the Hub does not tell, loading it says why."""
    cached = _cached_files(repository, hub)
    if any(map(_OTHER_WEIGHTS.search, cached)):
        return []
    if not hub.get("local_files_only"):
        with contextlib.suppress(HfHubHTTPError, httpx.TransportError, OfflineModeIsEnabled, ValueError):
            files = _listed_files(repository, hub)
            if any(map(_OTHER_WEIGHTS.search, files)):
                return []
            if any(map(_is_model, files)):
                find_file(repository, *WHOLE_MODEL, **hub)  # The cache notes that there is none.
            return files
    # The cache may hold a GGUF file, by its tag, of a repository that has other weights too.
    return [] if any(is_unknown(repository, name, hub) for name in WHOLE_MODEL) else cached


def _fetch(location: str, file: str, hub: dict[str, Any]) -> str:
    """Returns the local path of a model's first part. `location` is a folder or a repository."""
    parts = parts_of(file)
    if not (os.path.isdir(location) or hub.get("local_files_only") or parts[0] in _cached_files(location, hub)):
        _check_before_download(location, parts, hub)
    paths = []
    for part in parts:
        if not (path := find_file(location, part, **hub)):
            raise FileNotFoundError(f"{location!r} has no file {part}.")
        paths.append(path)
    return paths[0]


def _check_before_download(repository: str, parts: list[str], hub: dict[str, Any]) -> None:
    """Refuses a model by the start of its file. If that cannot be fetched, the download is going to say why."""
    url, start = hf_hub_url(repository, parts[0], revision=hub.get("revision")), b""
    headers, name = build_hf_headers(token=hub.get("token")), f"{repository}/{parts[0]}"
    with (
        contextlib.suppress(httpx.TransportError, OfflineModeIsEnabled),
        get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_LISTING_SECONDS) as response,
    ):
        for chunk in response.iter_bytes(_HEADER_CHUNK) if response.is_success else ():
            start += chunk
            with contextlib.suppress(EOFError):
                header = parse_header(name, start)
                # Some settings follow from which tensors there are, and one part does not tell that.
                (settings_in if len(parts) == 1 else architecture_of)(name, header)
                return
            if len(start) >= _LARGEST_HEADER:
                return
