"""`TiDARForCausalLM`: a stock causal LM, and a drafter that guesses its next tokens in the same forward."""

import copy
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel, initialization
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from .attention_masks import check_attention
from .card import fill_card
from .compat import CACHE
from .configuration_tidar import SETTING_NAMES, SIZE_NAMES, TiDARConfig
from .drafter import Drafter, LowRank, PreviousTokenHead
from .drafter_files import push_drafter, read_drafter, write_drafter
from .fingerprint import fingerprint
from .generation import TiDARGenerationMixin
from .loss import joint_loss
from .options import OPTION_NAMES
from .positions import check_length
from .probe import check_backbone
from .scoring import Scores, score
from .sft import LABELS_TAKEN, meet_trainer, sft_output

_HUB_ARGUMENTS = ("token", "cache_dir", "local_files_only", "force_download")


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
    _supports_flex_attn = True
    # Makes `save_pretrained` copy this file, and those it imports, into the checkpoint.
    _auto_class: Any = "AutoModelForCausalLM"

    def __init__(self, config: TiDARConfig, _backbone: Any = None) -> None:
        config._check()
        attention = config._attn_implementation
        check_attention(attention)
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
        self.add_model_tags("tidar")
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

    def _update_fingerprint(self) -> None:
        """A merged adapter may have changed the weights. Offloaded or sharded ones give fewer values, or none."""
        if self.config.freeze_backbone:
            self.config.backbone_fingerprint = max(
                fingerprint(self.backbone), self.config.backbone_fingerprint or [], key=len
            )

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
        self._update_fingerprint()
        # Trainer cannot resume from the older tensor names under which mixtures of experts are saved by default.
        kwargs.setdefault("save_original_format", False)
        if (own := type(self)).__module__.startswith("torch."):
            # FSDP has given the model a subclass. Under its name, Transformers would copy PyTorch's files for ours.
            own.__module__, own.__name__ = own.__bases__[-1].__module__, own.__bases__[-1].__name__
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
                `dtype`, go to the backbone's `from_pretrained`. `token`, `cache_dir`, `local_files_only` and
                `force_download` hold for the drafter too.
        """
        settings = {name: kwargs.pop(name) for name in SETTING_NAMES if name in kwargs}
        for name in kwargs.keys() & SIZE_NAMES:
            raise ValueError(f"{name}={kwargs[name]!r} was given beside a backbone, which has its own sizes.")
        hub = {name: kwargs.pop(name) for name in _HUB_ARGUMENTS if name in kwargs}
        saved = None if drafter is None else read_drafter(drafter, **hub)
        settings = settings if saved is None else saved.settings(settings)
        with warnings.catch_warnings(action="ignore"):
            TiDARConfig(**settings)  # Refuses a bad setting before the download.
        stock = _own_backbone(backbone, kwargs, hub)
        if saved is not None:
            saved.check_made_for(stock)
        config = TiDARConfig(stock.config, dtype=stock.dtype, **settings)
        for module in stock.modules():
            module._is_hf_initialized = True
        model = cls(config, _unfrozen(stock))
        model._update_fingerprint()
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
        self._update_fingerprint()
        write_drafter(self.config, self.drafter, folder, int8)

    def push_drafter(
        self, repo_id: str, *, int8: bool = False, private: bool | None = None, token: str | None = None
    ) -> str:
        """Uploads what `save_drafter` writes, with a card, to the Hub. Returns the address of the commit."""
        return push_drafter(lambda folder: self.save_drafter(folder, int8=int8), self.config, repo_id, private, token)

    def _upload_modified_files(self, working_dir: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if (card := Path(working_dir) / "README.md").exists():
            fill_card(card, self.config, repo_id, drafter_alone=False)
        return super()._upload_modified_files(working_dir, repo_id, *args, **kwargs)

    def add_model_tags(self, tags: list[str] | str) -> None:
        super().add_model_tags(tags)
        meet_trainer(self, tags)

    @property
    def base_model(self) -> nn.Module:
        """The decoder without its output layer, as in any causal LM."""
        return self.backbone.base_model if "backbone" in self._modules else self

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
            count, for_sft = kwargs.pop("num_items_in_batch", None), kwargs.pop("_for_sft", False)
            scores = score(self, embeds, attention_mask, position_ids, labels, for_sft, **kwargs)
            return sft_output(scores, self.config.alpha) if for_sft else self._summed(scores, count)
        if "num_items_in_batch" in kwargs and self.training:
            raise ValueError(LABELS_TAKEN)
        if position_ids is None:
            check_length(self.backbone.config, embeds.shape[1], "row")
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

    def _summed(self, scores: Scores, count: Tensor | int | None) -> TiDAROutput:
        """`count` is the number of labels in the whole of an accumulated or distributed batch."""
        count = torch.as_tensor(scores.labelled.sum() if count is None else count)
        ar_loss, diffusion_loss = scores.by_label.sum(1) / count.to(scores.by_label).clamp(min=1)
        loss = joint_loss(ar_loss, diffusion_loss, self.config.alpha)
        if scores.router_loss is not None:
            loss = loss + self.backbone.router_aux_loss_coef * scores.router_loss
        output, width = scores.output, scores.labelled.shape[1]
        return TiDAROutput(
            loss=loss,
            logits=scores.logits,
            hidden_states=output.hidden_states and tuple(layer[:, :width] for layer in output.hidden_states),
            attentions=output.attentions and tuple(layer[..., :width, :width] for layer in output.attentions),
            ar_loss=ar_loss,
            diffusion_loss=diffusion_loss,
        )


def _unfrozen(stock: Any) -> Any:
    for weight in stock.parameters():
        weight.requires_grad_(weight.is_floating_point())
    return stock


def _own_backbone(backbone: Any, kwargs: dict[str, Any], hub: dict[str, Any]) -> Any:
    """Returns a stock model that nobody else holds."""
    if not isinstance(backbone, nn.Module):
        return AutoModelForCausalLM.from_pretrained(backbone, **kwargs, **hub)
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
