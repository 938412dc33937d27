"""Tells one version of a source of data from another."""

import hashlib
from pathlib import Path

import datasets
from huggingface_hub import HfApi

from .tables import Table

_BATCH_ROWS = 100


def _file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def identity_of(source: str) -> str:
    """Returns the name under which a run records its data. A file is known by its content, so that it may move."""
    if (path := Path(source)).is_file():
        return f"a file whose SHA-256 starts with {_file_digest(path)[:12]}"
    return path.name if path.is_dir() else source


def _streamed_files(source: str, name: str | None, split: str) -> list[str]:
    """Returns a digest of each file of a split. For a Hub dataset those are the Hub's, so nothing is downloaded."""
    splits = datasets.load_dataset_builder(source, name).config.data_files or {}
    files = splits.get(split) or [file for files in splits.values() for file in files]
    blobs = {}
    if not Path(source).exists():
        info = HfApi().dataset_info(source, files_metadata=True)
        blobs = {f"hf://datasets/{source}@{info.sha}/{file.rfilename}": file.blob_id for file in info.siblings or ()}
    return [_file_digest(file) if Path(file).is_file() else blobs.get(file) or file for file in files]


def table_digest(table: Table, name: str | None, split: str) -> str | None:
    """Returns a hash of a folder's or a Hub dataset's rows. A stream is not read ahead, so its files stand for it."""
    if Path(table.source).is_file():  # `identity_of` has hashed it.
        return None
    digest = hashlib.sha256()
    if isinstance(table.stored, datasets.Dataset):
        for batch in table.stored.with_format("arrow").iter(_BATCH_ROWS):
            digest.update(ascii(batch.to_pydict()).encode())
    else:
        digest.update(ascii(_streamed_files(table.source, name, split)).encode())
    return digest.hexdigest()
