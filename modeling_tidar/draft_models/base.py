"""What all draft models have in common."""

import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..backbone.adapter import Backbone
from ..configuration_tidar import TiDARConfig
from ..drafting.costs import Costs
from ..drafting.proposer import Proposer
from ..model.drafter import Drafter
from ..model.parts import ModelParts
from ..runners.interface import Runner
from ..runners.plain import PlainRunner

# From layers that share their input, to what computes their outputs side by side.
Products = Callable[[tuple[nn.Module, ...]], Callable[[Tensor], Tensor]]
# It is warned of when its first guess has been right less often than this, after that many tries.
_HOPELESS_SHARE, _HOPELESS_TRIES = 0.08, 24


def plain_products(layers: tuple[nn.Module, ...]) -> Callable[[Tensor], Tensor]:
    return lambda inputs: torch.cat([layer(inputs.to(layer.get_parameter("weight"))) for layer in layers], -1)


class Network(NamedTuple):
    """What a draft model asks the runtime to compute for it.

    Attributes:
        parts: Its layers, as a model.
        weights: "int8" or "int4" to have them quantized, where that can be.
        is_tuned: Whether to take the fastest runner that they can have.
        reference_runner: Makes the runner that they get otherwise.
    """

    parts: ModelParts
    weights: str | None
    is_tuned: bool = True
    reference_runner: Callable[[ModelParts], Runner] = PlainRunner


class PreparedNetwork(NamedTuple):
    """A runner for a `Network`, what its steps cost, and the fastest way to compute other small layers beside it."""

    runner: Runner
    costs: Costs
    products: Products


@dataclass
class Target:
    """The model that a draft model guesses for, in one engine.

    Attributes:
        model: Its parts.
        runner: The engine's.
        costs: Returns what that runner's steps cost.
        weights: "int8" or "int4" if it computes with quantized weights.
        has_originals: Whether the model holds weights that are not quantized.
        can_quantize: Whether its runner is of the kind that takes quantized weights.
        free_memory: Returns the bytes that are free beside the weights that the model reads.
        prepare_network: Returns the draft model's own network, prepared.
    """

    model: ModelParts
    runner: Runner
    costs: Callable[[], Costs]
    weights: str | None
    has_originals: bool
    can_quantize: bool
    free_memory: Callable[[], int]
    prepare_network: Callable[["Target"], PreparedNetwork]

    @functools.cached_property
    def network(self) -> PreparedNetwork:
        """It is prepared when it is first needed, which is after the first token."""
        return self.prepare_network(self)


class DraftModel(ABC):
    """Another network that guesses for a model. Threads may share it.

    Attributes:
        title: What the user is told that it is.
        taps: The hidden states that it reads from the model, as in `ModelParts`.
    """

    title: str
    taps: tuple[int, ...] = ()

    def __init__(self) -> None:
        self._tries = 0
        self._hits = 0

    @abstractmethod
    def proposer(self, target: Target) -> Proposer | None:
        """Returns what guesses for the rows of one engine, unless it is idle there."""

    def network(self, target: Target) -> Network | None:
        """Returns its own network, if it has one."""
        return None

    def prepare(self, target: Target) -> None:
        """Does the work that its first guess would."""
        if self.proposer(target) is not None and self.network(target) is not None:
            target.network  # noqa: B018

    def why_idle(self, target: Target) -> str | None:
        """Returns why it makes no guesses for a target, if it makes none."""
        return None

    def note(self, is_right: bool) -> None:
        """Counts a first guess, and warns once if those are almost never right."""
        self._tries, self._hits = self._tries + 1, self._hits + is_right
        if self._tries == _HOPELESS_TRIES and self._hits < _HOPELESS_SHARE * self._tries:
            warnings.warn(
                f"The first guess of {self.title} was right {self._hits} times in {self._tries}. The text stays exact. "
                "It may have been made for another model, or in a way that TiDAR does not know.",
                stacklevel=1,
            )


def draft_precision(target: Target) -> str | None:
    """Returns the weights of a published drafter's body. Beside quantized ones, its time matters more."""
    if not target.can_quantize:
        return None
    return "int4" if target.weights else "int8"


def without_masks(stock: PreTrainedModel, draft_vocabulary: int = 1, **head_settings: Any) -> ModelParts:
    """Returns a stock model as a runner takes it. That needs a drafter, though this one's masks never get a slot."""
    backbone = Backbone(stock)
    config = TiDARConfig(block_size=1, draft_vocabulary=min(draft_vocabulary, backbone.vocabulary), **head_settings)
    with torch.random.fork_rng([]):
        drafter = Drafter(backbone, config)
    return ModelParts(stock, backbone, drafter.to(backbone.device, stock.dtype).eval())


def with_output_layer(stock: Any, weight: nn.Parameter) -> Any:
    """Gives a model that reads only embeddings its output layer. That also stands in for its table of those."""
    tokens, width = weight.shape
    stock.lm_head = nn.Linear(width, tokens, bias=False, device="meta")
    stock.model.embed_tokens = nn.Embedding(tokens, width, device="meta")
    stock.lm_head.weight = stock.model.embed_tokens.weight = weight
    stock.config.vocab_size = tokens
    return stock.eval()


def follow(module: nn.Module, like: Tensor) -> None:
    """Gives a module the device and the dtype of a weight. Its rotary frequencies stay in float32."""
    if any((weight.device, weight.dtype) != (like.device, like.dtype) for weight in module.parameters()):
        for weight in module.to(like.device).parameters():
            weight.data = weight.data.to(like.dtype)
