"""A model may lie in several files, which llama.cpp names `model-00001-of-00003.gguf` and so on."""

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
    """Returns the keys of a model, which its first part holds, and the tensors of all its parts."""
    paths = parts_of(path)
    if missing := [part for part in paths if not os.path.isfile(part)]:
        if read_header(path).metadata.get("split.count", 0) <= 1:  # Its parts were joined, and it has kept a name.
            return read_header(path)
        raise FileNotFoundError(f"The model in {len(paths)} parts lacks {', '.join(missing[:3])}.")
    headers = [read_header(part) for part in paths]
    for index, (part, header) in enumerate(zip(paths, headers, strict=True)):
        number, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (number, count) != (index, len(paths)):
            raise ValueError(
                f"{part} is part {number + 1} of {count} of a model. Put all parts into one folder, with names that "
                f"end as llama.cpp's do, such as -{number + 1:05}-of-{count:05}.gguf."
            )
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    if len(paths) > 1 and len(tensors) != headers[0].metadata.get("split.tensors.count"):
        raise ValueError(f"The parts beside {paths[0]} are not all of one model.")
    return Header(headers[0].metadata, tensors)
