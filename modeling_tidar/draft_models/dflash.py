"""DFlash and DSpark: a few layers that guess a whole block at once, from some of the model's hidden states."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ..backbone.attention_masks import additive
from ..backbone.stock_cache import RecordingCache
from ..checkpoints.downloads import revision_and_subfolder
from ..checkpoints.resolving import read_config_dict
from ..checkpoints.tensor_files import TensorFiles
from ..drafting.constants import DRAFT_CANDIDATES
from ..drafting.plan import Embedded, Likely, Plan, likely_tokens
from ..drafting.proposer import Draft, Proposer
from ..drafting.tree import Guess, Tree
from ..internals import CACHE
from ..model.parts import ModelParts
from ..runners.plain import Batch, PlainRunner
from ..runners.spans import put_spans
from .base import DraftModel, Network, Target, draft_precision, follow, without_masks
from .dflash_format import DFlashFormat
from .dflash_module import DFlashModule
from .tap_proposer import TapProposer, TapRow


@contextlib.contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"The drafter {name!r} {error}.") from None


def check_dflash(source: dict[str, str], target: PreTrainedConfig, **hub: Any) -> tuple[DFlashModule, TensorFiles]:
    """Returns a drafter without its weights, and their files. Only its config and their header are downloaded.

    Raises `ValueError` for one that is not known, or does not fit a model with the config `target`.
    """
    name, hub = source["name"], hub | revision_and_subfolder(source)
    settings = read_config_dict(name, **hub)
    with _about(name):
        (format := DFlashFormat.of(settings)).check_target(target)
    shapes = (files := TensorFiles(name, **hub)).shapes()
    with _about(name):
        return DFlashModule(format, target.vocab_size, shapes), files


class DFlash(DraftModel):
    title = "the published drafter"

    def __init__(self, module: DFlashModule) -> None:
        super().__init__()
        self.module = module
        self.taps = module.format.taps
        self._parts = without_masks(module.body)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module,)

    @classmethod
    def load(cls, source: dict[str, str], model: ModelParts, **hub: Any) -> Self:
        module, files = check_dflash(source, model.backbone.config, **hub)
        module.load(files, model.backbone)
        follow(module, model.backbone.embeddings.weight)
        return cls(module)

    def network(self, target: Target) -> Network:
        for part in (self.module, self._parts.drafter):
            follow(part, target.model.backbone.embeddings.weight)
        return Network(self._parts, draft_precision(target), target.can_quantize, _BlockRunner)

    def proposer(self, target: Target) -> Proposer:
        return DFlashProposer(self, target)


class _BlockRunner(PlainRunner):
    """The reference runner of the drafter's body. A row's slots are one block, and in most layers see ahead."""

    def _forward(self, batch: Batch) -> Tensor:
        body: Any = self.model.backbone.stock
        hidden = body.lm_head.weight.new_zeros(len(batch.rows), batch.tokens, body.config.hidden_size)
        put_spans(batch.rows, hidden)
        lengths = torch.tensor([self.length(part.row) for part in batch.rows], device=self.device)[:, None]
        counts = torch.tensor([len(part.tokens) for part in batch.rows], device=self.device)[:, None]
        longest = int(lengths.max())
        cached = torch.arange(longest, device=self.device).expand(len(lengths), -1)
        slots = torch.arange(batch.tokens, device=self.device)
        is_real = torch.cat([cached < lengths, slots < counts], 1)[:, None]
        distances = (lengths + slots)[:, :, None] - torch.cat([cached, lengths + slots], 1)[:, None]
        rows = slice(batch.first, batch.first + len(batch.rows))
        cache = RecordingCache([buffer[rows, :, :longest] for buffer in self.cache.buffers] if longest else [])
        angles = body.model.rotary_emb(hidden, lengths + slots)
        for layer in body.model.layers:
            seen = is_real & (distances.abs() < (layer.self_attn.sliding_window or longest + batch.tokens))
            if not layer.self_attn.sees_ahead:
                seen &= distances >= 0
            mask = additive(seen, hidden.dtype)[:, None]
            hidden = layer(hidden, attention_mask=mask, position_embeddings=angles, **{CACHE: cache})
        batch.fresh = cache.fresh
        return body.model.norm(hidden)


class _Row(TapRow):
    """The drafter's view of a row.

    Attributes:
        states: (guesses, width) The hidden states of this step's block.
        logits: (guesses, vocabulary) Their logits.
        memories: What DSpark's head remembers of the line to each guess.
    """

    states: Tensor
    logits: Tensor

    def __init__(self, skipped: int) -> None:
        super().__init__(skipped)
        self.memories: dict[Guess | None, Tensor] = {}


class DFlashProposer(TapProposer[_Row]):
    """Runs one block for each row, all in one forward."""

    def __init__(self, drafter: DFlash, target: Target) -> None:
        self._module = drafter.module
        self._unused_slots = 0 if drafter.module.format.is_shifted else 1  # The root's slot may predict nothing.
        super().__init__(drafter, target, drafter.module.format.block_size - self._unused_slots)

    def new_row(self, skipped: int) -> _Row:
        return _Row(skipped)

    def catch_up(self, state: _Row) -> None:
        if not state.taps:
            return
        runner, _, products = self.target.network
        if state.number is None:
            state.number = runner.open()
        runner.append(state.number, self._module.entries(torch.stack(state.taps), state.length, products))
        state.length += len(state.taps)
        state.tokens, state.taps = [], []

    def seconds_for(self, depth: int, context: int, rows: int) -> float:
        slots = rows * (self._unused_slots + depth)
        return self.target.network.costs(slots, rows * context, slots * context)

    def run_blocks(self, drafts: Sequence[Draft]) -> None:
        """Fills in the `states` and the `logits` of each draft's row, as far as its `depth`."""
        runner, plan = self.target.network.runner, Plan()
        for draft in drafts:
            state = self.states[draft.row]
            self.catch_up(state)
            if state.number is None:
                state.number = runner.open()
            embeds = self._module.block(draft.root.token, self._unused_slots + state.depth)
            plan.add(state.number, Tree.chain([0] * state.depth), [0] * self._unused_slots, [Embedded(0, embeds)])
        for draft, output in zip(drafts, runner.run(plan), strict=True):
            self.states[draft.row].states = output.states
            self.states[draft.row].logits = output.logits
        runner.keep([[] for _ in drafts])

    def logits_after(self, draft: Draft) -> Tensor:
        """Returns a line of logits for each guess in the level or, without DSpark's head, one for all."""
        state, head = self.states[draft.row], self._module.markov_head
        if head is None:
            return state.logits[draft.depth, None]
        if not draft.depth:
            state.memories = {None: head.markov_w1.weight.new_zeros(head.markov_w1.embedding_dim)}
        tokens = torch.tensor([guess.token for guess in draft.level], device=state.logits.device)
        before = torch.stack([state.memories[guess.parent] for guess in draft.level])
        inputs, memories = head(tokens, state.states[draft.depth], before)
        state.memories.update(zip(draft.level, memories, strict=True))
        return state.logits[draft.depth] + self.target.network.products((head.markov_w2,))(inputs)

    def likely_after(self, drafts: Sequence[Draft]) -> list[list[Likely]]:
        if not drafts[0].depth:
            self.run_blocks(drafts)
        return list(map(self._likely, drafts))

    def _likely(self, draft: Draft) -> list[Likely]:
        lines = likely_tokens(self.logits_after(draft), DRAFT_CANDIDATES)
        if (offsets := self._module.d2t) is not None:
            lines = [[(max(0, token + int(offsets[token])), share) for token, share in line] for line in lines]
        return lines * (len(draft.level) // len(lines))
