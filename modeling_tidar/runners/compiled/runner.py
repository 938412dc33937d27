"""The compiled runner with fixed shapes. For rows with a `SamplingParams`, a step waits for the device once."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...drafter.parts import ModelParts
from ...drafting.block import Block
from ...drafting.plan import Plan, RowOutput, SamplingParams
from ..plain import PlainRunner
from ..tensor_block import TensorBlock
from .arena import Arena
from .frame import Frame
from .growth import GrownBlock
from .layers import StepState
from .operators import ATTENTION, FixedProjection
from .picks import ranked_for
from .shapes import MOST_IN_ALL, MOST_SLOTS, rounded_keys, shape_of
from .step import Results, conclude, forward
from .tuning import Tuning, lend

_TOO_LARGE = (
    f"Steps of over {MOST_SLOTS} slots in a row, or {MOST_IN_ALL} in all, fit no CUDA graph and are slower. "
    "Use drafting='auto', or lower draft_slots."
)


def _decode(
    view: nn.Module, state: StepState, embeds: Tensor, positions: Tensor, gate: Tensor, seen: Any, whole: Tensor
) -> Tensor:
    state.is_mask, state.store, state.fresh = gate, whole, []
    hidden = view(inputs_embeds=embeds, position_ids=positions, attention_mask=seen, use_cache=False)[0]
    state.is_mask, state.store, state.fresh = None, None, []
    return hidden


class FixedTuning(Tuning):
    """Copies no weights. Its graphs hold their addresses, so those are all that it watches."""

    attention, eager_decode = ATTENTION, staticmethod(_decode)

    def __init__(self, model: ModelParts) -> None:
        super().__init__(model, FixedProjection)
        self._idle_arenas: list[tuple[Arena, Callable[..., Tensor]]] = []

    def lend_arena(self, borrower: object, model: ModelParts) -> tuple[Arena, Callable[..., Tensor]]:
        """Returns an arena and the decoder for its graphs, for `borrower` alone while it lives."""

        def make() -> tuple[Arena, Callable[..., Tensor]]:
            # Uncompiled, a model's code may copy constants to the device, which a graph cannot.
            arena = Arena(self.empty_store, model.backbone.output_layer.weight, self.decode is not self.eager_decode)
            return arena, functools.partial(self.decode, *self.new_view())

        return lend(self._idle_arenas, make, borrower)

    def compile(self) -> None:
        super().compile()
        self.free()

    def free(self, spared: int = 0) -> None:
        """Drops the idle arenas, but for the `spared` ones with the most graphs."""
        self._idle_arenas = sorted(self._idle_arenas, key=lambda own: -own[0].graphs)[:spared]

    def contents(self, model: nn.Module) -> object:
        return [tensor.data_ptr() for tensor in itertools.chain(model.parameters(), model.buffers())]

    def pack(self) -> None:
        super().pack()
        self.free()


class _PickedOutput(RowOutput):
    """A row of a step's `Results`. Logits are computed only if they are asked for, until the next step."""

    def __init__(self, results: Results, place: int, tokens: slice, logits_of: Callable[[int, slice], Tensor]) -> None:
        self._results, self._place, self._tokens, self._logits_of = results, place, tokens, logits_of
        self.is_finite = math.isfinite(results.sums[place])
        # Stock sampling raises for logits that are not finite, so those are left to the host.
        is_sound = self.is_finite and np.isfinite(results.picked_logits[place, tokens]).all()
        self.picks = results.picks[place, tokens].astype(np.int64).tolist() if is_sound else None

    @functools.cached_property
    def token_logits(self) -> Tensor:  # type: ignore[override]
        return self._logits_of(self._place, self._tokens)

    def state(self, token: int) -> None:  # type: ignore[override]
        """It has stayed on the device."""

    def block(self, index: int | None) -> Block:  # type: ignore[override]
        known, grown = self._results.known, self._results.grown
        if known is None or grown is None:
            return GrownBlock(np.empty(0), 0, 1)
        first = int(known[self._place, 0])
        return GrownBlock(grown[self._place], first, 1 if index is None else first)

    def likely_tokens(self, count: int) -> list[list[tuple[int, float]]]:
        own = self._place, self._tokens, slice(count)
        logits = self._results.likely_logits[own]
        weights = np.exp(logits - logits[:, :1])
        shares, tokens = weights / weights.sum(1, keepdims=True), self._results.likely[own].astype(np.int64)
        return [list(zip(*line, strict=True)) for line in zip(tokens.tolist(), shares.tolist(), strict=True)]


