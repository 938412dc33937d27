"""Reads the tensors of a checkpoint in safetensors, and their shapes without downloading it."""

import json
import posixpath
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import parse_safetensors_file_metadata
from huggingface_hub.errors import EntryNotFoundError, SafetensorsParsingError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import get_checkpoint_shard_files

from .downloads import find_file, naming_refusals


class Header(NamedTuple):
    """What a file says of a tensor. Its `dtype` is one of the names of safetensors, such as "BF16"."""

    shape: tuple[int, ...]
    dtype: str


def download_weights(repository: str, names: Iterable[str], hub: dict[str, Any]) -> list[str]:
    """Returns the local paths of the first of these files that a model has or, if that is an index, of its shards."""
    path = find_file(repository, *names, **hub)
    if path is None:
        return []
    if path.endswith(".json"):
        return get_checkpoint_shard_files(repository, path, **hub)[0]
    return [path]


class TensorFiles:
    """Those of a folder or a Hub repository. `hub` goes to each download."""

    def __init__(self, repository: str, **hub: Any) -> None:
        self._repository = repository
        self._hub = hub
        index = None if self._is_cached(SAFE_WEIGHTS_NAME) else find_file(repository, SAFE_WEIGHTS_INDEX_NAME, **hub)
        self._index: dict[str, str] | None = json.loads(Path(index).read_bytes())["weight_map"] if index else None

    def headers(self, prefixes: tuple[str, ...] = ("",)) -> dict[str, Header]:
        """Returns the header of each tensor whose name starts with one of `prefixes`."""
        names = [name for name in self._index or () if name.startswith(prefixes)]
        files = map(self._headers_in, self._files_of(names))
        return {name: header for file in files for name, header in file.items() if name.startswith(prefixes)}

    def shapes(self, prefixes: tuple[str, ...] = ("",)) -> dict[str, tuple[int, ...]]:
        return {name: header.shape for name, header in self.headers(prefixes).items()}

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        names = set(names)
        tensors: dict[str, Tensor] = {}
        for file in map(self._open, self._files_of(names)):
            tensors |= {name: file.get_tensor(name) for name in names.intersection(file.keys())}
        return tensors

    def _is_cached(self, file: str) -> bool:
        cached: dict[str, Any] = self._hub | {"local_files_only": True, "force_download": False}
        return bool(find_file(self._repository, file, **cached))

    def _files_of(self, names: Iterable[str]) -> set[str]:
        return {SAFE_WEIGHTS_NAME} if self._index is None else {self._index[name] for name in names}

    def _open(self, file: str) -> Any:
        if not (path := find_file(self._repository, file, **self._hub)):
            raise FileNotFoundError(f"{self._repository!r} has no {file}. Other formats of weights are not read.")
        try:
            # On Windows the whole of a mapped file counts as memory.
            return safe_open(path, "pt", backend="pread" if sys.platform == "win32" else "mmap")
        except SafetensorError as error:
            raise ValueError(f"{path} is cut short or damaged: {error}") from error

    def _headers_in(self, file: str) -> dict[str, Header]:
        hub = self._hub
        if not (Path(self._repository).is_dir() or hub.get("local_files_only") or self._is_cached(file)):
            path = posixpath.join(hub.get("subfolder", ""), file)
            try:
                with naming_refusals(self._repository):
                    found = parse_safetensors_file_metadata(
                        self._repository, path, revision=hub.get("revision"), token=hub.get("token")
                    )
                return {name: Header(tuple(tensor.shape), tensor.dtype) for name, tensor in found.tensors.items()}
            except EntryNotFoundError:
                pass  # Opening it says so.
            except SafetensorsParsingError as error:
                raise ValueError(f"{path} of {self._repository!r} is damaged: {error}") from error
            except OSError:
                raise
            except Exception as error:  # The HTTP client's errors, whose package differs between versions.
                raise ConnectionError(f"Cannot reach the Hub for {self._repository!r}: {error}") from error
        opened = self._open(file)
        slices = {name: opened.get_slice(name) for name in list(opened.keys())}
        return {name: Header(tuple(tensor.get_shape()), tensor.get_dtype()) for name, tensor in slices.items()}
