"""The multi-token prediction head in the files of Qwen3.5, GLM-4.5 and others, which Transformers leaves out.

It is one more layer of the model's own kind. Its input for a position is made of the token there, and of the model's
last hidden state before it. To guess further, its own last hidden state stands in for the model's.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..checkpoints.downloads import revision_and_subfolder
from ..checkpoints.tensor_files import TensorFiles
from ..drafting.constants import DRAFT_CANDIDATES, DRAFT_LEAST_CHANCE, MTP_REACH
from ..drafting.costs import Costs
from ..drafting.plan import Likely, Plan, RowOutput
from ..drafting.source import Foresight
from ..drafting.tree import Guess, Tree
from ..engine.row import Row
from ..model.parts import ModelParts
from ..runners.interface import Runner
from .base import DraftModel, bits_beside, follow, shortened, with_output_layer, without_masks
from .following import MOST_WAITING, Context, FollowedRunner
from .line_source import LineSource

_COUNTS = "mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers"
# By where a file has the head's layer: the start of each tensor's name there, and what it becomes. None drops it.
_QWEN = {"mtp.layers.0.": "model.layers.0.", "mtp.layers.": None, "mtp.norm.": "model.norm.", "mtp.fc.": "join."}
_QWEN |= {"mtp.pre_fc_norm_embedding.": "token_norm.", "mtp.pre_fc_norm_hidden.": "state_norm."}
_GLM = {"enorm.": "token_norm.", "hnorm.": "state_norm.", "eh_proj.": "join.", "shared_head.norm.": "model.norm."}
_GLM |= {"shared_head.head.": None, "embed_tokens.": None, "": "model.layers.0."}  # type: ignore[dict-item]
_OWN = "join.weight", "token_norm.weight", "state_norm.weight"


def may_have_mtp(settings: dict[str, Any]) -> bool:
    """Whether a config counts such a head, or is of a family that has one by default. Its files may still lack it."""
    return any(map(settings.get, _COUNTS)) or settings.get("model_type", "").startswith(("qwen3_5", "qwen3_next"))


def find_mtp(source: dict[str, str], layers: int, **hub: Any) -> tuple[TensorFiles, dict[str, str]]:
    """Returns the files of a model with so many `layers`, and our name for each tensor of its head, if it has one."""
    files, last = TensorFiles(source["name"], **hub | revision_and_subfolder(source)), f"model.layers.{layers}."
    starts = _QWEN | {last + start: own for start, own in _GLM.items()}
    names = {}
    for name in files.shapes(("mtp.", last)):
        if (start := next(filter(name.startswith, starts), None)) is None:
            raise ValueError(f"The MTP head of {source['name']!r} has the tensor {name!r}, which TiDAR does not know.")
        if (own := starts[start]) is not None:
            names[name] = own + name.removeprefix(start)
    for name in sorted({*_OWN} - {*names.values()}) if names else ():
        raise ValueError(f"The MTP head of {source['name']!r} lacks the tensor {name!r}.")
    return files, names


class MtpModule(nn.Module):
    """The head's weights. `body` is its layer and its last norm, as a stock model that reads embeddings."""

    def __init__(self, stock: Any, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        config, width = copy.deepcopy(stock.config), stock.config.hidden_size
        one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "first_k_dense_replace": 0}
        one_layer |= {"mlp_only_layers": [], "mlp_layer_types": ["sparse"], "pad_token_id": None, "vocab_size": 1}
        config.update({name: value for name, value in one_layer.items() if hasattr(config, name)})
        config.tie_word_embeddings = False
        weights = {name: torch.zeros(1, width) for name in ("model.embed_tokens.weight", "lm_head.weight")}
        weights |= {name: tensor for name, tensor in tensors.items() if name.startswith("model.")}
        # Transformers knows how each family's files differ from its modules, as by having the experts one by one.
        loading = {"config": config, "state_dict": weights, "dtype": stock.dtype, "output_loading_info": True}
        body, report = type(stock).from_pretrained(None, ignore_mismatched_sizes=True, **loading)
        self.token_norm, self.state_norm = copy.deepcopy(body.model.norm), copy.deepcopy(body.model.norm)
        self.join = nn.Linear(2 * width, width, bias=False, device="meta")
        rest = {name: tensor for name, tensor in tensors.items() if name not in weights}
        shapes = {name: weight.shape for name, weight in self.state_dict().items()}
        wrong = [name for name, tensor in rest.items() if tensor.shape != shapes.get(name, tensor.shape)]
        for name in sorted([*wrong, *(name for name, *_ in report["mismatched_keys"])]):
            raise ValueError(f"The MTP head has the tensor {name!r} in another shape than the model's layers have.")
        missing, unknown = self.load_state_dict(rest, strict=False, assign=True)
        for name in sorted({*unknown, *report["unexpected_keys"]}):
            raise ValueError(f"The MTP head has the tensor {name!r}, which TiDAR does not know.")
        for name in sorted({*missing, *report["missing_keys"]}):
            raise ValueError(f"The MTP head lacks the tensor {name!r}.")
        self.body = body
        self.requires_grad_(False).eval()
        with_output_layer(body, stock.get_output_embeddings().weight)
        self.embeddings = stock.get_input_embeddings().weight

    def forward(self, tokens: list[int], states: Tensor) -> Tensor:
        """Returns the body's embeddings for tokens that follow these (tokens, width) last hidden states."""
        embeds = self.embeddings[tokens]
        return self.join(torch.cat([self.token_norm(embeds), self.state_norm(states.to(embeds))], -1))


