"""Where `from_backbone` gets its stock model: a checkpoint, a loaded model or a GGUF file, quantized or not."""

import os
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import extract_commit_hash

from ..checkpoints.conversion import Report, Source, cast, config_of, load_backbone, settings_of, source_of
from ..checkpoints.downloads import hub_options_in, place_in
from ..checkpoints.gguf.file import GgufFile
from ..checkpoints.gguf.names import find_gguf
from ..checkpoints.wrappers import base_of_adapter, tensors_of_adapter
from ..checks import check_choice
from ..generation.runtime import WEIGHTS
from ..runners.native import library
from ..runners.native.families import FAMILIES
from ..runners.native.obstacles import known_obstacle
from ..runners.native.weights import mxfp4
from ..runners.native.weights.copy_cache import CopyCache
from ..runners.native.weights.packed import NEEDS_ORIGINALS, is_packed
from ..runners.native.weights.packing import pack
from ..runners.native.weights.streaming import packing_copies
from ..runners.probe import check_backbone

_FOR_GGUF = "dtype", "attn_implementation"


def _device_in(device_map: Any) -> Any:
    """Returns the one device that a GGUF file's model is to go to. None stands for several."""
    places = {*device_map.values()} if isinstance(device_map, dict) else {device_map}
    if len(places) != 1:
        return None
    (place,) = places
    return "cpu" if str(place) in ("None", "cpu", "auto") else place


class BackboneSource:
    """Refuses what it can before any weights are read. `options` are for the backbone's `from_pretrained`."""

    def __init__(self, backbone: Source, weights: str | None, options: dict[str, Any]) -> None:
        check_choice("weights", weights, (*WEIGHTS, None))
        if "torch_dtype" in options:
            options.setdefault("dtype", options.pop("torch_dtype"))
        self._backbone, self._weights, self._options = backbone, weights, options
        self._file = file = GgufFile(path) if (path := find_gguf(backbone, options)) else None
        self.is_quantized = bool(weights or (file and file.is_quantized and file.config.model_type in FAMILIES))
        if weights and file and file.is_quantized:
            raise ValueError(f"weights={weights!r} {NEEDS_ORIGINALS}.")
        if weights:
            family = (self.sizes().get("text_config") or self.sizes()).get("model_type")
            is_known = family in FAMILIES or self.config().get_text_config().model_type in FAMILIES
            self._refuse(library.why_missing or (None if is_known else f"it does not know {family} models"))
        taken = {*_FOR_GGUF, "gguf_file", "revision", "subfolder", "trust_remote_code", *hub_options_in(options)}
        self._device = _device_in(options.get("device_map"))
        if self._device == "cpu" or (self._device is not None and not self.is_quantized):
            taken.add("device_map")
        for name in sorted(options.keys() - taken) if file else ():
            raise ValueError(f"{name}={options[name]!r} cannot go with a GGUF file.")

    def _refuse(self, reason: str | None) -> None:
        if reason:
            asked = f"weights={self._weights!r}" if self._weights else "This GGUF file"
            raise ValueError(f"{asked} needs the native runner, but {reason}.")

    def settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the settings of `TiDARConfig`. A quantized backbone is frozen."""
        if not self.is_quantized:
            return given
        if given.get("freeze_backbone") is False:
            raise ValueError(f"freeze_backbone=False {NEEDS_ORIGINALS}.")
        return given | {"freeze_backbone": True}

    def sizes(self) -> dict[str, Any]:
        return self._file.config.to_dict() if self._file else settings_of(self._backbone, self._options)

    def config(self) -> PreTrainedConfig:
        return self._file.config if self._file else config_of(self._backbone, self._options)

    def place(self) -> dict[str, str] | None:
        """Returns where to find the backbone's other files."""
        return None if self._file else source_of(self._backbone, self._options)

    def origin(self) -> dict[str, str] | None:
        """Returns where to find the backbone again."""
        if not self._file:
            return self.place()
        if self._options.get("gguf_file") or os.path.exists(str(self._backbone)):
            return {"name": os.path.abspath(self._file.path)}
        commit = extract_commit_hash(self._file.path, None)
        return {"name": str(self._backbone)} | place_in(self._options) | place_in({"revision": commit})

    def load(self, report: Report | None) -> PreTrainedModel:
        """`report` is updated with what Transformers' `output_loading_info` gives."""
        file, options = self._file, self._options
        if file:
            from ..runners.native.weights.gguf_weights import load_gguf  # Only this needs the package `gguf`.

            stock = load_gguf(file, **{name: options[name] for name in _FOR_GGUF if name in options})
            return stock.to(self._device)
        if not self._weights or not isinstance(self._backbone, str | os.PathLike):
            return load_backbone(self._backbone, options, report)
        # In its own dtype a weight stays in its file.
        options = options | {"dtype": "auto"}
        hub = hub_options_in(options) | place_in(options)
        is_adapter = base_of_adapter(self._backbone, **hub) is not None
        # An adapter must be merged into the originals of the layers that its tensors are named after.
        adapted = tensors_of_adapter(self._backbone, **hub) if is_adapter else []
        with packing_copies(self._weights, spared={part for name in adapted for part in name.split(".")}):
            if not is_adapter and mxfp4.is_kept(self.sizes(), options):
                return mxfp4.load_mxfp4(str(self._backbone), options, report)
            return load_backbone(self._backbone, options, report)

    def finish(self, model: Any, cache: CopyCache | None) -> None:
        """Quantizes the converted model if that was asked for, and tries it out."""
        if not (self._weights or (self._file and is_packed(model))):
            return check_backbone(model.parts)
        self._refuse(known_obstacle(model.parts))

        def prepare(has_passed: bool) -> None:
            cast(model.backbone, self._options.get("dtype"))
            model.config.dtype = model.backbone.config.dtype
            model.runtime.prepare_native(has_passed)

        try:
            if self._weights:
                return pack(model.parts, self._weights, cache, prepare)
            from ..runners.native.weights.gguf_weights import pack_the_rest

            pack_the_rest(model.parts)
            prepare(False)
        except NotImplementedError as reason:
            self._refuse(str(reason))
