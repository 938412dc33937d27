"""TiDAR (arXiv 2511.08923) in one file, which needs only torch and transformers.

One transformer has two jobs. Tokens attend causally and give next-token (AR) logits, as in any language model. Masks
are learned embeddings that come in blocks. A block hangs on a token, its anchor, and guesses the tokens after it all at
once. In generation each forward checks the last guesses and makes the next ones. The AR side picks every token, so
guesses change the speed and never the text.

    1. The attention mask      who sees whom
    2. The drafter             the weights that TiDAR adds to a stock model, the backbone
    3. The forward             tokens and blocks go through the backbone together
    4. The losses              training
    5. Draft and verify        generation
    6. Quantized weights       widened as they load
    7. The model               all of that, as a Transformers model
    8. The hand-over           where the package modeling-tidar is installed, its model takes the place of this one

This code has Transformers fetch only files of its own checkpoint, and writes only into the folder that you give
`save_pretrained`.
"""

import contextlib
import copy
import enum
import filecmp
import functools
import importlib.util
import inspect
import itertools
import re
import shutil
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, one_hot, pad, rms_norm, silu
from transformers import (
    AutoModelForCausalLM,
    Cache,
    DynamicCache,
    GenerationConfig,
    GenerationMixin,
    LlamaModel,
    LogitsProcessorList,
    PreTrainedConfig,
    PreTrainedModel,
    StoppingCriteriaList,
    initialization,
)
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file, can_return_tuple

from .configuration_tidar import FORMAT_VERSION, TiDARConfig

# Transformers has renamed this argument.
CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
NEEDS_PACKAGE = "needs the package modeling-tidar. Install it, and load the model again."


# 1. The attention mask ################################################################################################

NO_BLOCK = -1


class Slot(NamedTuple):
    """The place of one token or one mask in a forward.

    Attributes:
        position: Where it stands in its text. A mask predicts the token at its own position.
        horizon: The position of the last token that it sees: a token's own, or that of a mask's anchor.
        document: Tells apart the texts that are packed into one row.
        block: Tells apart the blocks of one row. A token has none.
    """

    position: Any
    horizon: Any
    document: Any = 0
    block: Any = NO_BLOCK


def token_slot(position: int, document: int = 0) -> Slot:
    return Slot(position, position, document)


def block_slots(anchor: int, block_size: int, block: int, document: int = 0) -> list[Slot]:
    """Returns the masks of a block that hangs on the token at position `anchor`."""
    return [Slot(anchor + 1 + offset, anchor, document, block) for offset in range(block_size)]


def sees(query: Slot, key: Slot, window: int | None) -> Tensor:
    """The one rule, for training and generation. The fields of the two slots are tensors that broadcast.

    A token sees itself and the tokens before it, and never a mask. A mask sees the tokens that its anchor sees, and
    the masks of its own block in both directions.
    """
    is_token = key.block == NO_BLOCK
    is_past = (key.document == query.document) & (key.position <= query.horizon)
    is_in_window = True if window is None else query.horizon - key.position < window
    is_same_block = ~is_token & (key.block == query.block)
    return (is_token & is_past & is_in_window) | is_same_block


def attention_mask_for(config: PreTrainedConfig, slots: Tensor, num_cached: int, dtype: torch.dtype) -> Any:
    """Returns the additive mask for (rows, slots, 4) `slots`, or one for each type of layer if there are several.

    The keys are the first `num_cached` tokens of the text, which are in the KV cache, and then the slots.
    """
    cached = torch.arange(num_cached, device=slots.device).expand(len(slots), -1)
    cached = torch.stack(Slot(cached, cached, torch.zeros_like(cached), torch.full_like(cached, NO_BLOCK)), dim=-1)
    queries = Slot(*slots[:, None, :, None].unbind(-1))
    keys = Slot(*torch.cat([cached, slots], dim=1)[:, None, None, :].unbind(-1))
    hidden = -torch.inf if dtype == torch.float16 else torch.finfo(dtype).min  # Scores can reach float16's minimum.

    masks = {}
    for layer_type in layer_types_of(config) or {"sliding_attention"}:
        # A config can carry a window that its architecture has no use for.
        has_window = layer_type == "sliding_attention" and hasattr(type(config), "sliding_window")
        seen = sees(queries, keys, config.sliding_window if has_window else None)
        masks[layer_type] = torch.full_like(seen, hidden, dtype=dtype).masked_fill(seen, 0)
    return masks if len(masks) > 1 else masks.popitem()[1]


def layer_types_of(config: PreTrainedConfig) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())


def why_no_masks(config: PreTrainedConfig) -> str | None:
    """Returns what in a backbone needs more than that attention mask to run masks, if anything does."""
    if other_types := layer_types_of(config) - {"full_attention", "sliding_attention"}:
        return f"{min(other_types)} layers"
    if getattr(config, "hidden_size_per_layer_input", 0):
        return "embeddings in each layer"
    if getattr(config, "attn_temperature_tuning", False):
        return "attn_temperature_tuning"
    return None


# 2. The drafter #######################################################################################################

SHARING_AN_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
WITHOUT_LORA = {"experts", "router", "gate", "kv_b_proj"}


def linear_groups(decoder: nn.Module) -> list[list[str]]:
    """Returns the names of a decoder's linear layers, grouped by the input that they share."""
    groups: dict[str, list[str]] = {}
    for name, module in decoder.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and WITHOUT_LORA.isdisjoint(name.split(".")):
            parent, _, last = name.rpartition(".")
            leader = next((siblings[0] for siblings in SHARING_AN_INPUT if last in siblings), last)
            groups.setdefault(f"{parent}.{leader}", []).append(name)
    return list(groups.values())


def outputs_and_inputs(layer: Any) -> tuple[int, int]:
    return (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)


