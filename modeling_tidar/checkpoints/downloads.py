"""Fetches files from a folder or the Hub, and tells a refusal from a file that is not there."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError


def place_in(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the `revision` and the `subfolder` that `values` give, under these names after `prefix`."""
    return {name: own for name in ("revision", "subfolder") if (own := values.get(prefix + name))}


def _refusal(error: BaseException | None) -> HfHubHTTPError | None:
    while error is not None and not (isinstance(error, HfHubHTTPError) and error.response.status_code == 403):
        error = error.__cause__ or error.__context__
    return error


@contextlib.contextmanager
def naming_refusals(place: object) -> Iterator[None]:
    """Reports a 403 as one. The Hub's client reports it as a failure to connect."""
    try:
        yield
    except (OSError, HfHubHTTPError) as error:
        if isinstance(error, PermissionError) or (refusal := _refusal(error)) is None:
            raise
        reason = f": {refusal.server_message}" if refusal.server_message else ""
        raise PermissionError(
            f"The Hub refused access to {str(place)!r} (403 Forbidden{reason}). Check that your token may read it."
        ) from error


def find_file(place: str | os.PathLike[str], name: str, subfolder: str | None = None, **hub: Any) -> str | None:
    """Returns the local path of a file in a folder or a Hub repository, or None if it has no such file at hand."""
    if os.path.isdir(place):
        return path if os.path.isfile(path := os.path.join(place, subfolder or "", name)) else None
    hub.pop("proxies", None)
    try:
        with naming_refusals(place):
            return hf_hub_download(str(place), name, subfolder=subfolder or None, **hub)
    except EntryNotFoundError:
        return None
