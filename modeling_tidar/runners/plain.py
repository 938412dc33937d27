"""The plain runner: any backbone, on its own layers. It is the reference for the other runners."""

import functools
import math

import torch
from torch import Tensor

from ..drafter.parts import ModelParts
from ..drafting.plan import Limits, Plan, RowOutput
from ..layout import tree_layout
from .cache import KVCache
from .forward import Layers, PaddedOutput, PaddedPlan, StockLayers
from .interface import Runner
from .tensor_block import Corrector, TensorBlock


class PlainRunner(Runner):
    """Runs a plan as a padded batch, through the model's `__call__`, so that hooks and offloading see each step."""

    name = "plain"

    def __init__(self, model: ModelParts) -> None:
        self.model, self.device = model, model.backbone.device
        self.limits = Limits.of(model, pads=True)
        self.stock_layers = StockLayers(model)
        self.corrector: Corrector | None = None
        if model.drafter.head is not None:
            self.corrector = Corrector(model.backbone.embeddings, model.drafter.head, self.stock_layers.output_head)
        self.cache = KVCache()
        self._parked: dict[int, list[Tensor]] = {}
        # Of the last plan: its keys and values, and each row's place and root.
        self._fresh: list[Tensor] = []
        self._placed: list[tuple[int, int]] = []

    def open(self, entries: list[Tensor] | None = None) -> int:
        return self.cache.open(entries or ())

    def close(self, row: int) -> None:
        self._fresh = []
        if self._parked.pop(row, None) is None:
            self.cache.close(row)

    def length(self, row: int) -> int:
        return self.cache.lengths[row]

    def entries(self, row: int) -> list[Tensor]:
        return self.cache.entries(row)

    def copy(self, row: int, length: int) -> int:
        entries = self._parked[row] if row in self._parked else self.entries(row)
        return self.open([entry[:, :length] for entry in entries])

    def park(self, row: int) -> int:
        entries = self.entries(row)
        self.close(row)  # In the store it would be padded to the longest row.
        self._parked[row] = entries
        return sum(entry.nbytes for entry in entries)

    def run(self, plan: Plan) -> list[RowOutput]:
        places = self.cache.arrange(plan.rows)
        layers = self.layers_for(plan)
        padded, counts = self._pad(plan, places, layers)
        output = self.forward(padded, layers)
        self._fresh, self._placed = output.fresh, list(zip(places, plan.roots, strict=True))
        states, logits, sums = output.states.split(counts), output.logits.split(counts), output.sums.tolist()
        blocks = [
            functools.partial(TensorBlock, *masks, self.corrector, self.limits.block_size)
            for masks in zip(states[1::2], logits[1::2], strict=True)
        ]
        return [
            RowOutput(logits[2 * place], blocks[place], states[2 * place].__getitem__, math.isfinite(sums[place]))
            for place in places
        ]

    def keep(self, paths: list[list[int]]) -> None:
        kept: list[list[int]] = [[] for _ in paths]
        for (place, root), path in zip(self._placed, paths, strict=True):
            kept[place] = [*range(root), *(root + index for index in path)] if path else []
        self.add_entries(kept)

    def add_entries(self, kept: list[list[int]]) -> None:
        """Appends these slots of the last step to the rows in the first places."""
        self.cache.add(self._fresh, kept)
        self._fresh = []

    def layers_for(self, plan: Plan) -> Layers:
        """Returns the layers that are to run a plan."""
        return self.stock_layers

    def slots_for(self, layers: Layers, rows: int, slots: int) -> int:
        """Returns the slots to fill each row up to, given the most that a row has."""
        return slots

    def forward(self, plan: PaddedPlan, layers: Layers) -> PaddedOutput:
        return self.model.whole(_plan=plan, _layers=layers)

    def _pad(self, plan: Plan, places: list[int], layers: Layers) -> tuple[PaddedPlan, list[int]]:
        """Returns the plan with its rows in the order of their `places`.

        Also returns how many slots get logits: the tokens of the first place, its masks, those of the second, ...
        """
        order = sorted(range(len(places)), key=places.__getitem__)
        parts, lengths = [plan.part(index) for index in order], [self.length(plan.rows[index]) for index in order]
        block_size, blocks = self.limits.block_size, max(len(anchors) for *_, anchors in parts)
        most = max(len(tokens) for tokens, *_ in parts) + blocks * block_size
        slots, entries = self.slots_for(layers, len(parts), most), max(lengths)
        width = slots - blocks * block_size
        is_causal = layers is self.stock_layers and not (entries or plan.drafts or self.limits.is_recurrent)
        ids, trees, wanted, counts = [], [], [], []
        for place, (index, (tokens, parents, anchors)) in enumerate(zip(order, parts, strict=True)):
            # A spare token repeats the row's first, so that it cannot overflow where no real token does.
            spare = width - len(tokens)
            ids.append(tokens + tokens[:1] * spare)
            trees.append((parents + [-1] * spare, anchors + [-1] * (blocks - len(anchors)), lengths[place]))
            first, masks = place * slots, len(anchors) * block_size
            wanted += [
                *range(first + plan.roots[index], first + len(tokens)),
                *range(first + width, first + width + masks),
            ]
            counts += [len(tokens) - plan.roots[index], masks]
        device = self.device
        padded = PaddedPlan(
            ids=torch.tensor(ids, device=device),
            embeds=[plan.embeds[index] for index in order],
            sizes=[len(tokens) for tokens, *_ in parts],
            layout=tree_layout(trees, block_size, self.limits.positions.drafting_limit, device),
            is_causal=is_causal,
            stores=self.cache.stores,
            cached=torch.arange(entries, device=device) < torch.tensor(lengths, device=device)[:, None],
            wanted=torch.tensor(wanted, device=device),
        )
        return padded, counts