class MaskLoRAs(nn.Module):
    """A LoRA for each group of linear layers, with names such as "layers-0-mlp-gate_proj,up_proj-down"."""

    def __init__(self, decoder: nn.Module, rank: int) -> None:
        super().__init__()
        self.groups: dict[str, dict[str, int]] = {}  # For each LoRA, its layers and their numbers of outputs.
        for first, *siblings in linear_groups(decoder) if rank else ():
            name = ",".join([first, *(sibling.rpartition(".")[2] for sibling in siblings)]).replace(".", "-")
            outputs = {layer: outputs_and_inputs(decoder.get_submodule(layer))[0] for layer in (first, *siblings)}
            _, inputs = outputs_and_inputs(decoder.get_submodule(first))
            self.groups[name] = outputs
            self.register_parameter(f"{name}-down", nn.Parameter(torch.empty(rank, inputs)))
            self.register_parameter(f"{name}-up", nn.Parameter(torch.empty(sum(outputs.values()), rank)))

    def reset_parameters(self) -> None:
        for name in self.groups:
            down = getattr(self, f"{name}-down")
            initialization.normal_(down, std=(3 * down.shape[1]) ** -0.5)
            initialization.zeros_(getattr(self, f"{name}-up"))

    def forward(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Returns the two matrices for each layer, by its name. The call brings in weights that are offloaded."""
        matrices = {}
        for name, outputs in self.groups.items():
            ups = getattr(self, f"{name}-up").split(list(outputs.values()))
            for layer, up in zip(outputs, ups, strict=True):
                matrices[layer] = getattr(self, f"{name}-down"), up
        return matrices


class PreviousTokenHead(nn.Module):
    """Corrects a mask's hidden state, given the state and the token before it, so that guesses fit together."""

    def __init__(self, width: int, embedding_width: int, head_width: int) -> None:
        super().__init__()
        self.mix = nn.Parameter(torch.empty(head_width, 2 * width + embedding_width))
        self.out = nn.Parameter(torch.empty(width, head_width))

    def reset_parameters(self) -> None:
        initialization.normal_(self.mix, std=self.mix.shape[1] ** -0.5)
        initialization.zeros_(self.out)

    def forward(self, state: Tensor, previous_state: Tensor, previous_embedding: Tensor) -> Tensor:
        parts = state, previous_state, previous_embedding.to(state)
        joined = torch.cat([rms_norm(part, part.shape[-1:], eps=1e-6) for part in parts], dim=-1)
        change = linear(silu(linear(joined.to(self.mix), self.mix)), self.out)
        return state + change.to(state)


class Drafter(nn.Module):
    """An embedding for each mask of a block, which is all that the paper adds. LoRAs and the head are optional."""

    def __init__(self, backbone: Any, config: TiDARConfig) -> None:
        super().__init__()
        width = backbone.get_output_embeddings().in_features
        embedding_width = backbone.get_input_embeddings().embedding_dim
        self.mask_embeddings = nn.Embedding(config.block_size, embedding_width)
        self.updates = MaskLoRAs(decoder_of(backbone), config.drafter_rank)
        self.head = None
        if config.previous_token_head:
            self.head = PreviousTokenHead(width, embedding_width, config.head_width or 2 * width)


# 3. The forward #######################################################################################################


def decoder_of(backbone: Any) -> Any:
    """Returns the layers between the embeddings and the output layer."""
    decoder = backbone.base_model
    return getattr(decoder, "model", decoder) if decoder is backbone else decoder


def logits_of(backbone: Any, states: Tensor) -> Tensor:
    """Turns hidden states into logits, with the scale and the cap that some families have."""
    config = backbone.config
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    logits = backbone.get_output_embeddings()(states) * (scale * getattr(config, "lm_head_multiplier", 1))
    cap = getattr(config, "final_logit_softcapping", None)
    return logits if cap is None else torch.tanh(logits / cap) * cap


def num_positions(config: PreTrainedConfig) -> int:
    """Returns how many positions a backbone has. Scaled rotary positions stretch the number that its config states."""
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", sys.maxsize)
    rope = getattr(config, "rope_parameters", None) or {}
    return max(stated, int(rope.get("original_max_position_embeddings", stated) * (rope.get("factor") or 1)))


def num_draftable_positions(config: PreTrainedConfig) -> int:
    """Two kinds of rotary positions change for a whole forward once a slot is past their original length."""
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(nested for nested in rope.values() if isinstance(nested, dict))):
        if parameters.get("rope_type") == "longrope":
            return parameters.get("original_max_position_embeddings", config.max_position_embeddings)
        if parameters.get("rope_type") == "dynamic":
            return config.max_position_embeddings
    return num_positions(config)


