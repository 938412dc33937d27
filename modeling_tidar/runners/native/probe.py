"""Compares the native runner with the model's own layers, before any text depends on it.

The model's layers run once, in float32. Then each native layer gets the very input that the model's had, so that no
error can hide behind those of the layers before it. A twin of the native model that rounds nothing must match closely.
That checks the description. The native model itself must match as well as its precision allows.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ...drafting.plan import Plan
from ...drafting.tree import Guess, Tree
from ...model.parts import ModelParts
from ..chain import plain_runner
from .description import describe
from .families import FAMILIES
from .float32 import InFloat32, twin_of
from .library import cpp, threads
from .matrices import Matrices
from .runner import NativeModel
from .weights.packed import PackedWeight, is_packed
from .weights.pages import MappedFiles

# The twins' windows are cut to this length, so that a few more tokens get past them.
_WINDOW, _TOKENS = 5, 8
# The most that a layer's result may be off: a share of what the layer changes, and one of the residual stream.
_EXACT, _STREAM_ROUNDING = 3e-4, 3e-6
# The first share, for the median token of the native model itself. In 16 bits it rounds its cache, and maybe inputs.
_ROUNDED = {None: 0.05, "int8": 0.15, "int4": 0.7}


def _check_product(inputs: Tensor, weight: Tensor, output: Tensor) -> None:
    """Has PyTorch compute some outputs of a product, so that a wrong kernel is not compared with itself."""
    first = weight[:8].float()
    is_rounded = isinstance(first, PackedWeight)
    expected = linear(inputs, first.widened() if is_rounded else first)  # type: ignore[attr-defined]
    # Both sides round the inputs of a packed weight alike. Taking that back on one side would count as a fault.
    if not (is_rounded and (output[:, :8] - expected).norm() <= _ROUNDED["int8"] * expected.norm()):
        output[:, :8] = expected


def _with_short_windows(model: ModelParts) -> ModelParts:
    backbone = twin_of(model.backbone)
    settings = vars(backbone.config)
    if settings.get("sliding_window"):
        settings["sliding_window"] = min(settings["sliding_window"], _WINDOW)
    if "llama_4_scaling_beta" in (rope := settings.get("rope_parameters") or {}):
        settings["rope_parameters"] = rope | {"original_max_position_embeddings": _WINDOW}
    # For taps, Transformers would add its hooks to the layers once for the twin, and again for the original.
    return dataclasses.replace(model, backbone=backbone, taps=())


def _record(layer: nn.Module, streams: list[Tensor], is_first: bool) -> None:
    """Has a twin's layer add its output to `streams`, and the first its input too. Hooks would reach the original."""
    stock_forward: Any = type(layer).forward

    def forward(self: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        streams.extend([hidden_states[0].clone()] * is_first)
        output = stock_forward(self, hidden_states, *args, **kwargs)
        streams.append((output[0] if isinstance(output, tuple) else output)[0].clone())
        return output

    layer.__class__ = type(type(layer).__name__, (type(layer),), {"forward": forward})


def _errors(found: np.ndarray, expected: Tensor, before: Tensor | float = 0.0) -> Tensor:
    """Returns how far each line is off, as a share of its change. One that the model itself spoils counts as 0."""
    off = (torch.from_numpy(found) - expected).norm(dim=1) - _STREAM_ROUNDING * expected.norm(dim=1)
    errors = (off.clamp(min=0) / (expected - before).norm(dim=1).clamp(min=1e-30)).nan_to_num(torch.inf)
    return errors.where(expected.norm(dim=1).isfinite(), 0)


class _NativeStep:
    """One step of a native model, which can be run a layer at a time."""

    def __init__(self, model: NativeModel, tokens: list[int], parents: list[int], anchors: list[int]) -> None:
        self.model, self._workspace = model, cpp.Workspace()
        tables = model.tables(1, len(tokens) + model.limits.block_size)
        part: tuple[Any, ...] = cpp.Cache(model.core), 0, tokens, parents, anchors, 0, [], 0, [], 0
        self._arguments = model.core, tables, threads(), [part]

    def stage(self, index: int, stream: Tensor | None) -> np.ndarray:
        """Stage 0 gives the embeddings, each later one runs a layer on `stream`, and the last gives the logits."""
        ends = [0, 0, *self.model.layer_ends, self.model.layer_ends[-1]]
        return self._workspace.run_sublayers(*self._arguments, *ends[index : index + 2], stream)

    def experts(self, layer: int, inputs: Tensor) -> np.ndarray:
        """Returns what each of a layer's experts makes of one line of `inputs`."""
        first = [0, *self.model.layer_ends][layer]
        return self._workspace.run_experts(self.model.core, first, inputs, threads())


class Probe:
    """Runs the model's own layers. Raises `NotImplementedError` for a model that cannot be described."""

    def __init__(self, model: ModelParts, instructions: str, files: MappedFiles | None) -> None:
        twin, self._files = _with_short_windows(model), files
        backbone = twin.backbone
        # Products with packed weights round their inputs, on both sides.
        self._tolerance = _ROUNDED[None] if is_packed(backbone.stock) else _EXACT
        self._exact = describe(twin, Matrices(instructions), "exact")
        self._layers = getattr(backbone.decoder, FAMILIES[backbone.config.model_type].layers)
        self._layers = self._layers[: len(self._exact.layer_ends)]
        streams: list[Tensor] = []
        for index, layer in enumerate(self._layers):
            _record(layer, streams, index == 0)
        count = min(_TOKENS, backbone.positions.drafting_limit)
        tokens = [(1001 + 353 * index**2) % backbone.vocabulary for index in range(count)]
        with InFloat32(backbone, instructions, files, _check_product):
            for anchors in ([count - 1], []):  # A drafter that gives NaN spoils the tokens, and would hide a fault.
                streams.clear()
                runner, chain = plain_runner(twin), Tree(list(map(Guess, tokens)), list(range(-1, count - 1)), anchors)
                (output,) = runner.run(Plan().add(runner.open(), chain))
                if output.is_finite:
                    break
            self._experts = dict(self._run_experts(self._exact.width))
        # The native step has its masks first, and one more token, a twin of the third, so that it is a tree.
        places = [0, 1, 2, *range(2, count)]
        self._tree = [tokens[at] for at in places], [-1, 0, 1, 1, *range(3, count)], [at + 1 for at in anchors]
        lines = [*range(count, len(streams[0])), *places]
        self._results = [*(stream[lines] for stream in streams), output.logits[places]]

    def _run_experts(self, width: int) -> Iterator[tuple[int, tuple[Tensor, Tensor]]]:
        """A few tokens miss most experts. So this yields, by layer, an input for each expert, and its output."""
        generator = torch.Generator().manual_seed(0)
        for index, layer in enumerate(self._layers):
            for experts in (module for name, module in layer.named_modules() if name.split(".")[-1] == "experts"):
                inputs = torch.randn(experts.num_experts, width, generator=generator, dtype=torch.float32, device="cpu")
                chosen = torch.arange(len(inputs), device="cpu")[:, None]
                yield index, (inputs, experts(inputs, chosen, torch.ones_like(chosen, dtype=torch.float32)))

    def fault_in_description(self) -> str | None:
        """Returns the first part of the model that the native twin does not match, if any."""
        for name, errors, routes in self._compare(self._exact):
            # A near-tie in a router may give one slot another expert. So may it the twin of that slot.
            if (errors > self._tolerance).sum() > 2 * routes:
                return name
        return None

    def fault_in(self, native: NativeModel, weights: str | None) -> str | None:
        """The same for the native model itself, over the tokens that no window reaches."""
        for name, errors, _ in self._compare(native):
            tokens = errors if "expert" in name else errors[-len(self._tree[0]) :][: _WINDOW + 1]
            if tokens.median() > _ROUNDED[weights]:
                return name
        return None

    def _compare(self, model: NativeModel) -> Iterator[tuple[str, Tensor, bool]]:
        """Yields the name of each part of the model, the error of each of its slots, and whether it has a router."""
        step, results = _NativeStep(model, *self._tree), self._results
        yield "its embeddings", _errors(step.stage(0, None), results[0]), False
        for index, layer in enumerate(self._layers):
            found = step.stage(index + 1, results[index])
            yield f"its layer {index}", _errors(found, results[index + 1], results[index]), index in self._experts
            if index in self._experts:
                inputs, expected = self._experts[index]
                yield f"an expert of its layer {index}", _errors(step.experts(index, inputs), expected), False
            for weight in layer.parameters() if self._files else ():
                self._files.release(weight)  # type: ignore[union-attr]
        yield "its logits", _errors(step.stage(len(results) - 1, results[-2]), results[-1]), False
