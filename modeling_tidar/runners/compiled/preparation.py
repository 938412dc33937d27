"""Compiles a model for the compiled runner, checks the result, and keeps it up to date."""

import copy
import functools
import itertools
import threading
import weakref

import torch
from torch import Tensor

from ...drafting.plan import Plan
from ...drafting.tree import Guess, Tree
from ...model.parts import ModelParts
from ..eval_mode import in_eval_mode
from ..interface import Runner
from ..measure import measure_costs
from ..plain import PlainRunner
from ..probe import differ
from ..watch import Watch
from .cache import PagedCache
from .decoder import CompiledDecoder, compiled_decode
from .graphs import Graphs
from .runner import CompiledRunner, Workspace


def _two_steps(runner: Runner, vocabulary: int) -> tuple[list[Tensor], list[Tensor]]:
    """Returns their logits and the keys. The first has no block, so that a NaN of the drafter hides no difference."""
    guesses, row = [Guess(token % vocabulary) for token in (5, 6, 7)], runner.open()
    (first,) = runner.run(Plan().add(row, Tree(guesses, [-1, 0, 0], [])))
    runner.keep([[0, 2]])
    (second,) = runner.run(Plan().add(row, Tree(guesses, [-1, 0, 0], [1]), needs_mask_logits=True))
    assert second.mask_logits is not None
    return [first.logits, torch.cat([second.logits, second.mask_logits[0]])], runner.read_kv(row)[::2]


def _assumptions(model: ModelParts) -> object:
    """Returns what the compiled code takes for granted, besides the attributes of modules."""
    tensors = itertools.chain(model.whole.parameters(), model.whole.buffers())
    return copy.deepcopy(vars(model.backbone.config)), [(each.shape, each.stride(), each.dtype) for each in tensors]


def _kind(model: ModelParts) -> object:
    """Returns what the measured costs depend on."""
    return model.backbone.device, model.backbone.stock.dtype, model.backbone.output_layer.weight.shape


def _give_back(idle: list[Workspace], workspace: Workspace) -> None:
    workspace.cache.clear(frees=workspace.graphs is None)  # Graphs hold the addresses of its buffers.
    idle.append(workspace)


class CompiledRunners:
    """Compiles a model's decoder, and then makes its runners. Raises `RuntimeError` or `OSError` if it cannot.

    Attributes:
        costs: What their steps cost.
    """

    graphs_on = ("cuda",)

    def __init__(self, model: ModelParts) -> None:
        self._kind, self._lock = _kind(model), threading.Lock()
        self._compile(model)
        self.costs = measure_costs(functools.partial(self._runner, model), model.backbone.device, repeats=12)
        del self._idle[:-1]

    def new(self, model: ModelParts, reset: bool = False) -> Runner:
        """Returns a runner without rows. Raises `NotImplementedError` if the model can no longer have one.

        `reset` first frees the memory that earlier runners have left.
        """
        with self._lock, torch.inference_mode(False), torch.no_grad():
            is_compiled = self._assumptions is not None and self._watch.has_same_modules()
            if reset or not (is_compiled and self._watch.has_same_weights(model)):
                with in_eval_mode(model.whole):
                    self._follow_changes(model, reset)
            for cast, weight in itertools.chain(*(projection.casts for projection in self._decoder.projections)):
                cast.copy_(weight)  # On a GPU that is cheaper than finding out whether the weight has changed.
            return self._runner(model)

    def _follow_changes(self, model: ModelParts, reset: bool) -> None:
        if _kind(model) != self._kind:
            raise NotImplementedError("the model's shape, dtype or device has changed")
        if not self._watch.has_same_modules() or _assumptions(model) != self._assumptions:
            try:
                self._compile(model)
            except (OSError, RuntimeError) as error:
                raise NotImplementedError(str(error).strip().splitlines()[0]) from error
        elif reset or not self._watch.has_same_weights(model):
            self._load(model)

    def _load(self, model: ModelParts) -> None:
        """Renews the copies of weights, and drops the graphs, which hold the addresses of the others."""
        self._idle: list[Workspace] = []
        self._watch = Watch(model, hashed=self._decoder.load())

    @torch.inference_mode(False)
    @torch.no_grad()
    def _compile(self, model: ModelParts) -> None:
        """Builds the decoder, and compares it with the plain runner before and after compiling."""
        self._assumptions: object = None  # If this is interrupted, the next call starts again.
        self._decoder, vocabulary = CompiledDecoder(model), model.backbone.config.vocab_size
        with torch.autocast(model.backbone.device.type, enabled=False):
            expected, self._keys = _two_steps(PlainRunner(model), vocabulary)
        self._load(model)

        def check(runner: Runner) -> None:
            if any(map(differ, _two_steps(runner, vocabulary)[0], expected)):
                raise NotImplementedError("its compiled step gives other logits")

        uncompiled = Workspace(self._decoder.new_view(), PagedCache(self._keys), None)
        try:
            check(CompiledRunner(model, self._decoder.head_for(model), uncompiled))
        except (IndexError, TypeError, ValueError) as error:
            raise NotImplementedError(f"its layers do not take a paged KV cache ({error})") from error
        self._decode = compiled_decode()
        check(self._runner(model))
        self._assumptions = _assumptions(model)

    def _runner(self, model: ModelParts) -> Runner:
        """Returns a runner with an idle workspace or a new one, which is idle again once the runner is freed."""
        if self._idle:
            workspace = self._idle.pop()
        else:
            graphs = Graphs(device) if (device := model.backbone.device).type in self.graphs_on else None
            workspace = Workspace(self._decoder.new_view(self._decode), PagedCache(self._keys), graphs)
        runner = CompiledRunner(model, self._decoder.head_for(model), workspace)
        weakref.finalize(runner, _give_back, self._idle, workspace).atexit = False
        return runner