class Mtp(DraftModel):
    title = "the model's MTP head"

    def __init__(self, module: MtpModule, layers: int) -> None:
        super().__init__()
        self.module, self.taps, self._parts = module, (layers,), without_masks(module.body)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, *self.taps)

    @classmethod
    def load(cls, source: dict[str, str], model: ModelParts, **hub: Any) -> Self:
        files, names = find_mtp(source, layers := model.backbone.config.num_hidden_layers, **hub)
        module = MtpModule(model.backbone.stock, {names[name]: tensor for name, tensor in files.read(names).items()})
        follow(module, model.backbone.embeddings.weight)
        return cls(module, layers)

    def attach(self, model: ModelParts, runner: Runner, weights: str | None, costs: Callable[[], Costs]) -> Runner:
        prepared = functools.cache(functools.partial(self.prepare, model, runner, weights))
        followed = FollowedRunner(runner, lambda: _Context(self.module, prepared))
        followed.new_source = lambda verifier, *more: _Source(self, prepared()[1], verifier, *more)
        return followed

    def prepare(self, model: ModelParts, runner: Runner, weights: str | None) -> tuple[Runner, Costs]:
        for part in (self.module, self._parts.drafter):
            follow(part, model.backbone.embeddings.weight)
        return self._runner_with_costs(self._parts, bits_beside(model, runner, weights), runner.name == "native")


class _Context(Context):
    """A row of the head's runner. The entry for a state needs the token after it, so the last state always waits."""

    def __init__(self, module: MtpModule, prepared: Callable[[], tuple[Runner, Costs]]) -> None:
        self._module, self._prepared = module, prepared
        self._row: int | None = None
        self._tokens: list[int] = []
        self._states: list[Tensor] = []  # Those of `_tokens`, which have no entries yet.

    def add(self, tokens: list[int], taps: Tensor) -> None:
        self._tokens += tokens
        self._states += taps
        if len(self._tokens) >= MOST_WAITING:
            self._catch_up()

    def _catch_up(self) -> None:
        if len(self._tokens) > 1:
            self.run(Tree([Guess(0)], [-1], []), self.last_state[None])

    @property
    def last_state(self) -> Tensor:
        return self._states[-1]

    def run(self, tree: Tree, states: Tensor) -> RowOutput:
        """Runs the head on what is waiting, and on a tree whose tokens follow `states`. It keeps none of the tree."""
        runner, waiting = self._prepared()[0], len(self._tokens) - 1
        self._row = runner.open() if self._row is None else self._row
        tokens = self._tokens[1:] + [guess.token for guess in tree.guesses]
        embeds = self._module(tokens, torch.stack([*self._states[:-1], *states.to(self.last_state)]))
        (output,) = runner.run(Plan().add(self._row, tree, tokens[:waiting], embeds, likely=DRAFT_CANDIDATES))
        runner.keep([[0] if waiting else []])
        self._row = shortened(runner, self._row, min(1, waiting))
        self._tokens, self._states = self._tokens[-1:], [self.last_state.clone()]
        return output

    def prefix(self, length: int) -> Self:
        """If the copy goes on with another token, its last entry stays that of the original. It only guesses."""
        self._catch_up()
        runner, twin = self._prepared()[0], copy.copy(self)
        held = 0 if self._row is None else runner.length(self._row)
        twin._row = None if self._row is None else runner.copy(self._row, min(length, held))
        twin._tokens, twin._states = (own[: max(0, length - held)] for own in (self._tokens, self._states))  # type: ignore[assignment]
        return twin

    def size(self) -> int:
        self._catch_up()
        runner = self._prepared()[0]
        return 0 if self._row is None else sum(part.nbytes for part in runner.read_kv(self._row))

    def close(self) -> None:
        if self._row is not None:
            self._prepared()[0].close(self._row)


class _Source(LineSource):
    """Each level is a step of the head, over the whole tree so far."""

    def __init__(self, draft: Mtp, costs: Costs, verifier: Any, row: Row, foresight: Foresight) -> None:
        super().__init__(draft, MTP_REACH, verifier.limits, row, foresight)
        self._costs, self._contexts = costs, verifier.contexts
        self._root, self._states = Guess(0), dict[Guess | None, Tensor]()

    def seconds_for(self, depth: int) -> float:
        return sum(self._costs(2 + at, self.row.length, (2 + at) * self.row.length) for at in range(depth))

    def output_after(self, level: list[Guess], depth: int) -> tuple[Tree, RowOutput]:
        """Runs the head up to some guesses of a level, whose parents it has run."""
        context = self._contexts[self.row.number]
        if not depth:
            self._root, self._states = level[0], {None: context.last_state}
        tree = Tree.of(self._root, [*filter(None, self._states), *level], [])
        output = context.run(tree, torch.stack([self._states[at.parent].to(context.last_state) for at in tree.guesses]))
        self._states.update(zip(tree.guesses, output.states, strict=True))
        return tree, output

    def likely_after(self, level: list[Guess], depth: int) -> list[Likely]:
        chosen = [at for at in level if not depth or (at.chance >= DRAFT_LEAST_CHANCE and at.parent in self._states)]
        if not chosen:
            return [[]] * len(level)
        tree, output = self.output_after(chosen, depth)
        return [output.likely[tree.guesses.index(guess)] if guess in chosen else [] for guess in level]