class FixedRunner(PlainRunner):
    """Steps that fit no shape, such as long prompts, run as the plain runner's do, on the same cache."""

    name = "compiled"

    def __init__(self, model: ModelParts, tuning: FixedTuning) -> None:
        super().__init__(model)
        self.limits = dataclasses.replace(self.limits, slots=MOST_SLOTS, shape=shape_of, picks_on=self.device)
        self.arena, self._decode = tuning.lend_arena(self, model)
        self.cache = self.arena.cache
        self.cache.clear()
        self._rings: dict[int, int] = {}  # That of each row that samples.
        self._frame: Frame | None = None  # That of the last step, if it had one.

    def close(self, row: int) -> None:
        self._rings.pop(row, None)
        super().close(row)

    def add_entries(self, kept: list[list[int]]) -> None:
        if self._frame is None:
            super().add_entries(kept)
        else:
            self.arena.cache.keep(kept, self._frame.slots)

    def run(self, plan: Plan) -> list[RowOutput]:
        tokens, blocks = np.diff(plan.token_starts), np.diff(plan.anchor_starts)
        rows, slots = shape_of(len(plan.rows), int((tokens + blocks * self.limits.block_size).max()))
        if slots > MOST_SLOTS or rows * slots > MOST_IN_ALL or any(own is not None for own in plan.embeds):
            if not any(plan.roots) and not any(own is not None for own in plan.embeds):
                warnings.warn(_TOO_LARGE, stacklevel=1)
            self.arena.cache.settle()
            self._frame = None
            return super().run(plan)
        self._frame = frame = self.arena.frame(rows, slots)
        places = self.cache.arrange(plan.rows)
        self._placed = list(zip(places, plan.roots, strict=True))
        with torch.autocast(self.device.type, enabled=False):  # A graph keeps the dtypes of its capture.
            self._forward(plan, places, frame)
            return self._outputs(plan, places, frame)

    def _forward(self, plan: Plan, places: list[int], frame: Frame) -> None:
        arena, cache, lengths = self.arena, self.arena.cache, list(map(self.length, plan.rows))
        keys, has_masks = rounded_keys(max(lengths) + frame.slots), bool(plan.anchors)
        cache.reserve(keys)
        frame.clear()
        for index, (place, row, params) in enumerate(zip(places, plan.rows, plan.params, strict=True)):
            frame.set_row(place, plan, index, lengths[index], self.limits)
            if params is not None and params.draws is not None:
                ring = self._ring_of(row)
                frame.set_sampling(place, params, ring, params.draws.fill(arena.rings[ring]))
        shape = frame.rows, frame.slots, keys, has_masks
        # Moves must not be made twice, since the step overwrites their sources.
        if len(cache.moves) > frame.most_moves or not arena.has(shape):
            cache.settle()
        frame.send(cache.moves)
        cache.moves = []
        arena.run(shape, functools.partial(forward, self.model, self._decode, frame, cache.whole, keys, has_masks))

    def _ring_of(self, row: int) -> int:
        if row not in self._rings:
            self._rings[row] = min(set(range(len(self._rings) + 1)) - set(self._rings.values()))
            self.arena.reserve_rings(max(len(self._rings), len(self.cache.lengths)))
        return self._rings[row]

    def _outputs(self, plan: Plan, places: list[int], frame: Frame) -> list[RowOutput]:
        spans = [
            slice(root, count) for root, count in zip(plan.roots, np.diff(plan.token_starts).tolist(), strict=True)
        ]
        outputs: dict[int, RowOutput] = {}
        if any(plan.params):
            results, head = self._results(plan.params, frame, bool(plan.anchors)), self.stock_layers.output_head
            for place, span, params in zip(places, spans, plan.params, strict=True):
                if params is not None:
                    outputs[place] = _PickedOutput(results, place, span, lambda *at: head(frame.states[at]))
        if not all(plan.params):
            outputs = self._on_the_host(places, spans, frame) | outputs
        return [outputs[place] for place in places]

    def _results(self, all_params: list[SamplingParams | None], frame: Frame, grows: bool) -> Results:
        arena = self.arena
        ranked = ranked_for(all_params, arena.rings.shape[2])
        compute = functools.partial(conclude, self.model, frame, arena.rings, ranked, grows)
        return Results(*arena.fetch((frame.rows, frame.slots, ranked, grows), compute))

    def _on_the_host(self, places: list[int], spans: list[slice], frame: Frame) -> dict[int, RowOutput]:
        """The slower route: the host reads logits, and waits for each token and each level of guesses."""
        states = frame.states[: len(places)].clone()
        logits, sums = self.stock_layers.output_head(states), states.sum((1, 2), dtype=torch.float32).tolist()
        outputs = {}
        for place, span in zip(places, spans, strict=True):
            masks = states[place, span.stop :], logits[place, span.stop :]
            block = functools.partial(TensorBlock, *masks, self.corrector, self.limits.block_size)
            is_finite = math.isfinite(sums[place])
            outputs[place] = RowOutput(logits[place, span], block, states[place, span].__getitem__, is_finite)
        return outputs
