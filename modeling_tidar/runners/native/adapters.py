"""Takes a model apart into its own layers and PEFT's LoRAs, which the C++ code adds to their outputs.

The layers are probed, copied and quantized once. The LoRAs are read where they lie, so they may train meanwhile.
"""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...backbone.adapter import Backbone
from ...internals import children_of, is_hooked, shallow_copy
from ...model.parts import ModelParts
from ..watch import places_of
from .library import cpp
from .obstacles import HOOKED, check_dropout, obstacle_in_layers, obstacle_in_weight
from .runner import NativeModel

# Classes go by their names, so that PEFT need not be installed.
_LINEAR, _EMBEDDING = "peft.tuners.lora.layer.Linear", "peft.tuners.lora.layer.Embedding"
_MODULES_TO_SAVE = "peft.utils.other.ModulesToSaveWrapper"
_ADVICE = "Merge that adapter"


class _Lora(NamedTuple):
    """Adds `up(down(input)) * scale` to the output of the layer with the name `layer`."""

    layer: str
    adapter: str
    scale: float
    down: Tensor
    up: Tensor


@dataclass
class Adapters:
    """What PEFT has put on a model, as it stands.

    Attributes:
        loras: Those that act.
        copies: The name of each of the backbone's modules that an adapter replaces by its own, and that adapter's.
        wrapped: The adapters that are merged into each layer that PEFT has wrapped, by the layer's name.
        scale_tensors: The scales that are tensors, which PEFT changes in place.
        places: Where the tensors of `loras` lay.
    """

    loras: list[_Lora] = field(default_factory=list)
    copies: list[tuple[str, str]] = field(default_factory=list)
    wrapped: dict[str, tuple[str, ...]] = field(default_factory=dict)
    scale_tensors: list[Tensor] = field(default_factory=list)
    places: list[object] = field(default_factory=list)

    @property
    def names(self) -> tuple[tuple[str, str, float | None], ...]:
        """See `NativeModel.adapters`."""
        loras = [(lora.layer, lora.adapter, lora.scale) for lora in self.loras]
        return *loras, *((layer, adapter, None) for layer, adapter in self.copies)

    def act_as(self, other: "Adapters") -> bool:
        return self.names == other.names and self.places == other.places

    def may_have_merged_since(self, wrapped: dict[str, tuple[str, ...]]) -> bool:
        """Whether PEFT may have edited weights since `wrapped` was so. It does that in a way that counts no edit."""
        is_changed = any(merged != wrapped.get(name, ()) for name, merged in self.wrapped.items())
        return is_changed or not wrapped.keys() <= self.wrapped.keys()

    def added_to(self, base: NativeModel, instructions: str) -> NativeModel:
        """Returns a model that shares all weights with `base`. Raises `NotImplementedError` if a LoRA has no place."""
        projections = {name: index for index, names in enumerate(base.projections) for name in names}
        added = defaultdict(list)
        for lora in self.loras:
            if lora.layer not in projections:
                raise NotImplementedError(f"it adds no LoRA to {lora.layer}. {_ADVICE}")
            down, up = (cpp.Matrix(instructions, weight.detach()) for weight in (lora.down, lora.up))
            index = projections[lora.layer]
            ups = [up if name == lora.layer else cpp.Matrix() for name in base.projections[index]]
            added[index].append(cpp.Lora(down, ups, lora.scale))
        core = base.core.with_loras(added) if added else base.core
        return dataclasses.replace(base, core=core, adapters=self.names)