@contextlib.contextmanager
def loras_on_masks(model: Any, num_tokens: int, num_slots: int) -> Iterator[None]:
    """Adds the LoRAs to the slots after the first `num_tokens`. Tokens get none, so the AR side is the backbone."""
    thread = threading.get_ident()

    def add_lora(down: Tensor, up: Tensor, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if threading.get_ident() != thread:  # Another thread is running the same layers, with slots of its own.
            return output
        masks = inputs[0].reshape(-1, num_slots, down.shape[1])[:, num_tokens:]
        change = linear(linear(masks, down.to(masks)), up.to(masks))
        return output + pad(change, (0, 0, num_tokens, 0)).reshape(output.shape)

    decoder = decoder_of(model.backbone)
    with contextlib.ExitStack() as hooks:
        for name, (down, up) in model.drafter.updates().items() if num_slots > num_tokens else ():
            hook = functools.partial(add_lora, down, up)
            hooks.enter_context(decoder.get_submodule(name).register_forward_hook(hook))
        yield


def forward_with_blocks(
    model: Any, embeds: Tensor, layout: list[list[Slot]], last_position: int, cache: Cache | None = None
) -> tuple[Tensor, Tensor]:
    """Runs the (rows, tokens, width) `embeds`, followed by blocks. `layout` has the slots of both, for each row.

    Returns the hidden states of the tokens, and those of the masks as (rows, blocks, block_size, width). Masks that
    would stand past `last_position` share that one.
    """
    slots = torch.tensor(layout, device=embeds.device)
    num_tokens, num_slots, block_size = embeds.shape[1], slots.shape[1], model.config.block_size
    num_blocks = (num_slots - num_tokens) // block_size
    num_cached = 0 if cache is None else cache.get_seq_length()

    block = model.drafter.mask_embeddings(torch.arange(block_size, device=embeds.device))
    embeds = torch.cat([embeds, block.to(embeds).repeat(len(embeds), num_blocks, 1)], dim=1)
    with loras_on_masks(model, num_tokens, num_slots):
        states = decoder_of(model.backbone)(
            inputs_embeds=embeds,
            position_ids=Slot(*slots.unbind(-1)).position.clamp(max=last_position),
            attention_mask=attention_mask_for(model.backbone.config, slots, num_cached, embeds.dtype),
            use_cache=cache is not None,
            **{CACHE: cache},
        )[0]
    return states[:, :num_tokens], states[:, num_tokens:].unflatten(1, (num_blocks, block_size))


# 4. The losses ########################################################################################################

IGNORE = -100


class Target(NamedTuple):
    """A label, and the two slots that predict it: the token before it, and the mask at its position."""

    row: Any
    label: Any
    previous_token: Any
    block: Any
    offset: Any


@dataclass
class TrainingRow:
    """A row with its blocks.

    Attributes:
        slots: Those of its tokens, and then those of its blocks.
        covered: For each block, the index of the token that each mask stands for.
        targets: One for each label that counts.
    """

    slots: list[Slot]
    covered: list[list[int]]
    targets: list[Target]


def documents_in(positions: list[int], is_real: list[bool]) -> list[list[int]]:
    """Returns the indices of each document's tokens. One starts wherever the positions do not go up by one."""
    documents: list[list[int]] = []
    for index in itertools.compress(range(len(positions)), is_real):
        if not documents or positions[index] != positions[documents[-1][-1]] + 1:
            documents.append([])
        documents[-1].append(index)
    return documents


def hang_blocks(
    row: int, labels: list[int], positions: list[int], is_real: list[bool], block_size: int, shift: int
) -> TrainingRow:
    """Cuts each document into runs of `block_size` tokens, and gives each run a block on the token before it.

    The first run is `shift` tokens shorter. A document's first token is no target, since nothing comes before it.
    """
    # Each token of padding stays a document of its own, which no other slot sees.
    laid_out = TrainingRow([token_slot(0, document=-1 - index) for index in range(len(labels))], [], [])
    for document, tokens in enumerate(documents_in(positions, is_real)):
        for index in tokens:
            laid_out.slots[index] = token_slot(positions[index], document)
        for start, stop in itertools.pairwise([0, *range(block_size - shift, len(tokens), block_size), len(tokens)]):
            block = len(laid_out.covered)
            counted = [depth for depth in range(max(start, 1), stop) if labels[tokens[depth]] != IGNORE]
            if counted:
                laid_out.slots += block_slots(positions[tokens[start]] - 1, block_size, block, document)
                laid_out.covered.append([tokens[min(start + offset, len(tokens) - 1)] for offset in range(block_size)])
            for depth in counted:
                laid_out.targets.append(Target(row, labels[tokens[depth]], tokens[depth - 1], block, depth - start))
    return laid_out


def lay_out_batch(model: Any, labels: Tensor, is_real: Tensor, positions: Tensor) -> list[TrainingRow]:
    """Hangs blocks on each row, and fills the rows up to one number of blocks with some that predict nothing."""
    block_size = model.config.block_size
    shifts = [0] * len(labels)
    if model.training and getattr(model.backbone.config, "rope_parameters", None) is None:
        # Learned positions would teach blocks to draft on the grid alone, and generation hangs them anywhere.
        shifts = torch.randint(block_size, (len(labels),), device=labels.device).tolist()
    rows = [
        hang_blocks(row, labels[row].tolist(), positions[row].tolist(), is_real[row].tolist(), block_size, shift)
        for row, shift in enumerate(shifts)
    ]
    num_blocks = max(1, *(len(row.covered) for row in rows))  # Without any, the drafter would get no gradient.
    for row in rows:
        for block in range(len(row.covered), num_blocks):
            row.slots += block_slots(-1, block_size, block)
            row.covered.append([0] * block_size)
    return rows


def corrected(head: PreviousTokenHead, masks: Tensor, true_embeds: Tensor) -> Tensor:
    """Takes the head along each block, with the true tokens. Both tensors are (rows, blocks, block_size, width).

    Every fourth block skips the head, so that masks also learn to guess by themselves.
    """
    states = [masks[:, :, 0]]
    for offset in range(1, masks.shape[2]):
        states.append(head(masks[:, :, offset], states[-1], true_embeds[:, :, offset - 1]))
    skips_head = torch.arange(masks.shape[1], device=masks.device) % 4 == 3
    return torch.where(skips_head[:, None, None], masks, torch.stack(states, dim=2))


def mask_weights(targets: Target, slot_weights: list[float] | None) -> Tensor | float:
    """Returns how much each target's mask counts. The weights of a row sum to its number of targets."""
    if slot_weights is None or not len(targets.row):
        return 1.0
    weights = torch.tensor(slot_weights, device=targets.row.device).float()[targets.offset]
    scales = targets.row.bincount() / targets.row.bincount(weights).clamp(min=1e-9)
    return weights * scales[targets.row]


def losses(
    model: Any, embeds: Tensor, labels: Tensor, is_real: Tensor, positions: Tensor, num_labels: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the AR logits, the AR loss and the diffusion loss, from one forward.

    A block holds masks only: there is no noise schedule. Both losses are means over `num_labels`, those of the whole
    accumulated or distributed batch. None means those of these rows.
    """
    config, device = model.config, embeds.device
    rows = lay_out_batch(model, labels, is_real, positions)
    last_position = num_positions(model.backbone.config) - 1
    tokens, masks = forward_with_blocks(model, embeds, [row.slots for row in rows], last_position)
    if model.drafter.head is not None:
        true_embeds = torch.stack([embeds[index, torch.tensor(row.covered)] for index, row in enumerate(rows)])
        masks = corrected(model.drafter.head, masks, true_embeds)

    table = torch.tensor([target for row in rows for target in row.targets], dtype=torch.long, device=device)
    targets = Target(*table.view(-1, len(Target._fields)).unbind(-1))
    logits = logits_of(model.backbone, tokens)
    ar_logits = logits[targets.row, targets.previous_token].float()
    mask_logits = logits_of(model.backbone, masks[targets.row, targets.block, targets.offset]).float()

    mask_targets = targets.label
    if config.distillation:
        teacher = ar_logits.detach().softmax(-1)
        mask_targets = teacher.lerp(one_hot(targets.label, teacher.shape[-1]).float(), 1 - config.distillation)
    ar_losses = cross_entropy(ar_logits, targets.label, reduction="none")
    diffusion_losses = cross_entropy(mask_logits, mask_targets, reduction="none")
    diffusion_losses = diffusion_losses * mask_weights(targets, config.slot_weights)

    num_labels = max(1, len(table) if num_labels is None else int(num_labels))
    return logits, ar_losses.sum() / num_labels, diffusion_losses.sum() / num_labels


def why_no_losses(model: Any, arguments: dict[str, Any]) -> str | None:
    """Returns a setting or an argument of `forward` that `losses` cannot honour, if there is one."""
    config = model.config
    if config.training_mask != "prefix":
        return f"training_mask={config.training_mask!r}"
    # Evaluation does without the last two.
    for name in ("head_reach", "num_anchors", "loss_vocabulary") if model.training else ("head_reach",):
        if getattr(config, name):
            return f"{name}={getattr(config, name)}"
    for name in ("output_router_logits", "output_hidden_states", "output_attentions"):
        if arguments.get(name, getattr(model.backbone.config, name, False)):
            return name
    for name in ("shift_labels", "cache"):
        if arguments.get(name) is not None:
            return name
    recomputes = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    if config.drafter_rank and model.training and recomputes:
        return "gradient checkpointing beside a drafter_rank above 0"  # Its second pass would go without the LoRAs.
    return why_no_masks(model.backbone.config)


# 5. Draft and verify ##################################################################################################

MAX_SLOTS = 4096


@dataclass
class DraftStats:
    """How well drafting went in one call.

    Attributes:
        tokens: New tokens, over all rows.
        forwards: Forwards, the prompt's included.
        accepted_histogram: Item `n` counts the forwards in which a row accepted `n` guesses, and so got `n + 1` tokens.
        sources: For each row and each of its new tokens: "mask" for an accepted guess, otherwise "model".
        runner: "plain", or "stock" where the call was left to Transformers' own decoding.
        reason: Why it was left to that.
    """

    tokens: int
    forwards: int
    accepted_histogram: list[int]
    sources: list[list[str]]
    runner: str = "plain"
    reason: str | None = None

    @property
    def tokens_per_forward(self) -> float:
        return self.tokens / max(1, sum(self.accepted_histogram))

    def count_step(self, accepted: int) -> None:
        self.tokens += accepted + 1
        self.accepted_histogram += [0] * (accepted + 1 - len(self.accepted_histogram))
        self.accepted_histogram[accepted] += 1
        self.sources[0] += ["mask"] * accepted + ["model"]


@dataclass
class TiDARGenerateOutput(GenerateDecoderOnlyOutput):
    draft_stats: DraftStats | None = None


class Text:
    """One row's text. It grows as in stock `generate`, so equal seeds give equal samples, under any processor."""

    def __init__(
        self,
        ids: Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
        streamer: Any,
    ) -> None:
        self.ids = ids
        self.processors = processors
        self.criteria = criteria
        self.config = config
        self.streamer = streamer
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self.is_finished = False

    def write_next(self, logits: Tensor) -> int:
        """Picks the next token from the (vocabulary,) AR logits of the last one, and returns it."""
        logits = logits[None].to(self.ids.device, torch.float32, copy=True)
        scores = self.processors(self.ids, logits)  # type: ignore[arg-type]
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        token = torch.multinomial(scores.softmax(-1), 1)[0] if self.config.do_sample else scores.argmax(-1)
        self.ids = torch.cat([self.ids, token[None]], dim=1)
        if self.streamer is not None:
            self.streamer.put(token.cpu())
        self.is_finished = bool(self.criteria(self.ids, self.scores))  # type: ignore[arg-type]
        return int(token)


class Guesser(enum.Enum):
    """What makes the guesses for the next step."""

    BLOCKS = enum.auto()  # As in the paper.
    HEAD_ALONE = enum.auto()
    NOTHING = enum.auto()


def guesser_for(model: Any, config: Any) -> Guesser:
    """Blocks take many slots, which cost little only on an accelerator. So a CPU prefers a head that needs none."""
    block_size, weight = model.config.block_size, model.drafter.mask_embeddings.weight
    if not weight.is_meta and weight[-1, :16].bfloat16().tolist() == model.config.untrained_sample:
        return Guesser.NOTHING
    has_blocks = block_size > 1 and block_size + block_size**2 <= (config.draft_slots or MAX_SLOTS)
    prefers_blocks = config.drafting == "quadratic" or model.device.type != "cpu"
    if model.config.head_reach and not (has_blocks and prefers_blocks):
        return Guesser.HEAD_ALONE
    return Guesser.BLOCKS if has_blocks else Guesser.NOTHING


def likeliest_token(model: Any, state: Tensor) -> int:
    """Returns the guess of a (width,) hidden state, among the ids that the drafter may guess."""
    layer, guessable = model.get_output_embeddings(), slice(model.config.draft_vocabulary)
    if type(layer) is nn.Linear and layer.bias is None and not layer.weight.is_meta:
        return int(linear(state, layer.weight[guessable]).argmax())  # Reads only those rows of the weight.
    return int(layer(state)[guessable].argmax())


def draft(model: Any, root: int, anchor_state: Tensor, masks: Tensor) -> list[int]:
    """Returns guesses for the tokens after `root`, the newest one, from the block on the token before it.

    `anchor_state` is the hidden state of that token, and `masks` holds those of the block. The first mask stands where
    the AR side has just picked the root, so the others guess.
    """
    head = model.drafter.head
    if head is None:
        return [likeliest_token(model, mask) for mask in masks[1:]]
    state = anchor_state if model.config.head_reach else masks[0]
    tokens = [root]
    for mask in masks[1:]:
        state = head(mask, state, model.get_input_embeddings()(torch.tensor(tokens[-1], device=state.device)))
        tokens.append(likeliest_token(model, state))
    return tokens[1:]


def step(model: Any, text: Text, cache: DynamicCache, guesses: list[int], guesser: Guesser) -> list[int]:
    """The paper's step: one forward checks `guesses`, and drafts the next ones, which it returns.

    The forward holds a chain of the newest token and the guesses after it. Nobody knows yet how much of the chain is
    right, so each of its tokens carries a block. The cache holds the text before the chain.
    Raises `FloatingPointError`, with the text and the cache as they were, if a guess or a mask has overflowed.
    """
    block_size, start = model.config.block_size, cache.get_seq_length()
    chain = [int(text.ids[0, -1]), *guesses]
    slots = [token_slot(start + index) for index in range(len(chain))]
    if guesser is Guesser.BLOCKS:
        for index in range(len(chain)):
            slots += block_slots(start + index, block_size, block=index)
    embeds = model.get_input_embeddings()(text.ids.new_tensor([chain]))
    last_position = num_draftable_positions(model.backbone.config) - 1
    (states,), (blocks,) = forward_with_blocks(model, embeds, [slots], last_position, cache)

    # Attention multiplies what a slot must not see by zero, and zero times NaN is NaN.
    if len(slots) > 1 and not states.isfinite().all():
        cache.crop(-len(slots))
        raise FloatingPointError("The drafter's values are not finite")

    # Verify: go along the chain for as long as the AR side picks the token that comes next in it.
    logits = logits_of(model.backbone, states)
    accepted = 0
    token = text.write_next(logits[0])
    while not text.is_finished and accepted < len(guesses) and token == guesses[accepted]:
        accepted += 1
        token = text.write_next(logits[accepted])
    if rejected_slots := len(slots) - 1 - accepted:
        cache.crop(-rejected_slots)

    # Draft: the block on the last accepted token has seen only true text.
    if text.is_finished or guesser is Guesser.NOTHING:
        return []
    if guesser is Guesser.BLOCKS:
        return draft(model, token, states[accepted], blocks[accepted])
    no_masks = states.new_zeros(1 + model.config.head_reach, states.shape[-1])
    return draft(model, token, states[accepted], no_masks)


def decode(model: Any, text: Text) -> tuple[DynamicCache, DraftStats]:
    """Prefills the prompt, and takes steps until the text is finished."""
    cache = DynamicCache()  # The one that `generate` makes has sliding layers, which cannot take slots back.
    stats = DraftStats(tokens=0, forwards=0, accepted_histogram=[], sources=[[]])
    before_root = text.ids[:, :-1]
    chunk_size = text.config.prefill_chunk_size or text.ids.shape[1]
    for start in range(0, before_root.shape[1], chunk_size):
        chunk = before_root[:, start : start + chunk_size]
        decoder_of(model.backbone)(input_ids=chunk, use_cache=True, **{CACHE: cache})
        stats.forwards += 1

    guesses: list[int] = []
    guesser = guesser_for(model, text.config)
    while not text.is_finished:
        length = text.ids.shape[1]
        stats.forwards += 1
        try:
            guesses = step(model, text, cache, guesses[: text.config.max_length - length - 1], guesser)
        except FloatingPointError as error:
            warnings.warn(f"{error}, so this text goes on without guesses.", stacklevel=1)
            guesses, guesser = [], Guesser.NOTHING
            continue
        stats.count_step(accepted=text.ids.shape[1] - length - 1)
    return cache, stats


def has_users_code(module: nn.Module) -> bool:
    """Whether a module has a hook or a replaced `forward`. Such code expects one token in each forward."""
    added = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if "forward" in vars(module):
        added.append(module.forward)
    homes = {getattr(getattr(function, "func", function), "__module__", None) or "" for function in added}
    return any(home != __name__ and not home.startswith(("torch.", "transformers.", "accelerate.")) for home in homes)


def why_not_drafting(model: Any, ids: Tensor, config: Any, inputs: dict[str, Any]) -> str | None:
    """Returns why a call is left to stock decoding, if it is. `inputs` are the other arguments for the model."""
    cache, mask, positions = (inputs.get(name) for name in (CACHE, "attention_mask", "position_ids"))
    understood = {CACHE, "attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer"}
    obstacles = {name: value is not None for name, value in inputs.items() if name not in understood} | {
        "drafting='off'": config.drafting == "off",
        "a drafter that is untrained or does not fit into a step": guesser_for(model, config) is Guesser.NOTHING,
        "a batch": len(ids) > 1,
        "padding": mask is not None and not mask.all(),
        "position_ids of your own": positions is not None and positions[0].tolist() != list(range(ids.shape[1])),
        "a cache of your choice": type(cache) is not DynamicCache or cache.offloading or not inputs["use_cache"],
        "a given cache": getattr(cache, "_is_user_defined", False),
        "a text that may outgrow its positions": config.max_length > num_draftable_positions(model.backbone.config),
        "train mode": model.training,
        "prompt tuning": getattr(model.prepare_inputs_for_generation, "__self__", None) is not model,
        "a hook or a replaced forward": any(map(has_users_code, model.modules())),
    }
    return next((reason for reason, applies in obstacles.items() if applies), why_no_masks(model.backbone.config))


# 6. Quantized weights #################################################################################################

# What the levels of two 4-bit formats stand for.
LEVEL_TABLES = {
    "mxfp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
    "nonlinear4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Returns a byte for each level. Each `bits` words of four bytes hold eight times four levels."""
    words = packed.unflatten(-1, (-1, bits, 4))
    quads = []
    for quad in range(8):
        word, shift = divmod(quad * bits, 8)
        levels = words[..., word, :] >> shift
        if shift + bits > 8:
            levels |= words[..., word + 1, :] << (8 - shift)
        quads.append(levels & (2**bits - 1))
    return torch.stack(quads, dim=-2).flatten(-3)


def dequantize(format: str, packed: Tensor, numbers: Tensor) -> Tensor:
    """Returns the float32 values of a matrix. Each group of columns has one or two `numbers`."""
    bits = int(format[-1])
    group_size = {"int4": 64, "int8": 64, "split3": 16, "split6": 16}.get(format, 32)
    levels = unpack(packed, bits).unflatten(-1, (-1, group_size))
    numbers = numbers.float()[..., None]
    if format.startswith("affine"):
        groups = levels * numbers[..., ::2, :] + numbers[..., 1::2, :]
    elif format in LEVEL_TABLES:
        groups = numbers.new_tensor(LEVEL_TABLES[format])[levels.int()] * numbers
    else:
        groups = (levels.float() - 2 ** (bits - 1)) * numbers
    if format.startswith("int"):  # Those groups were rotated by a Hadamard matrix.
        groups = groups @ functools.reduce(torch.kron, [groups.new_tensor([[0.5, 0.5], [0.5, -0.5]])] * 6)
    return groups.flatten(-2)


def widened(model: Any, saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns a checkpoint's tensors, with each quantized weight in the place of its parts."""
    tensors = dict(saved)
    for key in saved:
        if parts := re.fullmatch(r"(.+)\.((?:int|affine|split|mxfp|nonlinear)\d)(_transposed)?", key):
            name, format, is_transposed = parts.groups()
            has_scales = format.startswith("int") and name not in model.config.unscaled_weights
            for needed in ("numbers", "column_scales") if has_scales else ("numbers",):
                if f"{name}.{needed}" not in saved:
                    raise ValueError(f"This checkpoint is damaged: it lacks the tensor {name}.{needed}.")
            parameter = model.get_parameter(name)
            weight = dequantize(format, tensors.pop(key), tensors.pop(f"{name}.numbers"))
            weight = weight[..., : parameter.shape[-2 if is_transposed else -1]]
            weight = weight * tensors.pop(f"{name}.column_scales", 1)
            tensors[name] = (weight.mT if is_transposed else weight).to(parameter.dtype).contiguous()
    return tensors


# 7. The model #########################################################################################################

# The package's arguments of `generate`. Only `beta` can change the text.
OPTION_NAMES = ("drafting", "draft_lookup", "draft_slots", "beta", "runner", "prefix_cache", "cache_salt")


@dataclass
class TiDAROutput(CausalLMOutputWithPast):
    """The usual output, with the two parts of the loss. `logits` are the AR logits of the tokens given."""

    ar_loss: Tensor | None = None
    diffusion_loss: Tensor | None = None


def set_aside_other_code(folder: Path) -> None:
    """A save copies this file and the config's into `folder`. Files of those names that differ move to a subfolder."""
    ours = Path(__file__), Path(inspect.getfile(TiDARConfig))
    places = {source: folder / source.name for source in ours if (folder / source.name).is_file()}
    if others := [place for source, place in places.items() if not filecmp.cmp(source, place, shallow=False)]:
        aside = Path(tempfile.mkdtemp(dir=folder, prefix="_earlier-code-"))
        for path in others:
            path.rename(aside / path.name)
        warnings.warn(f"Code that this save would have replaced is now in {aside}.", stacklevel=3)


TOWER_FILE = "vision.safetensors"
# A save leaves out each group of which its folder already has a file.
PROCESSOR_FILES = (
    ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    ("chat_template.jinja", "chat_template.json"),
    (
        *("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "merges.txt"),
        *("special_tokens_map.json", "added_tokens.json"),
    ),
)


class VisionFiles:
    """The vision tower and the processor of a checkpoint. Only the package runs them, but a save must keep them."""

    def __init__(self, name: Any, options: dict[str, Any]) -> None:
        hub = {key: options[key] for key in options.keys() & {"token", "cache_dir", "local_files_only", "revision"}}
        hub.update(subfolder=options.get("subfolder") or "", _raise_exceptions_for_missing_entries=False)
        found = {file: cached_file(name, file, **hub) for file in (TOWER_FILE, *itertools.chain(*PROCESSOR_FILES))}
        self.paths = {file: Path(path).absolute() for file, path in found.items() if path}
        tower = self.paths.get(TOWER_FILE)
        # A mapped file takes no memory, and can still be read after it has been deleted.
        self.tower = torch.from_file(str(tower), size=tower.stat().st_size, dtype=torch.uint8) if tower else None

    def save(self, folder: Path) -> None:
        tower = folder.absolute() / TOWER_FILE
        if self.tower is not None and not (tower.exists() and tower == self.paths[TOWER_FILE]):
            self.tower.numpy().tofile(folder / f"_{TOWER_FILE}")
            (folder / f"_{TOWER_FILE}").replace(tower)
        for group in PROCESSOR_FILES:
            if not any((folder / file).exists() for file in group):
                for file in self.paths.keys() & group:
                    if self.paths[file].exists():
                        self.paths[file] = shutil.copyfile(self.paths[file], folder.absolute() / file)
                    else:
                        warnings.warn(f"{self.paths[file]} is gone, so this checkpoint lacks it.", stacklevel=3)


def refuse_images(model: Any, arguments: dict[str, Any], prompts: Any = ()) -> None:
    """Raises for any input but text, and for `prompts` that have the placeholder of an image."""
    for name, value in arguments.items():
        if name.startswith(("pixel_", "image_", "mm_encoder_outputs")) and value is not None:
            raise ValueError(f"Reading images, such as {name}, {NEEDS_PACKAGE}")
        if name.startswith(("input_features", "input_values", "audio_", "video_")) and value is not None:
            raise ValueError(f"A TiDAR model reads no audio or video, and was given {name}.")
    settings = getattr(model.config, "vision_language_config", None) or {}
    placeholder = settings.get("image_token_id", settings.get("image_token_index"))
    if placeholder is not None and any(placeholder in prompt for prompt in prompts):
        raise ValueError(f"This text has the placeholder of an image. Reading images {NEEDS_PACKAGE}")


class TiDARForCausalLM(PreTrainedModel, GenerationMixin):
    """A causal LM that drafts by diffusion and checks its guesses autoregressively, in one forward."""

    config: TiDARConfig
    config_class = TiDARConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _supports_sdpa = True
    _auto_class: Any = "AutoModelForCausalLM"  # Has a save copy this file.
    vision_files: VisionFiles | None = None

    def __init__(self, config: TiDARConfig) -> None:
        super().__init__(config)
        self.backbone: Any = AutoModelForCausalLM.from_config(
            config.text_config, dtype=torch.get_default_dtype(), attn_implementation=config._attn_implementation
        )
        config.text_config = self.backbone.config
        self.drafter = Drafter(self.backbone, config)
        width = self.drafter.mask_embeddings.embedding_dim
        self.input_projection = nn.Linear(config.d_input, width) if config.d_input else None
        if config.freeze_backbone and self.backbone.dtype.itemsize < 4:
            for added in filter(None, (self.drafter, self.input_projection)):
                added.float()  # In half precision, small steps of training round to nothing.
        self.post_init()
        self.backbone.requires_grad_(not config.freeze_backbone)
        self.add_model_tags("tidar")

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> TiDAROutput:
        """Without `labels`, the backbone's own causal pass. With them, the rows and their blocks, and both losses."""
        refuse_images(self, kwargs, () if labels is None or input_ids is None else input_ids)
        cache = past_key_values if cache is None else cache
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        if inputs_embeds is not None and self.input_projection is not None:
            inputs_embeds = self.input_projection(inputs_embeds.to(self.input_projection.weight)).to(self.dtype)

        if labels is None:
            if self.training and "num_items_in_batch" in kwargs:
                raise ValueError("The trainer took the labels away from the model, so only the AR side would learn.")
            output = self.backbone(
                input_ids=input_ids,
                inputs_embeds=inputs_embeds,
                attention_mask=attention_mask,
                position_ids=position_ids,
                use_cache=use_cache,
                logits_to_keep=logits_to_keep,
                **{CACHE if isinstance(cache, Cache | None) else "cache": cache},  # A paged cache has only this name.
                **kwargs | {"return_dict": True},
            )
            return TiDAROutput(**{name: output.get(name) for name in ("logits", CACHE, "hidden_states", "attentions")})

        if obstacle := why_no_losses(self, kwargs | {"cache": cache}):
            raise ValueError(f"The loss with {obstacle} {NEEDS_PACKAGE}")
        embeds = self.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
        is_real = torch.ones_like(labels, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        if not labels.shape == is_real.shape == embeds.shape[:2]:
            raise ValueError(f"labels and attention_mask must have the shape {tuple(embeds.shape[:2])}.")
        positions = is_real.cumsum(1) - 1 if position_ids is None else position_ids.expand_as(labels)
        if (positions * is_real).max() >= (limit := num_positions(self.backbone.config)):
            raise ValueError(f"A row is longer than the model's {limit} positions.")
        num_labels = kwargs.get("num_items_in_batch")
        logits, ar_loss, diffusion_loss = losses(self, embeds, labels, is_real, positions, num_labels)
        loss: Any = (self.config.alpha * ar_loss + diffusion_loss) / (1 + self.config.alpha)
        return TiDAROutput(loss, logits, ar_loss=ar_loss, diffusion_loss=diffusion_loss)  # type: ignore[arg-type]

    # Generation. `generate` is Transformers' own, and calls these.

    def _prepare_generation_config(self, generation_config: Any, **kwargs: Any) -> Any:
        """Takes the package's options: from the arguments, or else from the given config, or else the saved one."""
        refuse_images(self, kwargs)
        given = {name: kwargs.pop(name, None) for name in OPTION_NAMES}
        config, inputs = super()._prepare_generation_config(generation_config, **kwargs)  # type: ignore[misc]
        for name, value in given.items():
            candidates = value, getattr(generation_config, name, None), getattr(self.generation_config, name, None)
            setattr(config, name, next((found for found in candidates if found is not None), None))
        options = vars(config)
        if options["beta"] not in (None, 1):
            raise ValueError(f"beta={options['beta']} {NEEDS_PACKAGE}")
        if given["runner"] not in (None, "auto", "plain"):
            raise ValueError(f"runner={given['runner']!r} {NEEDS_PACKAGE}")
        if options["drafting"] not in (None, "auto", "quadratic", "linear", "tree", "off"):
            raise ValueError(f"There is no drafting={options['drafting']!r}.")
        return config, inputs

    def _sample(
        self,
        input_ids: Any,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        """The loop for greedy decoding and for sampling. Beam search and other modes keep Transformers' loops."""
        config = generation_config
        if reason := "synced_gpus" if synced_gpus else why_not_drafting(self, input_ids, config, inputs):
            arguments = input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer
            output: Any = GenerationMixin._sample(self, *arguments, **inputs)  # type: ignore[arg-type]
            if not config.return_dict_in_generate:
                return output
            rows, steps = len(input_ids), output.sequences.shape[1] - input_ids.shape[1]
            stats = DraftStats(rows * steps, steps, [rows * steps], [["model"] * steps] * rows, "stock", reason)
            return TiDARGenerateOutput(**output, draft_stats=stats)

        text = Text(input_ids, logits_processor, stopping_criteria, config, streamer)
        cache, stats = decode(self, text)
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return text.ids
        fields: Any = {"sequences": text.ids, "scores": text.scores, "logits": text.logits, CACHE: cache}
        return TiDARGenerateOutput(**fields, draft_stats=stats)

    def prepare_inputs_for_generation(self, input_ids: Any, inputs_embeds: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        return self.backbone.prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)

    def generate_batch(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_images(self, kwargs, inputs)
        return super().generate_batch(inputs, *args, **kwargs)  # type: ignore[misc]

    # Loading and saving.

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """Loads as any model does, but gives no saved weight random values. What was frozen stays frozen."""
        loaded: Any = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        model, report = loaded
        # A setting such as `drafter_rank` may ask for new weights, but only of the drafter.
        for name in sorted(report["missing_keys"]):
            if name.startswith("backbone."):
                raise ValueError(f"This checkpoint is damaged: it lacks the tensor {name}.")
            if any(other.startswith("drafter.updates.") for other in report["unexpected_keys"]):
                raise ValueError(f"This Transformers orders the layers of {name} otherwise. That {NEEDS_PACKAGE}")
        if model.config.freeze_backbone:
            model.backbone.requires_grad_(False)
        if getattr(model.config, "vision_language_config", None) and model.name_or_path not in ("", "None"):
            model.vision_files = VisionFiles(model.name_or_path, kwargs)
        return (model, report) if output_loading_info else model

    @staticmethod
    def _load_pretrained_model(model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any) -> Any:
        """Looks at the saved tensors before Transformers reads them."""

        def read(device: str) -> dict[str, Tensor]:
            parts = [load_state_dict(file, map_location=device) for file in checkpoint_files or ()]
            return {name: tensor for part in parts for name, tensor in part.items()}

        dtypes = {name: tensor.dtype for name, tensor in read("meta").items()}
        is_saved_in_half = model.dtype.itemsize == 2 and model.dtype in dtypes.values()
        if is_saved_in_half and dtypes.get("drafter.mask_embeddings.weight") == torch.float32:
            model.drafter.float()
        if any(name.endswith(".numbers") for name in dtypes):
            warnings.warn("Without the package modeling-tidar, the quantized weights are widened.", stacklevel=1)
            state_dict = widened(model, read("cpu"))
        return PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, *args, **kwargs)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, MaskLoRAs | PreviousTokenHead):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def initialize_weights(self) -> None:
        self.backbone.initialize_weights()  # As part of custom code, it would skip some buffers, as in Falcon-H1.
        super().initialize_weights()

    def save_pretrained(self, save_directory: Any, is_main_process: bool = True, *args: Any, **kwargs: Any) -> None:
        if self.should_save_on_this_rank(is_main_process):
            set_aside_other_code(Path(save_directory))
        # Trainer cannot resume from the older tensor names under which mixtures of experts are saved by default.
        kwargs.setdefault("save_original_format", False)
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
        is_whole = Path(save_directory, "config.json").exists()  # An adapter is saved without its model.
        if self.vision_files and is_whole and self.should_save_on_this_rank(is_main_process):
            self.vision_files.save(Path(save_directory))

    def to_backbone(self) -> PreTrainedModel:
        """Returns a copy of the AR side as the stock model, which any engine can load."""
        stock = copy.deepcopy(self.backbone).requires_grad_(True)
        stock.generation_config = copy.deepcopy(self.generation_config)
        for name in OPTION_NAMES:
            vars(stock.generation_config).pop(name, None)
        return stock

    # What Transformers and TRL ask of a model.

    @property
    def base_model(self) -> nn.Module:
        return decoder_of(self.backbone) if hasattr(self, "backbone") else self

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.backbone.set_input_embeddings(value)

    def get_output_embeddings(self) -> nn.Module:
        return self.backbone.get_output_embeddings()

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        self.backbone.set_output_embeddings(new_embeddings)

    def add_model_tags(self, tags: list[str] | str) -> None:
        """TRL's trainers show themselves only by their tags. They compute a loss of their own, on the AR side alone."""
        if not isinstance(tags, str) and "trl" in tags:
            raise ValueError(f"Training under TRL {NEEDS_PACKAGE}")
        super().add_model_tags(tags)

    # What only the package can do.

    def optimize_for_generation(self, weights: str | None = None) -> Any:
        if weights is not None:
            raise ValueError(f"weights={weights!r} {NEEDS_PACKAGE}")
        warnings.warn(f"A faster runner {NEEDS_PACKAGE}", stacklevel=2)
        return self

    @classmethod
    def from_backbone(cls, *args: Any, **kwargs: Any) -> Any:
        raise ImportError(f"This method {NEEDS_PACKAGE}")

    save_drafter = push_drafter = from_backbone


# 8. The hand-over #####################################################################################################


def installed_format_version() -> int:
    """Returns the newest format that the installed package reads, or 0 without the package.

    This reads the number in its source. An import would register the package for all later loads, even if too old.
    """
    spec = importlib.util.find_spec("modeling_tidar")
    if spec is None or spec.origin is None or not spec.submodule_search_locations:
        return 0
    source = Path(spec.origin).with_name("configuration_tidar.py").read_text(encoding="utf-8")
    found = re.search(r"^FORMAT_VERSION = (\d+)$", source, re.MULTILINE)
    return int(found[1]) if found else 0


# The package's model gives the same results, much faster. To run this file even so, as after an edit, delete this.
if installed_format_version() >= FORMAT_VERSION:
    try:  # Transformers demands every package that a file imports outside a `try`.
        from modeling_tidar import TiDARForCausalLM  # type: ignore[assignment]  # noqa: F401
    except ImportError as error:
        warnings.warn(f"The package modeling-tidar is installed, but cannot be imported: {error}", stacklevel=1)
