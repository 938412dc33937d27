"""The multi-token prediction head in the files of Qwen3.5, GLM-4.5 and others, which Transformers leaves out.

It is one more layer of the model's own kind. Its input for a position is made of the token there, and of the model's
last hidden state before it. To guess further, its own last hidden state stands in for the model's.
"""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..checkpoints.downloads import revision_and_subfolder
from ..checkpoints.tensor_files import TensorFiles
from ..drafting.constants import DRAFT_CANDIDATES, DRAFT_LEAST_CHANCE, MTP_MOST_GUESSES
from ..drafting.plan import Embedded, Likely, Plan, RowOutput
from ..drafting.proposer import Draft, Proposer
from ..drafting.tree import Guess, Tree
from ..model.parts import ModelParts
from .base import DraftModel, Network, Target, draft_precision, follow, with_output_layer, without_masks
from .tap_proposer import TapProposer, TapRow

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
    starts = _QWEN | {last + start: renamed for start, renamed in _GLM.items()}
    names = {}
    for name in files.shapes(("mtp.", last)):
        if (start := next(filter(name.startswith, starts), None)) is None:
            raise ValueError(f"The MTP head of {source['name']!r} has the tensor {name!r}, which TiDAR does not know.")
        if (renamed := starts[start]) is not None:
            names[name] = renamed + name.removeprefix(start)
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
        self.module = module
        self.taps = (layers,)
        self._parts = without_masks(module.body)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, *self.taps)

    @classmethod
    def load(cls, source: dict[str, str], model: ModelParts, **hub: Any) -> Self:
        files, names = find_mtp(source, layers := model.backbone.config.num_hidden_layers, **hub)
        module = MtpModule(model.backbone.stock, {names[name]: tensor for name, tensor in files.read(names).items()})
        follow(module, model.backbone.embeddings.weight)
        return cls(module, layers)

    def network(self, target: Target) -> Network:
        for part in (self.module, self._parts.drafter):
            follow(part, target.model.backbone.embeddings.weight)
        return Network(self._parts, draft_precision(target), target.can_quantize)

    def proposer(self, target: Target) -> Proposer:
        return MtpProposer(self, target)


class _Row(TapRow):
    """The head's view of a row. The entry for a hidden state needs the token after it, so the last state always waits.

    Attributes:
        guess_states: The head's state for each guess that it has run in this step, and the model's last for None.
    """

    def __init__(self, skipped: int) -> None:
        super().__init__(skipped)
        self.guess_states: dict[Guess | None, Tensor] = {}


class MtpProposer(TapProposer[_Row]):
    """Each level is one step of the head, over the whole tree so far of each row."""

    def __init__(self, drafter: Mtp, target: Target) -> None:
        super().__init__(drafter, target, MTP_MOST_GUESSES)
        self._module = drafter.module

    def new_row(self, skipped: int) -> _Row:
        return _Row(skipped)

    def catch_up(self, state: _Row) -> None:
        if len(state.tokens) > 1:
            state.guess_states = {None: state.taps[-1]}
            self._run([(state, Tree.chain([0]))])

    def _run(self, trees: list[tuple[_Row, Tree]]) -> list[RowOutput]:
        """Runs the head on what is waiting in each row, and on a tree. It keeps none of the tree."""
        runner, plan = self.target.network.runner, Plan()
        for state, tree in trees:
            if state.number is None:
                state.number = runner.open()
            before_guesses = [state.guess_states[guess.parent].to(state.taps[-1]) for guess in tree.guesses]
            tokens = state.tokens[1:] + [guess.token for guess in tree.guesses]
            embeds = self._module(tokens, torch.stack([*state.taps[:-1], *before_guesses]))
            plan.add(state.number, tree, state.tokens[1:], [Embedded(0, embeds)], likely=DRAFT_CANDIDATES)
        outputs = runner.run(plan)
        runner.keep([[0] if part.root else [] for part in plan.rows])
        for (state, _), part in zip(trees, plan.rows, strict=True):
            state.length += part.root
            runner.truncate(part.row, state.length)
            state.tokens = state.tokens[-1:]
            state.taps = [state.taps[-1].clone()]
        return outputs

    def seconds_for(self, depth: int, context: int, rows: int) -> float:
        costs = self.target.network.costs
        return sum(costs(rows * slots, rows * context, rows * slots * context) for slots in range(2, 2 + depth))

    def outputs_after(self, chosen: dict[Draft, list[Guess]]) -> list[tuple[Tree, RowOutput]]:
        """Runs the head up to some guesses in the level of each draft, whose parents it has run."""
        trees = []
        for draft, guesses in chosen.items():
            state = self.states[draft.row]
            if not draft.depth:
                state.guess_states = {None: state.taps[-1]}
            trees.append((state, Tree.of(draft.root, [*filter(None, state.guess_states), *guesses], [])))
        outputs = self._run(trees)
        for (state, tree), output in zip(trees, outputs, strict=True):
            state.guess_states.update(zip(tree.guesses, output.states.clone(), strict=True))
        return [(tree, output) for (_, tree), output in zip(trees, outputs, strict=True)]

    def likely_after(self, drafts: Sequence[Draft]) -> list[list[Likely]]:
        chosen = {draft: guesses for draft in drafts if (guesses := self._worth_running(draft))}
        likely: dict[Guess, Likely] = {}
        for tree, output in self.outputs_after(chosen) if chosen else ():
            likely.update(zip(tree.guesses, output.likely, strict=True))
        return [[likely.get(guess, []) for guess in draft.level] for draft in drafts]

    def _worth_running(self, draft: Draft) -> list[Guess]:
        state = self.states[draft.row]
        if not draft.depth:
            return draft.level if state.taps else []
        ran = state.guess_states
        return [guess for guess in draft.level if guess.chance >= DRAFT_LEAST_CHANCE and guess.parent in ran]
