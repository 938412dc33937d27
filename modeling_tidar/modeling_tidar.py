"""`TiDARForCausalLM`: a stock causal LM, and a drafter that guesses its next tokens in the same forward."""

import copy
import os
import warnings
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedModel, initialization
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from .backbone import OutputHead, attention_masks, fingerprint, map_masks
from .blocks import IGNORE, hang_blocks
from .compat import CACHE
from .configuration_tidar import SETTING_NAMES, SIZE_NAMES, TiDARConfig
from .drafter import Drafter, LowRank, MaskedDecoder, PreviousTokenHead
from .drafter_files import read_drafter, write_drafter
from .generation import TiDARGenerationMixin
from .layout import Layout
from .loss import correct_slots, router_loss, summed_losses
from .options import OPTION_NAMES
from .probe import check_backbone


@dataclass
class TiDAROutput(CausalLMOutputWithPast):
    """The usual output, with the two parts of the loss. `logits` are the AR logits of the tokens given."""

    ar_loss: Tensor | None = None
    diffusion_loss: Tensor | None = None


class TiDARForCausalLM(PreTrainedModel, TiDARGenerationMixin):
    """A causal LM that drafts by diffusion and checks its guesses autoregressively, in one forward."""

    config: TiDARConfig
    config_class = TiDARConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _supports_sdpa = True
    # Makes `save_pretrained` copy this file, and those it imports, into the checkpoint.
    _auto_class: Any = "AutoModelForCausalLM"

    def __init__(self, config: TiDARConfig, _backbone: Any = None) -> None:
        config._check()
        attention = config._attn_implementation
        if "flash" in (attention or ""):
            raise ValueError(f"attn_implementation={attention!r} cannot take TiDAR's mask. Use 'sdpa' or 'eager'.")
        super().__init__(config)
        is_new = _backbone is None
        if is_new:
            # `from_pretrained` and `from_config` pass their dtype down as the default one.
            _backbone = AutoModelForCausalLM.from_config(
                config.text_config, dtype=torch.get_default_dtype(), attn_implementation=attention
            )
        self.backbone: Any = _backbone
        config.text_config = self.backbone.config
        config.auto_map = {
            "AutoConfig": "configuration_tidar.TiDARConfig",
            **dict.fromkeys(("AutoModel", "AutoModelForCausalLM"), "modeling_tidar.TiDARForCausalLM"),
        }
        self.drafter = Drafter(config, self.backbone)
        width = self.drafter.mask_embeddings.embedding_dim
        self.input_projection = nn.Linear(config.d_input, width) if config.d_input else None
        self.post_init()
        self._freeze()
        # Loading builds the model without weights, from a checkpoint that has passed this check before.
        if is_new and self.backbone.device.type != "meta":
            check_backbone(self)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, LowRank | PreviousTokenHead):
            module.reset_parameters()
        elif isinstance(module, nn.Embedding):
            initialization.normal_(module.weight, std=0.02)
        else:
            super()._init_weights(module)

    def _freeze(self) -> None:
        if self.config.freeze_backbone:
            self.backbone.requires_grad_(False)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Loads a checkpoint as any Transformers model does. What was frozen stays frozen."""
        loaded: Any = super().from_pretrained(*args, **kwargs)
        (loaded[0] if isinstance(loaded, tuple) else loaded)._freeze()
        return loaded

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        """Saves a checkpoint as any Transformers model does, with the code that `trust_remote_code` runs."""
        # A generation config marked as derived from the model's would load without `drafting` and our other options.
        self.generation_config._from_model_config = False
        if self.config.freeze_backbone and not self.config.backbone_fingerprint:
            self.config.backbone_fingerprint = fingerprint(self.backbone)
        # Trainer cannot resume from the older tensor names under which mixtures of experts are saved by default.
        kwargs.setdefault("save_original_format", False)
        return super().save_pretrained(*args, **kwargs)

    @classmethod
    def from_backbone(
        cls,
        backbone: str | os.PathLike[str] | PreTrainedModel,
        *,
        drafter: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Converts a stock causal LM, and returns the result in eval mode.

        Args:
            backbone: A Hub id, a folder, or a model, which is copied.
            drafter: A folder or Hub id that holds a drafter trained for this backbone, or "bundled".
            kwargs: Arguments of `TiDARConfig`, such as `block_size` and `freeze_backbone`. The others, such as
                `dtype`, go to the backbone's `from_pretrained`.
        """
        settings = {name: kwargs.pop(name) for name in SETTING_NAMES if name in kwargs}
        for name in kwargs.keys() & SIZE_NAMES:
            raise ValueError(f"{name}={kwargs[name]!r} was given beside a backbone, which has its own sizes.")
        saved = None if drafter is None else read_drafter(drafter)
        settings = settings if saved is None else saved.settings(settings)
        with warnings.catch_warnings(action="ignore"):
            TiDARConfig(**settings)  # Refuses a bad setting before the download.
        stock = _own_backbone(backbone, kwargs)
        if saved is not None:
            saved.check_made_for(stock)
        config = TiDARConfig(stock.config, dtype=stock.dtype, **settings)
        config.backbone_fingerprint = fingerprint(stock) if config.freeze_backbone else None
        for module in stock.modules():
            module._is_hf_initialized = True
        model = cls(config, _unfrozen(stock))
        model.generation_config = copy.deepcopy(stock.generation_config)
        if model.generation_config.use_cache is False:
            model.generation_config.use_cache = True  # Fine-tuning often leaves it off, and drafting needs it.
        for added in filter(None, (model.drafter, model.input_projection)):
            added.to(stock.device, stock.dtype)
        if saved is not None:
            model.drafter.load_state_dict(saved.weights)
        else:
            with torch.no_grad():
                ids = torch.arange(min(1024, config.vocab_size), device=stock.device)
                model.drafter.mask_embeddings.weight += stock.get_input_embeddings()(ids).mean(0)
        check_backbone(model)
        return model.eval()

    def to_backbone(self) -> PreTrainedModel:
        """Returns a copy of the AR side as the stock model, which any engine can load."""
        stock = _unfrozen(copy.deepcopy(self.backbone))
        stock.generation_config = copy.deepcopy(self.generation_config)
        for name in OPTION_NAMES:
            vars(stock.generation_config).pop(name, None)
        return stock

    def save_drafter(self, folder: str | os.PathLike[str], *, int8: bool = False) -> None:
        """Saves the drafter of a frozen backbone alone, for `from_backbone(..., drafter=folder)`.

        `int8` stores its matrices in 8 bits, with a scale for each row.
        """
        self.config.backbone_fingerprint = self.config.backbone_fingerprint or fingerprint(self.backbone)
        write_drafter(self.config, self.drafter, folder, int8)

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.backbone.set_input_embeddings(value)

    def get_output_embeddings(self) -> nn.Module:
        return self.backbone.get_output_embeddings()

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        self.backbone.set_output_embeddings(new_embeddings)

    def _embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        if inputs_embeds is None:
            return self.get_input_embeddings()(input_ids)
        width = self.config.d_input or self.drafter.mask_embeddings.embedding_dim
        if inputs_embeds.shape[-1] != width:
            raise ValueError(f"inputs_embeds must be {width} wide, got {inputs_embeds.shape[-1]}. See d_input.")
        return inputs_embeds if self.input_projection is None else self.input_projection(inputs_embeds)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Without `labels`, the backbone's own causal pass. With them, the rows and their blocks, and both losses.

        `cache` and `past_key_values` are two names for one argument.
        """
        if step := kwargs.pop("_step", None):
            # Drafting comes through here so that hooks on this module see each of its forwards.
            return step()
        cache = past_key_values if cache is None else cache
        embeds = self._embed(input_ids, inputs_embeds)
        if labels is not None:
            if cache is not None:
                raise ValueError("labels cannot go with a cache: the loss needs whole rows.")
            return self._score(embeds, attention_mask, position_ids, labels, **kwargs)
        if "num_items_in_batch" in kwargs and self.training:
            raise ValueError(
                "Trainer took the labels away from the model, so only the AR side would learn. TiDAR computes its "
                "own loss: leave label_smoothing_factor and compute_loss_func unset."
            )
        if position_ids is None:
            self._check_length(embeds.shape[1], "row")
        output = self.backbone(
            inputs_embeds=embeds,
            attention_mask=attention_mask,
            position_ids=position_ids,
            use_cache=use_cache,
            logits_to_keep=logits_to_keep,
            return_dict=True,
            **{CACHE: cache},
            **kwargs,
        )
        return TiDAROutput(**{name: output.get(name) for name in ("logits", CACHE, "hidden_states", "attentions")})

    def _score(
        self,
        embeds: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        labels: Tensor,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> TiDAROutput:
        config = self.config
        for name, given in (("labels", labels), ("attention_mask", attention_mask)):
            if given is not None and given.shape != embeds.shape[:2]:
                raise ValueError(f"{name} must have shape {tuple(embeds.shape[:2])}, got {tuple(given.shape)}.")
        layout, targets = hang_blocks(config, labels.to(embeds.device), attention_mask, position_ids, self.training)
        tokens, masks, output = self._run_rows(embeds, layout, **kwargs)
        if self.drafter.head is not None:
            masks = correct_slots(self.drafter.head, masks, embeds, targets)
        head = OutputHead(self.backbone)
        logits = None if self.training and config.loss_chunk_size else head(tokens)
        sums = summed_losses(head, tokens, masks, targets, logits, config.distillation, config.loss_chunk_size)
        count = (targets.labels != IGNORE).sum() if num_items_in_batch is None else num_items_in_batch
        ar_loss, diffusion_loss = (total / torch.as_tensor(count).to(total).clamp(min=1) for total in sums)
        width = embeds.shape[1]
        loss = (config.alpha * ar_loss + diffusion_loss) / (1 + config.alpha)
        if output.get("router_logits"):
            loss = loss + router_loss(self.backbone, output.router_logits, tokens, attention_mask)
        return TiDAROutput(
            loss=loss,
            logits=logits,
            hidden_states=output.hidden_states and tuple(layer[:, :width] for layer in output.hidden_states),
            attentions=output.attentions and tuple(layer[..., :width, :width] for layer in output.attentions),
            ar_loss=ar_loss,
            diffusion_loss=diffusion_loss,
        )

    def _run_rows(self, embeds: Tensor, layout: Layout, **kwargs: Any) -> tuple[Tensor, Tensor, Any]:
        """Returns the hidden states of the tokens and of the masks, and the decoder's output that holds the tokens."""
        width = embeds.shape[1]
        slots = self.drafter.append_masks(embeds, layout.anchors.shape[1])
        masks = attention_masks(self.backbone.config, layout, embeds.dtype)
        decoder = MaskedDecoder(self.backbone.base_model, self.drafter, **kwargs)

        def run(part: Tensor, start: int, cache: DynamicCache | None) -> Any:
            stop = start + part.shape[1]
            return decoder(
                part,
                width - start,
                attention_mask=map_masks(lambda mask: mask[:, :, start:stop, :stop], masks),
                position_ids=layout.slot_positions[:, start:stop],
                use_cache=cache is not None,
                return_dict=True,
                **{CACHE: cache},
            )

        tokens_learn = embeds.requires_grad or any(weight.requires_grad for weight in self.backbone.parameters())
        # Gradient checkpointing drops the cache that the second of two passes would need.
        checkpoints = any(getattr(module, "gradient_checkpointing", False) for module in self.backbone.modules())
        if tokens_learn or checkpoints:
            output = run(slots, 0, None)
            tokens, hidden = output.last_hidden_state[:, :width], output.last_hidden_state[:, width:]
        else:
            # Tokens never see masks, so over a frozen backbone they need no backward pass.
            cache = DynamicCache()
            output = run(embeds, 0, cache)
            tokens, hidden = output.last_hidden_state, run(slots[:, width:], width, cache).last_hidden_state
        return tokens, hidden.unflatten(1, (-1, self.config.block_size)), output


def _unfrozen(stock: Any) -> Any:
    for weight in stock.parameters():
        weight.requires_grad_(weight.is_floating_point())
    return stock


def _own_backbone(backbone: Any, kwargs: dict[str, Any]) -> Any:
    """Returns a stock model that nobody else holds."""
    if not isinstance(backbone, nn.Module):
        return AutoModelForCausalLM.from_pretrained(backbone, **kwargs)
    if not isinstance(backbone, PreTrainedModel) or backbone.get_output_embeddings() is None:
        raise ValueError(f"The backbone must be a causal LM with its output layer, got {type(backbone).__name__}.")
    for name in kwargs.keys() - {"dtype", "attn_implementation"}:
        raise ValueError(f"{name}={kwargs[name]!r} is no setting of TiDARConfig, and the backbone is already loaded.")
    stock: Any = copy.deepcopy(backbone)
    if (dtype := kwargs.get("dtype")) not in (None, "auto"):
        stock.config.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        # Buffers keep their dtype, as they do in `from_pretrained`: rotary frequencies need float32.
        for weight in stock.parameters():
            weight.data = weight.data.to(stock.config.dtype)
    if attention := kwargs.get("attn_implementation"):
        stock.set_attn_implementation(attention)
    return stock
