"""The decoding loop: plan a tree, run one forward, walk the tree, keep the path."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .picker import Picker, likeliest
from .planner import Planner
from .positions import has_rotary_positions
from .row import Row
from .step import StepOutput
from .tree import Tree


@dataclass(frozen=True)
class DraftStats:
    """How well drafting went in one call.

    Attributes:
        tokens: New tokens, over all rows.
        forwards: Forwards, the prompt's included.
        accepted_histogram: Item `n` counts the forwards in which a row accepted `n` guesses, and so got `n + 1` tokens.
        sources: For each row and each of its new tokens: "mask" or "lookup" for an accepted guess, otherwise "model".
    """

    tokens: int
    forwards: int
    accepted_histogram: list[int]
    sources: list[list[str]]

    @property
    def tokens_per_forward(self) -> float:
        """The tokens that a forward gave a row, on average."""
        return self.tokens / max(1, sum(self.accepted_histogram))


class Decoding:
    """One `generate` call. Each row of the batch belongs to one of `pickers`, in order."""

    def __init__(self, planner: Planner, pickers: list[Picker], paddings: list[int], keeps_cache: bool) -> None:
        self.planner, self.step, self.pickers = planner, planner.step, pickers
        self.paddings, self.keeps_cache = paddings, keeps_cache
        self.owners = [(picker, index) for picker in pickers for index in range(len(picker.ids))]
        self.active = list(range(len(paddings)))
        self.rows: list[Row] = []
        self.entries: dict[int, list[Tensor]] = {}
        self.accepted: Counter[int] = Counter()
        self.forwards = 0

    def run(self, first_logits: Tensor | None) -> DraftStats:
        """`first_logits`, (rows, vocabulary), come from a causal pass. Without them, the prompt joins a step."""
        if first_logits is not None:
            for picker, logits in zip(self.pickers, first_logits.chunk(len(self.pickers)), strict=True):
                picker.pick(logits.to(picker.ids.device, torch.float32, copy=True))
            self.accepted[0] = len(first_logits)
        self.forwards = int(any(self.step.cache.lengths))
        # `ids` need not hold the whole prompt: it may have come as embeddings, or in a cache.
        texts = [
            picker.ids[index, -cached - 1 if cached else padding :].tolist()
            for (picker, index), cached, padding in zip(
                self.owners, self.step.cache.lengths, self.paddings, strict=True
            )
        ]
        self.rows = [Row(text, self.planner.options.lookup) for text in texts]
        for row in self.rows:
            row.sources += ["model"] * (first_logits is not None)
        if first_logits is None:
            self._advance(before_root=texts[0][self.step.cache.lengths[0] : -1])
        while self._drop_finished():
            self._advance()
        histogram = [self.accepted[count] for count in range(max(self.accepted) + 1)]
        sources = [row.sources for row in self.rows]
        return DraftStats(sum(map(len, sources)), self.forwards, histogram, sources)

    def _advance(self, before_root: Sequence[int] = ()) -> None:
        rows = [self.rows[row] for row in self.active]
        trees = self.planner.plan(rows, self._depths(len(before_root)))
        output = self.step(trees, before_root)
        in_runs = self.pickers[0].takes_runs and self.planner.options.beta == 1
        paths, roots = self._walk_in_runs(trees, output) if in_runs else self._walk(trees, output)
        self.step.keep(paths)
        for place, row in enumerate(rows):
            row.advance(trees[place], paths[place], roots[place], output, place, self.planner.block_size)
        self.planner.count(sum(map(len, paths)))
        self.accepted.update(len(path) - 1 for path in paths)
        self.forwards += 1

    def _walk(self, trees: list[Tree], output: StepOutput) -> tuple[list[list[int]], list[int]]:
        """Picks tokens from the AR logits for as long as the trees hold them. Returns the paths and the new roots."""
        paths, roots = [[0] for _ in trees], [0] * len(trees)
        for picker in self.pickers:
            places = {self.owners[row][1]: at for at, row in enumerate(self.active) if self.owners[row][0] is picker}
            while places:
                logits = torch.zeros(len(picker.ids), output.logits.shape[-1], device=picker.ids.device)
                for index, place in places.items():
                    logits[index] = self._logits(output, place, paths[place][-1])
                tokens = picker.pick(logits)
                children = {}
                for index, place in places.items():
                    roots[place] = tokens[index]
                    child = trees[place].child(paths[place][-1], tokens[index])
                    if picker.writes(index) and child is not None:
                        children[place] = child
                places = {index: place for index, place in places.items() if picker.writes(index)}
                if len(children) < len(places):
                    break
                for place, child in children.items():
                    paths[place].append(child)
        return paths, roots

    def _walk_in_runs(self, trees: list[Tree], output: StepOutput) -> tuple[list[list[int]], list[int]]:
        """`_walk` for plain greedy decoding, with one operation for all tokens."""
        paths, roots = [], []
        picks = likeliest(output.logits[:, : output.first_mask]).tolist()
        for row, tree, picked in zip(self.active, trees, picks, strict=True):
            path = [0]
            while (child := tree.child(path[-1], picked[path[-1]])) is not None:
                path.append(child)
            paths.append(path[: self.pickers[row].take_run([picked[token] for token in path])])
            roots.append(picked[paths[-1][-1]])
        return paths, roots

    def _logits(self, output: StepOutput, place: int, token: int) -> Tensor:
        logits, beta = output.logits[place], self.planner.options.beta
        if beta == 1:
            return logits[token]
        first_slot = output.first_mask + token * self.planner.block_size
        return beta * logits[token].float() + (1 - beta) * logits[first_slot].float()

    def _depths(self, uncached: int) -> list[int]:
        """Returns how many guesses in a line each row has room for, in its positions and in its `max_length`."""
        step, depths = self.step, []
        for row, cached in zip(self.active, step.cache.lengths, strict=True):
            picker, positions_left = self.owners[row][0], step.limit - 1 - cached - uncached
            if positions_left < 0 and not has_rotary_positions(step.model.backbone.config):
                raise ValueError(f"The text has outgrown the model's {step.limit} positions. Lower max_new_tokens.")
            tokens_left = (picker.criteria.max_length or step.limit) - picker.ids.shape[1]
            depths.append(max(0, min(positions_left, tokens_left - 1)))
        return depths

    def _drop_finished(self) -> bool:
        """Takes finished rows out of the step, and returns whether any are left."""
        for place, row in reversed(list(enumerate(self.active))):
            if not self.owners[row][0].writes(self.owners[row][1]):
                if self.keeps_cache:
                    entries = self.step.cache.row(place)
                    # Another row may take this one's place.
                    self.entries[row] = [entry.clone() for entry in entries] if len(self.active) > 1 else entries
                self.step.cache.drop(place)
                self.active[place] = self.active[-1]
                self.active.pop()
        return bool(self.active)
