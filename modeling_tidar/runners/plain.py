"""The plain runner: any backbone, on its own layers. It is the reference for the other runners."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backbone.attention_masks import attention_masks
from ..backbone.chains import Chains
from ..backbone.positions import reset_dynamic_rope
from ..backbone.stock_cache import RecordingCache
from ..drafting.head import TensorHead
from ..drafting.plan import Limits, Plan, RowOutput, RowPlan, likely_tokens
from ..layout import tree_layout
from ..model.masked_decoder import MaskedDecoder
from ..model.parts import ModelParts
from .cache import KVCache
from .interface import Growth, Parked, Runner
from .spans import put_spans, rotary_positions, span_ends


@dataclass
class Batch:
    """Rows of a plan that go through the model together, each filled up to `tokens` tokens and `blocks` blocks.

    Attributes:
        rows: In the order of their cache rows, which lie side by side from `first` on.
        fresh: The keys and values of all slots, once the batch has run.
        chains: What its recurrent layers read, if there are any.
    """

    rows: list[RowPlan]
    first: int
    tokens: int
    blocks: int
    fresh: list[Tensor]
    chains: Chains | None = None
    taps: Tensor | None = None


@dataclass(eq=False)
class ParkedTensors(Parked):
    """A copy of a row's `kv`, since in the buffers it would be padded to the longest row. `kind` is the model's."""

    length: int
    kv: list[Tensor]
    kind: tuple[torch.device, torch.dtype]

    def bytes(self) -> int:
        return sum(part.nbytes for part in self.kv)


@contextlib.contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """Keeps SDPA from cuDNN, which PyTorch prefers on an H100 and which plans anew for each shape: here, each step.

    The switch serves the whole process, so only the thread that found it on puts it back.
    """
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if was_on:
            torch.backends.cuda.enable_cudnn_sdp(True)


class PlainRunner(Runner):
    """Runs a plan as padded batches through the backbone's modules, with their adapters and offloading.

    `precision` makes the context for each forward, such as the autocast that Trainer has left on the model.
    """

    name = "plain"

    def __init__(self, model: ModelParts, precision: Callable[[], Any] = contextlib.nullcontext) -> None:
        self.model, self.device, self._precision = model, model.backbone.device, precision
        self.limits = Limits.of(model, pads=True)
        recording = {"output_hidden_states": True} if model.taps else {}
        self._decoder, self._output_head = MaskedDecoder(model, **recording), model.backbone.head()
        self.head = TensorHead(model, self._output_head)
        self.cache = KVCache()
        # The rows of the last plan, and its batches.
        self._ran: list[int] = []
        self._batches: list[Batch] = []

    def open(self, kv: list[Tensor] | None = None) -> int:
        return self.cache.open(kv or ())

    def close(self, row: int) -> None:
        self._batches = []
        self.cache.close(row)

    def length(self, row: int) -> int:
        return self.cache.lengths[row]

    def read_kv(self, row: int) -> list[Tensor]:
        return self.cache.read(row)

    def append(self, row: int, kv: list[Tensor]) -> None:
        self.cache.append(row, kv)

    def truncate(self, row: int, length: int) -> None:
        self.cache.truncate(row, length)

    def has_room(self, rows: Sequence[Growth]) -> bool:
        return self.cache.has_room(len(rows), max(row.length for row in rows))

    def park(self, row: int) -> ParkedTensors:
        return ParkedTensors(self.length(row), self.read_kv(row), self._kind)

    def can_copy(self, parked: Parked) -> bool:
        return isinstance(parked, ParkedTensors) and parked.kind == self._kind

    def copy(self, parked: Parked, length: int) -> int:
        assert isinstance(parked, ParkedTensors)
        return self.open([part[:, :length] for part in parked.kv])

    @property
    def _kind(self) -> tuple[torch.device, torch.dtype]:
        return self.device, self.model.backbone.stock.dtype

    def run(self, plan: Plan) -> list[RowOutput]:
        self._ran, self._batches = [part.row for part in plan.rows], []
        outputs: dict[int, RowOutput] = {}
        for is_prefill in (False, True):  # In one batch, rows that decode would be padded to the length of a prompt.
            if parts := {part.row: part for part in plan.rows if (part.root > 0) == is_prefill}:
                rows = [parts[row] for row in self.cache.arrange(list(parts), first=len(outputs))]
                sizes = max(len(part.tokens) for part in rows), max(len(part.anchors) for part in rows)
                self._batches.append(batch := Batch(rows, len(outputs), *sizes, fresh=[]))
                with self._precision(), _without_cudnn_attention():
                    outputs |= self._outputs(batch, self._forward(batch))
        return [outputs[row] for row in self._ran]

    def keep(self, paths: list[list[int]]) -> None:
        by_row = dict(zip(self._ran, paths, strict=True))
        for batch in self._batches:
            self._keep(batch, [part.kept(by_row[part.row]) for part in batch.rows])
        self._batches = []

    def _keep(self, batch: Batch, kept: list[list[int]]) -> None:
        self.cache.add(batch.first, batch.fresh, kept)

    def _forward(self, batch: Batch) -> Tensor:
        """Returns the (rows, slots, width) hidden states of a batch, and fills in its `fresh` keys and values."""
        backbone, device, limits = self.model.backbone, self.device, self.limits
        lengths = [self.length(part.row) for part in batch.rows]
        padded, trees = [], []
        for part, length in zip(batch.rows, lengths, strict=True):
            # A spare token repeats the row's first, so that it cannot overflow where no real token does.
            spare, spare_blocks = batch.tokens - len(part.tokens), batch.blocks - len(part.anchors)
            padded.append(part.tokens + part.tokens[:1] * spare)
            trees.append((part.parents + [-1] * spare, part.anchors + [-1] * spare_blocks, length))
        ids = torch.tensor(padded, device=device)
        layout = tree_layout(trees, limits.block_size, limits.positions.drafting_limit, device)
        embeds = backbone.embed(ids)
        put_spans(batch.rows, embeds)
        for index, part in enumerate(batch.rows):
            if part.spans:
                embeds[index, len(part.tokens) :] = embeds[index, 0].clone()
        embeds = self.model.drafter.append_masks(embeds, batch.blocks)
        if rooted := [index for index, part in enumerate(batch.rows) if part.anchors[:1] == [-1]]:
            embeds[rooted, batch.tokens] = embeds[rooted, 0]

        indices = layout.slot_positions
        ends = span_ends(batch.rows, indices)
        longest, seen = max(lengths), None  # Plain text after an empty cache needs no attention mask.
        if longest or limits.is_recurrent or ends is not None or any(part.drafts for part in batch.rows):
            cached = torch.arange(longest, device=device) < torch.tensor(lengths, device=device)[:, None]
            seen = attention_masks(backbone.config, layout, embeds.dtype, cached, ends)
        rows = slice(batch.first, batch.first + len(batch.rows))
        cache = RecordingCache([buffer[rows, :, :longest] for buffer in self.cache.buffers] if longest else [])
        if limits.positions.rope_type == "dynamic":
            reset_dynamic_rope(backbone.decoder, device)
        positions = rotary_positions(batch.rows, indices, limits.axes)
        output: Any = self._decoder(embeds, batch.tokens, positions, seen, cache, ids, batch.chains)
        taps = [output.hidden_states[tap].to(device) for tap in self.model.taps]
        batch.fresh, batch.taps = cache.fresh, torch.cat(taps, -1) if taps else None
        return output[0]

    def _outputs(self, batch: Batch, hidden: Tensor) -> dict[int, RowOutput]:
        """Computes the logits of each row's tree and masks in one product, and returns the output of each row."""
        size, pieces = self.limits.block_size, list[Tensor]()
        for part, slots in zip(batch.rows, hidden, strict=True):
            pieces += slots[part.root : len(part.tokens)], slots[batch.tokens :][: len(part.anchors) * size]
        counts, wanted = list(map(len, pieces)), torch.cat(pieces)
        states, logits = wanted.split(counts), self._output_head(wanted[None])[0].split(counts)
        sums = hidden.sum((1, 2), dtype=torch.float32).tolist()  # A sum is finite only if each of its terms is.
        return {
            part.row: RowOutput(
                logits=logits[2 * index],
                states=states[2 * index],
                mask_states=states[2 * index + 1].unflatten(0, (len(part.anchors), size)),
                is_finite=math.isfinite(sums[index]),
                mask_logits=logits[2 * index + 1].unflatten(0, (len(part.anchors), size)),
                likely=likely_tokens(logits[2 * index], part.likely),
                taps=None if batch.taps is None else batch.taps[index, : len(part.tokens)],
            )
            for index, part in enumerate(batch.rows)
        }
