"""A model may lie in several files, which llama.cpp names `model-00001-of-00003.gguf` and so on."""

import functools
import os
import re

from .header import Header, read_header

_PART = re.compile(r"(.+-)\d{5}(-of-(\d{5})\.gguf)", re.IGNORECASE)


def parts_of(name: str) -> list[str]:
    """Returns the names of all files of a model, given that of any."""
    if not (found := _PART.fullmatch(name)):
        return [name]
    return [f"{found[1]}{index + 1:05}{found[2]}" for index in range(int(found[3]))] or [name]


def read_parts(path: str) -> Header:
    """Returns the keys of a model, which its first part holds, and the tensors of all its parts. Callers share it."""
    states = [os.stat(part) for part in {path, *parts_of(path)} if os.path.isfile(part)]
    return _read_parts(path, frozenset((state.st_size, state.st_ctime_ns) for state in states))


@functools.lru_cache(maxsize=1)
def _read_parts(path: str, sizes_and_times: object) -> Header:
    """A command asks several times, and walking a vocabulary takes a while."""
    named = read_header(path)
    if _place_of(named)[1] == 1:
        return named
    paths = parts_of(path)
    if missing := [part for part in paths if not os.path.isfile(part)]:
        raise FileNotFoundError(f"The model in {len(paths)} parts lacks {', '.join(missing[:3])}.")
    headers = [named if part == path else read_header(part) for part in paths]
    for index, (part, header) in enumerate(zip(paths, headers, strict=True), 1):
        number, count = _place_of(header)
        if (number, count) != (index, len(paths)):
            raise ValueError(
                f"{part} is part {number} of {count} of a model. Put all parts into one folder, with names that end "
                f"as llama.cpp's do, such as -{number:05}-of-{count:05}.gguf."
            )
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    if len(tensors) != headers[0].metadata.get("split.tensors.count"):
        raise ValueError(f"The parts beside {paths[0]} are not all of one model.")
    return Header(headers[0].metadata, tensors)


def _place_of(header: Header) -> tuple[int, int]:
    """Returns which part a file is, counted from 1, and of how many. Joining parts leaves a count of 0."""
    return header.metadata.get("split.no", 0) + 1, header.metadata.get("split.count") or 1
