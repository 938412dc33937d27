"""Fetches files from a folder or the Hub, and tells a refusal or an outage from a file that is not there."""

import contextlib
import os
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from huggingface_hub import file_exists, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

WHOLE_MODEL = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)
HUB_OPTIONS = {"token", "cache_dir", "local_files_only", "force_download"}
Name = str | os.PathLike[str]  # A folder or a Hub id.


def revision_and_subfolder(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the `revision` and the `subfolder` that `values` give, under these names after `prefix`."""
    return {name: value for name in ("revision", "subfolder") if (value := values.get(prefix + name))}


def hub_options_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of `values` that hold for a download from any repository."""
    return {name: values[name] for name in HUB_OPTIONS if values.get(name) is not None}


def download_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of `values` that hold for a download from the repository that they were given for."""
    return hub_options_in(values) | revision_and_subfolder(values)


def _refusal(repository: object, error: BaseException | None) -> OSError | None:
    """Returns the error to raise if `error` came of a refusal or an outage. The Hub sends 401 and 404 for "missing"."""
    advice = "Try again later, or set HF_HUB_OFFLINE=1 to use only the cache."
    outage = None
    while error is not None and not isinstance(error, OfflineModeIsEnabled):
        if isinstance(error, HfHubHTTPError):
            status = error.response.status_code
            if status in (401, 404):  # A mirror may send it without the header from which the client knows that.
                return None
            answer = f"{str(repository)!r} ({status}: {error.server_message or error.response.reason_phrase})"
            if status == 403:
                return PermissionError(f"The Hub refused access to {answer}. Check that your token may read it.")
            return ConnectionError(f"The Hub did not serve {answer}. {advice}")
        if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
            outage = ConnectionError(f"Cannot reach the Hub for {str(repository)!r}: {error.__cause__}. {advice}")
        error = error.__cause__
    return None if error else outage


@contextlib.contextmanager
def naming_refusals(repository: object) -> Iterator[None]:
    """Raises `PermissionError` for a 403 and `ConnectionError` for an outage. The Hub's client says "not found"."""
    try:
        yield
    except (OSError, ValueError) as error:
        refusal = _refusal(repository, error)
        if refusal is None or type(error) in (PermissionError, ConnectionError):
            raise
        raise refusal from error


def is_unknown(repository: Name, path: str, hub: Mapping[str, Any]) -> bool:
    """Whether the cache neither holds a repository's file nor knows that there is none."""
    return try_to_load_from_cache(str(repository), path, hub.get("cache_dir"), hub.get("revision")) is None


def find_file(repository: Name, *names: str, subfolder: str | None = None, **hub: Any) -> str | None:
    """Returns the local path of the first of these files that a folder or a Hub repository has.

    None means that there is none, or none in the cache when offline. It never stands for an outage.
    """
    paths = [posixpath.join(subfolder or "", name) for name in names]
    if os.path.isdir(repository):
        return next(filter(os.path.isfile, (os.path.join(repository, path) for path in paths)), None)
    outage = None
    for path in paths:
        try:
            with contextlib.suppress(EntryNotFoundError), naming_refusals(repository):
                return hf_hub_download(str(repository), path, **hub)
        except ConnectionError as error:
            if hub.get("force_download") or is_unknown(repository, path, hub):
                outage = error
    if outage:
        raise outage
    return None


def has_file(repository: Name, *names: str, **hub: Any) -> bool:
    """Whether `find_file` would find one. It downloads nothing."""
    return bool(find_file(repository, *names, dry_run=True, **hub))


@contextlib.contextmanager
def loading(repository: Name, optional: tuple[str, ...], options: Mapping[str, Any]) -> Iterator[None]:
    """Surrounds a stock `from_pretrained`, which takes a refused file for a missing one, and raises the refusal.

    That call fails without the weights. It goes on in silence without the `optional` files.
    """

    def ask_for(names: tuple[str, ...]) -> None:
        for path in (posixpath.join(options.get("subfolder") or "", name) for name in names):
            try:
                if not (os.path.exists(repository) or options.get("local_files_only")) and is_unknown(
                    repository, path, options
                ):
                    file_exists(str(repository), path, revision=options.get("revision"), token=options.get("token"))
            except Exception as error:  # Without any network the cache decides, as it does in Transformers.
                if refusal := _refusal(repository, error):
                    raise refusal from error

    try:
        with naming_refusals(repository):
            yield
    except (OSError, ValueError):
        ask_for((*WHOLE_MODEL, *optional))
        raise
    ask_for(optional)
