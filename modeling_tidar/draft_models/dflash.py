"""DFlash and DSpark: a few layers that guess a whole block at once, from some of the model's hidden states."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..backbone.adapter import Backbone
from ..backbone.attention_masks import additive
from ..backbone.stock_cache import RecordingCache
from ..checkpoints.downloads import revision_and_subfolder
from ..checkpoints.resolving import read_config_dict
from ..checkpoints.tensor_files import TensorFiles
from ..drafting.constants import DRAFT_CANDIDATES
from ..drafting.costs import Costs
from ..drafting.plan import Likely, Plan, likely_tokens
from ..drafting.source import Foresight
from ..drafting.tree import Guess, Tree
from ..engine.row import Row
from ..internals import CACHE
from ..model.parts import ModelParts
from ..runners.interface import Runner
from ..runners.native.products import NativeProducts
from ..runners.native.runner import NativeRunner
from .base import DraftModel, bits_beside, follow, without_masks
from .dflash_format import DFlashFormat
from .dflash_module import DFlashModule, Products
from .following import MOST_WAITING, Context, FollowedRunner
from .line_source import LineSource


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
        self.module, self.taps, self._parts = module, module.format.taps, without_masks(module.body)
        self._products = NativeProducts()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module,)

    @classmethod
    def load(cls, source: dict[str, str], model: ModelParts, **hub: Any) -> Self:
        module, files = check_dflash(source, model.backbone.config, **hub)
        module.load(files, model.backbone)
        follow(module, model.backbone.embeddings.weight)
        return cls(module)

    def attach(self, model: ModelParts, runner: Runner, weights: str | None, costs: Callable[[], Costs]) -> Runner:
        prepared = functools.cache(functools.partial(self.prepare, model, runner, weights))
        followed = FollowedRunner(runner, lambda: _Context(self.module, prepared))
        followed.new_source = lambda verifier, *more: _Source(self, prepared()[1], verifier, *more)
        return followed

    def prepare(self, model: ModelParts, runner: Runner, weights: str | None) -> tuple[Runner, Costs, Products]:
        for part in (self.module, self._parts.drafter):
            follow(part, model.backbone.embeddings.weight)
        own, costs = self._runner_with_costs(
            self._parts, bits := bits_beside(model, runner, weights), runner.name == "native"
        )
        return own, costs, self._products.for_thread(bits and "int8") if own.name == "native" else _plain_products


def _plain_products(layers: tuple[nn.Module, ...]) -> Callable[[Tensor], Tensor]:
    return lambda inputs: torch.cat([layer(inputs.to(layer.get_parameter("weight"))) for layer in layers], -1)


class _Context(Context):
    """The drafter's KV cache: a row of its native runner, or else tensors. `prepared` is `DFlash.prepare`."""

    def __init__(self, module: DFlashModule, prepared: Callable[[], tuple[Runner, Costs, Products]]) -> None:
        self._module, self._prepared = module, prepared
        self._waiting: list[Tensor] = []
        self._kv: list[Tensor] = []
        self._row: int | None = None
        self._length = 0

    @property
    def products(self) -> Products:
        return self._prepared()[2]

    def add(self, tokens: list[int], taps: Tensor) -> None:
        self._waiting.append(taps)
        if sum(map(len, self._waiting)) >= MOST_WAITING:
            self._catch_up()

    def _catch_up(self) -> None:
        if not self._waiting:
            return
        runner, taps = self._prepared()[0], torch.cat(self._waiting)
        kv = self._module.entries(taps, self._length, self.products)
        if isinstance(runner, NativeRunner):
            self._row = runner.open() if self._row is None else self._row
            runner.append(self._row, kv)
        else:
            self._kv = [torch.cat(pair, 1) for pair in zip(self._kv, kv, strict=True)] if self._kv else kv
        self._waiting, self._length = [], self._length + len(taps)

    def prefix(self, length: int) -> Self:
        self._catch_up()
        twin = copy.copy(self)
        twin._waiting, twin._kv, twin._length = [], [part[:, :length] for part in self._kv], length
        twin._row = None if self._row is None else self._prepared()[0].copy(self._row, length)
        return twin

    def size(self) -> int:
        tensors = sum(part.nbytes for part in self._kv + self._waiting)
        return tensors if self._row is None else tensors + self._prepared()[0].park(self._row)

    def close(self) -> None:
        if self._row is not None:
            self._prepared()[0].close(self._row)

    def guess(self, root: int, count: int) -> tuple[Tensor, Tensor]:
        """Runs a block, and returns the states and the logits of the slots that make its `count` guesses."""
        self._catch_up()
        first = int(not self._module.format.is_shifted)
        embeds = self._module.block(root, first + count)
        if self._row is None:
            return self._guess_plainly(embeds, first)
        chain = Tree([Guess(0)] * count, list(range(-1, count - 1)), [])
        (output,) = self._prepared()[0].run(Plan().add(self._row, chain, [0] * first, embeds))
        return output.states, output.logits

    def _guess_plainly(self, embeds: Tensor, first: int) -> tuple[Tensor, Tensor]:
        body, length = self._module.body, self._length
        keys = torch.arange(length + len(embeds), device=embeds.device)
        distances, hidden = keys[length:, None] - keys, embeds[None]
        cache = RecordingCache([part[None] for part in self._kv])
        angles = body.model.rotary_emb(hidden, keys[None, length:])
        for layer in body.model.layers:
            seen = distances.abs() < (layer.self_attn.sliding_window or len(keys))
            mask = additive(seen if layer.self_attn.sees_ahead else seen & (distances >= 0), hidden.dtype)
            hidden = layer(hidden, attention_mask=mask[None, None], position_embeddings=angles, **{CACHE: cache})
        states = body.model.norm(hidden[0, first:])
        return states, Backbone(body).head()(states)


class _Source(LineSource):
    def __init__(self, draft: DFlash, costs: Costs, verifier: Any, row: Row, foresight: Foresight) -> None:
        self._module, self._costs, self._contexts = draft.module, costs, verifier.contexts
        self._first = int(not draft.module.format.is_shifted)
        super().__init__(draft, draft.module.format.block_size - self._first, verifier.limits, row, foresight)
        self._memories: dict[Guess | None, Tensor] = {}

    def seconds_for(self, depth: int) -> float:
        return self._costs(self._first + depth, self.row.length, (self._first + depth) * self.row.length)

    def logits_after(self, level: list[Guess], depth: int) -> Tensor:
        """Returns a line of logits for each guess of a level or, without DSpark's head, one for all."""
        context, head = self._contexts[self.row.number], self._module.markov_head
        if not depth:
            self._states, self._logits = context.guess(level[0].token, self.depth)
        if head is None:
            return self._logits[depth, None]
        if not depth:
            self._memories = {level[0].parent: head.markov_w1.weight.new_zeros(head.markov_w1.embedding_dim)}
        tokens = torch.tensor([guess.token for guess in level], device=self._logits.device)
        inputs, memories = head(tokens, self._states[depth], torch.stack([self._memories[at.parent] for at in level]))
        self._memories.update(zip(level, memories, strict=True))
        return self._logits[depth] + context.products((head.markov_w2,))(inputs)

    def likely_after(self, level: list[Guess], depth: int) -> list[Likely]:
        lines = likely_tokens(self.logits_after(level, depth), DRAFT_CANDIDATES)
        if (offsets := self._module.d2t) is not None:
            lines = [[(max(0, token + int(offsets[token])), share) for token, share in line] for line in lines]
        return lines * (len(level) // len(lines))
