"""Hands out the keys of a file's architecture, and notes which were asked for, so that none is dropped in silence."""

from typing import Any, NoReturn

import numpy as np

from .header import Header

_REQUIRED: Any = object()
# Outside an architecture's own keys, llama.cpp takes these for its model too. Others say where a file came from.
_ALSO_ACTING = ("prism.", "adapter.", "xielu.")
_NOT_FOR_TEXT = ("vision.", "audio.", "mm.")  # Some converters describe a model's towers here.


class Keys:
    """Names are given without the architecture in front: "block_count" stands for "llama.block_count"."""

    def __init__(self, path: str, header: Header) -> None:
        self.path = path
        self.metadata = header.metadata
        self._prefix = f"{header.metadata.get('general.architecture')}."
        self._tensors = header.tensors.keys()
        acting = (key for key in header.metadata if key.startswith((self._prefix, *_ALSO_ACTING)))
        self._unread = {key for key in acting if not key.removeprefix(self._prefix).startswith(_NOT_FOR_TEXT)}

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self.metadata

    def has_tensor(self, name: str) -> bool:
        """Whether the model, or any of its layers, has a tensor of this name."""
        return any(tensor == name or tensor.endswith(f".{name}") for tensor in self._tensors)

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        """Returns a key's value as it is stored."""
        if name not in self:
            if default is _REQUIRED:
                raise ValueError(f"{self.path} lacks the key {self._prefix}{name}.")
            return default
        self._unread.discard(self._prefix + name)
        return self.metadata[self._prefix + name]

    def number(self, name: str, default: Any = _REQUIRED) -> Any:
        """Returns a number that holds for all layers."""
        value = self.get(name, default)
        return self.only(name, value if isinstance(value, list) else [value]) if name in self else value

    def size(self, name: str, default: Any = _REQUIRED) -> Any:
        """Returns a count or a width that holds for all layers."""
        value = self.number(name, default)
        if name in self and not (isinstance(value, int) and value > 0):
            self.refuse(name, "it must be a whole number above 0")
        return value

    def per_layer(self, name: str, layers: int, default: Any = _REQUIRED) -> list[Any]:
        """Returns a value for each of the first `layers` layers. A file may state one for all."""
        value = self.get(name, default)
        values = value if isinstance(value, list) else [value] * layers
        if len(values) < layers:
            self.refuse(name, f"the model has {layers} layers")
        return values[:layers]

    def only(self, name: str, values: list[Any]) -> Any:
        """Returns the one number that is in all `values`, which come from the key `name`."""
        if len(set(values)) != 1:
            self.refuse(name, "Transformers needs the same value in each of these layers")
        if not isinstance(value := values[0], int | float):
            self.refuse(name, "it must be a number")
        # A file holds float32. Its shortest spelling gives back the original setting, such as 1e-06.
        return float(str(np.float32(value))) if isinstance(value, float) else value

    def expect(self, name: str, *harmless: Any) -> None:
        """Accepts a key only if it is absent, or has a value that changes nothing."""
        if name not in self:
            return
        value = self.get(name)
        if (value if isinstance(value, str) else self.number(name)) not in harmless:
            self.refuse(name, f"it can only be {' or '.join(map(repr, harmless))}")

    def ignore(self, *names: str) -> None:
        """Accepts keys that cannot change the logits of a text."""
        self._unread -= {self._prefix + name for name in names}

    def refuse(self, name: str, reason: str) -> NoReturn:
        key = self._prefix + name
        stated = f"{key} = {self.metadata[key]!r:.200}" if name in self else f"no key {key}"
        raise ValueError(f"{self.path} has {stated}, which TiDAR cannot honour: {reason}.")

    def check_all_read(self) -> None:
        if self._unread:
            names = ", ".join(sorted(self._unread))
            raise ValueError(f"{self.path} has keys that TiDAR cannot honour, and that may change the model: {names}.")
