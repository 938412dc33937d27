"""What all draft models have in common."""

import contextlib
import functools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..backbone.adapter import Backbone
from ..configuration_tidar import TiDARConfig
from ..drafting.block import Noise
from ..drafting.constants import DRAFT_SHARE
from ..drafting.costs import Costs
from ..drafting.plan import Likely
from ..model.drafter import Drafter
from ..model.parts import ModelParts
from ..runners.eval_mode import in_eval_mode
from ..runners.interface import Runner
from ..runners.measure import measure_costs
from ..runners.native.preparation import NativeRunners
from ..runners.native.runner import NativeRunner
from ..runners.native.weights.packed import is_packed
from ..runners.plain import PlainRunner

# It is warned of when its first guess has been right less often than this, after that many tries.
_HOPELESS_SHARE, _HOPELESS_TRIES = 0.08, 24


class DraftModel(ABC):
    """Another network that guesses for a model. Threads may share it.

    Attributes:
        title: What the user is told that it is.
        taps: The hidden states that it reads from the model, as in `ModelParts`.
        native: Makes its native runners.
    """

    title: str
    taps: tuple[int, ...] = ()

    def __init__(self) -> None:
        self.native = NativeRunners(only_guesses=True)
        self._costs: dict[tuple[object, ...], Costs] = {}
        self._tries = self._hits = 0

    @abstractmethod
    def attach(self, model: ModelParts, runner: Runner, weights: str | None, costs: Callable[[], Costs]) -> Runner:
        """Returns one of `model`'s runners, or a wrapper of it, for whose rows it guesses.

        That runner computes with these `weights`, and `costs` returns what its steps cost.
        """

    def prepare(self, model: ModelParts, runner: Runner, weights: str | None) -> Any:
        """Does the work that its first guess for an attached runner would."""
        return None

    def why_idle(self, model: ModelParts, runner_name: str, weights: str | None) -> str | None:
        """Returns why it makes no guesses for `model` on this runner with these `weights`, if it makes none."""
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

    def _runner(self, own: ModelParts, weights: str | None, may_be_native: bool = True) -> Runner:
        """Returns a runner for its own network: the native one with these `weights` if that can be."""
        if may_be_native:
            with contextlib.suppress(NotImplementedError):
                return self.native.new(own, weights)
        return PlainRunner(own)

    def _runner_with_costs(self, own: ModelParts, *choices: Any) -> tuple[Runner, Costs]:
        """Takes the arguments of `_runner`. The first call quantizes and measures."""
        runner, device = (new := functools.partial(self._runner, own, *choices))(), own.backbone.device
        key = runner.name, choices, device, torch.get_num_threads()
        if key not in self._costs:
            with in_eval_mode(own.whole):
                self._costs[key] = measure_costs(new, device, 4, 2.0)
        return runner, self._costs[key]


def bits_beside(model: ModelParts, runner: Runner, weights: str | None) -> str | None:
    """Returns the weights of a published drafter's body. Beside quantized ones, its time matters more."""
    return None if runner.name != "native" else "int4" if weights or is_packed(model.whole) else "int8"


def without_masks(stock: PreTrainedModel) -> ModelParts:
    """Returns a stock model as a runner takes it. That needs a drafter, though this one never gets a slot."""
    backbone = Backbone(stock)
    with torch.random.fork_rng([]):
        drafter = Drafter(backbone, TiDARConfig(block_size=1, draft_vocabulary=1))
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


def shortened(runner: Runner, row: int, count: int) -> int:
    """Takes the last `count` tokens out of a row's KV cache, and returns the row's number, which may be a new one."""
    if isinstance(runner, NativeRunner):
        runner.truncate(row, runner.length(row) - count)
    elif count:
        row, longer = runner.copy(row, runner.length(row) - count), row
        runner.close(longer)
    return row


def chances(likely: Likely, sharpness: float, noise: Noise | None, vocabulary: int) -> dict[int, float]:
    """Returns how likely the model is to pick each token: far more so for the draft's favourite than it claims."""
    if not (scores := {token: math.log(share) for token, share in likely if share > 0 and token < vocabulary}):
        return {}
    if noise:
        logs = torch.as_tensor(noise.uniforms)[list(scores)].neg().log1p().neg().log().tolist()
        scores = {token: scores[token] - noise.weight * log for token, log in zip(scores, logs, strict=True)}
    top = max(scores.values())
    weights = {token: math.exp(sharpness * (score - top)) for token, score in scores.items()}
    total = sum(weights.values()) / DRAFT_SHARE
    return {token: weight / total for token, weight in weights.items()}