def without_adapters(model: ModelParts) -> tuple[ModelParts, Adapters]:
    """Returns a twin of a model, in eval mode and without PEFT's wrappers, and what those add to it.

    The twin shares the model's tensors. Raises `NotImplementedError` if the two together are not what the model
    computes, or if the native runner cannot take the twin's layers.
    """
    adapters = Adapters()
    stock: Any = _twin_of("backbone", model.backbone.stock, adapters)
    drafter: Any = _twin_of("drafter", model.drafter, adapters)
    bare = dataclasses.replace(model, backbone=Backbone(stock), drafter=drafter)
    if obstacle := obstacle_in_layers(bare):
        raise NotImplementedError(obstacle)
    for prefix, part in (("backbone", stock), ("drafter", drafter)):
        for name, module in part.named_modules(prefix=prefix):
            check_dropout(name, module)
            vars(module)["training"] = False
    return bare, adapters


def _twin_of(name: str, module: Any, adapters: Adapters) -> nn.Module:
    kind = f"{type(module).__module__}.{type(module).__name__}"
    if kind in (_LINEAR, _EMBEDDING, _MODULES_TO_SAVE):
        if is_hooked(module):
            raise NotImplementedError(f"{name} {HOOKED}")
        unwrap = _chosen_module if kind == _MODULES_TO_SAVE else _base_layer
        return _twin_of(name, unwrap(name, module, adapters), adapters)
    twin = shallow_copy(module)
    children = children_of(twin)
    for key, child in children.items():
        if child is not None:
            children[key] = _twin_of(f"{name}.{key}", child, adapters)
    return twin


def _chosen_module(name: str, wrapper: Any, adapters: Adapters) -> nn.Module:
    """Returns the module that a wrapper for `modules_to_save` calls."""
    active = wrapper.active_adapters
    if wrapper.disable_adapters or not active or any(adapter not in wrapper.modules_to_save for adapter in active):
        return wrapper.original_module
    if name.startswith("backbone"):
        adapters.copies.append((name, active[0]))
    return wrapper.modules_to_save[active[0]]


def _base_layer(name: str, wrapper: Any, adapters: Adapters) -> nn.Module:
    """Returns the layer under a LoRA wrapper, and notes what the wrapper adds to it."""
    if wrapper.disable_adapters and wrapper.merged:
        wrapper.unmerge()  # As its forward would.
    adapters.wrapped[name] = tuple(wrapper.merged_adapters)
    if not (wrapper.disable_adapters or wrapper.merged):
        for adapter in wrapper.active_adapters:
            if adapter in wrapper.lora_embedding_A:
                raise NotImplementedError(f"it adds no LoRA to the embeddings {name}. {_ADVICE}")
            if adapter in wrapper.lora_A:
                _note_lora(name, wrapper, adapter, adapters)
    return wrapper.base_layer


def _note_lora(name: str, wrapper: Any, adapter: str, adapters: Adapters) -> None:
    if adapter in wrapper.lora_variant:
        variant = type(wrapper.lora_variant[adapter]).__name__
        raise NotImplementedError(f"it knows only plain LoRA, and {name} has a {variant}. {_ADVICE}")
    parts = {part: getattr(wrapper, part)[adapter] for part in ("lora_dropout", "lora_A", "lora_B")}
    for part, module in parts.items():
        full_name = f"{name}.{part}.{adapter}"
        if type(module) not in ((nn.Dropout, nn.Identity) if part == "lora_dropout" else (nn.Linear,)):
            raise NotImplementedError(f"it does not know {full_name}, a {type(module).__name__}")
        if is_hooked(module):
            raise NotImplementedError(f"{full_name} {HOOKED}")
        if part == "lora_dropout":
            check_dropout(full_name, module)
        elif module.bias is not None:
            raise NotImplementedError(f"it knows only plain LoRA, and {full_name} has a bias. {_ADVICE}")
        elif obstacle := obstacle_in_weight(f"{full_name}.weight", module.weight):
            raise NotImplementedError(obstacle)
    scale, down, up = wrapper.scaling[adapter], parts["lora_A"].weight, parts["lora_B"].weight
    if isinstance(scale, Tensor):
        adapters.scale_tensors.append(scale)
    adapters.loras.append(_Lora(name, adapter, float(scale), down, up))
    adapters.places += places_of([down, up])
