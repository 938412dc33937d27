"""`TiDARForCausalLM`: a stock causal LM, and a drafter that guesses its next tokens in the same forward."""

import copy
import functools
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Cache, PreTrainedModel, initialization
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from .backbone.adapter import Backbone
from .backbone.attention_masks import check_attention
from .backbone.fingerprint import fingerprint
from .checkpoints.alone import load_alone, names_a_drafter
from .checkpoints.card import fill_card, hide_local_paths
from .checkpoints.conversion import HUB_ARGUMENTS, own_backbone, settings_of, source_of, unfrozen
from .checkpoints.downloads import naming_refusals, place_in
from .checkpoints.drafter_files import push_drafter, read_drafter, write_drafter
from .checkpoints.remote_code import write_code
from .checkpoints.wrappers import check_text_only, renames_of_stock_adapter
from .checks import check_choice
from .configuration_tidar import SETTING_NAMES, SIZE_NAMES, TiDARConfig
from .drafter.parts import ModelParts
from .drafter.weights import Drafter, MaskLoRAs, PreviousTokenHead, first_not_finite
from .generation.mixin import TiDARGenerationMixin
from .generation.options import OPTION_NAMES
from .internals import CACHE, ModelOverrides, attention_of, keep_own_entries, mark_initialized
from .objective.loss import joint_loss
from .objective.scoring import Scores, score
from .objective.sft import LABELS_TAKEN, SFTOutput, meet_trainer, sft_output
from .runners.probe import check_backbone


@dataclass
class TiDAROutput(CausalLMOutputWithPast):
    """The usual output, with the two parts of the loss. `logits` are the AR logits of the tokens given."""

    ar_loss: Tensor | None = None
    diffusion_loss: Tensor | None = None


class TiDARForCausalLM(ModelOverrides, TiDARGenerationMixin):
    """A causal LM that drafts by diffusion and checks its guesses autoregressively, in one forward."""

    config: TiDARConfig
    config_class = TiDARConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True

    def __init__(self, config: TiDARConfig, _backbone: PreTrainedModel | None = None) -> None:
        config._check()
        attention = attention_of(config)
        check_attention(attention)
        super().__init__(config)
        is_new = _backbone is None
        if _backbone is None:
            # `from_pretrained` and `from_config` pass their dtype down as the default one.
            _backbone = AutoModelForCausalLM.from_config(
                config.text_config, dtype=torch.get_default_dtype(), attn_implementation=attention
            )
        self.backbone: PreTrainedModel = _backbone
        config.text_config = self.backbone.config
        config.auto_map = {
            "AutoConfig": "configuration_tidar.TiDARConfig",
            **dict.fromkeys(("AutoModel", "AutoModelForCausalLM"), "modeling_tidar.TiDARForCausalLM"),
        }
        self.drafter = Drafter(
            Backbone(self.backbone),
            config.block_size,
            config.drafter_rank,
            config.previous_token_head,
            config.head_reach,
        )
        width = self.drafter.mask_embeddings.embedding_dim
        self.input_projection = nn.Linear(config.d_input, width) if config.d_input else None
        # In half precision small steps round to nothing. But FSDP needs one dtype for all weights that train.
        dtype = self.backbone.dtype
        self._move_added(torch.promote_types(dtype, torch.float32) if config.freeze_backbone else dtype)
        self.post_init()
        self._freeze()
        self.add_model_tags("tidar")
        # Loading builds the model without weights, from a checkpoint that has passed this check before.
        if is_new and self.backbone.device.type != "meta":
            check_backbone(self._parts)

    @property
    def _parts(self) -> ModelParts:
        return ModelParts(self, Backbone(self.backbone), self.drafter)

    def _move_added(self, to: torch.dtype | torch.device) -> None:
        """Casts or moves the weights that TiDAR adds to the backbone."""
        for added in filter(None, (self.drafter, self.input_projection)):
            added.to(to)

    def _keep_precision(self, saved: Mapping[str, Tensor]) -> None:
        """Before loading: a float32 drafter that was saved beside a half-precision backbone stays in float32."""
        masks = saved.get("drafter.mask_embeddings.weight")
        is_half = any(tensor.dtype == self.dtype for tensor in saved.values()) and self.dtype.itemsize == 2
        if is_half and masks is not None and masks.dtype == torch.float32 and not hasattr(self, "unshard"):
            self.drafter.float()

    def _initialize(self, module: nn.Module) -> bool:
        """Gives a module of the drafter its first weights. Returns False for any other module."""
        if isinstance(module, MaskLoRAs | PreviousTokenHead):
            module.reset_parameters()
        elif isinstance(module, nn.Embedding):
            initialization.normal_(module.weight, std=0.02)
        return isinstance(module, MaskLoRAs | PreviousTokenHead | nn.Embedding)

    def initialize_weights(self) -> None:
        """As part of custom code, the backbone would skip buffers that a parent module fills, as in Falcon-H1."""
        self.backbone.initialize_weights()
        super().initialize_weights()

    def _renames(self, saved: Collection[str]) -> dict[str, str]:
        """Prepares to load tensors with the `saved` names, and returns the present name of each that has another."""
        return self.drafter.renames(saved) | renames_of_stock_adapter(self.backbone, saved)

    def _freeze(self) -> None:
        if self.config.freeze_backbone:
            self.backbone.requires_grad_(False)

    def _update_fingerprint(self) -> None:
        """Samples a frozen backbone again, since a merged adapter may have changed it.

        Offloaded or sharded weights give fewer values, and then the old sample stays.
        """
        if self.config.freeze_backbone:
            self.config.backbone_fingerprint = max(
                fingerprint(self.backbone), self.config.backbone_fingerprint or [], key=len
            )

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Loads a checkpoint as any Transformers model does, or a drafter with the backbone that it was made for.

        What was frozen stays frozen.
        """
        source = args[0] if args else kwargs.pop("pretrained_model_name_or_path")
        if names_a_drafter(source, kwargs):
            return load_alone(cls.from_backbone, source, kwargs)
        with naming_refusals(source):
            loaded: Any = super().from_pretrained(source, *args[1:], **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model._freeze()
        weights = dict(model.drafter.named_parameters())
        # Offloaded weights are not at hand, and reading sharded ones would wait for the other processes.
        at_hand = {name: own for name, own in weights.items() if not (own.is_meta or hasattr(own, "device_mesh"))}
        if name := first_not_finite(at_hand):
            message = f"This checkpoint's drafter cannot guess: {name} holds values that are not finite."
            warnings.warn(message, stacklevel=2)
        return loaded

    @classmethod
    def is_remote_code(cls) -> bool:
        """Whether Transformers is to copy this class's file into checkpoints. Only a user's subclass needs that.

        It cannot follow our imports into packages, so `save_pretrained` writes our code. FSDP makes a subclass too.
        """
        return cls.__module__ != __name__ and not cls.__module__.startswith("torch.")

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Saves a checkpoint as any Transformers model does, with the code that `trust_remote_code` runs."""
        keep_own_entries(self.generation_config)
        self._update_fingerprint()
        # Trainer cannot resume from the older tensor names under which mixtures of experts are saved by default.
        kwargs.setdefault("save_original_format", False)
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
        if self.should_save_on_this_rank(is_main_process) and os.path.isdir(save_directory):
            write_code(Path(__file__), save_directory)

    @classmethod
    def from_backbone(
        cls,
        backbone: str | os.PathLike[str] | PreTrainedModel,
        *,
        drafter: str | os.PathLike[str] | None = None,
        drafter_revision: str | None = None,
        drafter_subfolder: str | None = None,
        strict_drafter: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Converts a stock causal LM, and returns the result in eval mode.

        Args:
            backbone: A Hub id, a folder, or a model, which is copied. Of a multimodal model it takes the language
                model, and a PEFT adapter is merged into its base model.
            drafter: A folder or Hub id that holds a drafter trained for this backbone, or "bundled".
            drafter_revision: The branch, tag or commit of the drafter's repository.
            drafter_subfolder: The drafter's folder within that.
            strict_drafter: False also takes a drafter that was made for a backbone with other weights, such as the
                model that this one was fine-tuned or quantized from.
            kwargs: Arguments of `TiDARConfig`, such as `block_size` and `freeze_backbone`. The others, such as
                `dtype`, go to the backbone's `from_pretrained`. `token`, `cache_dir`, `local_files_only` and
                `force_download` hold for the drafter too.
        """
        settings = {name: kwargs.pop(name) for name in SETTING_NAMES if name in kwargs}
        for name in kwargs.keys() & SIZE_NAMES:
            raise ValueError(f"{name}={kwargs[name]!r} was given beside a backbone, which has its own sizes.")
        hub = {name: kwargs.pop(name) for name in HUB_ARGUMENTS if name in kwargs}
        check_choice("strict_drafter", strict_drafter, (True, False))
        place = place_in({"revision": drafter_revision, "subfolder": drafter_subfolder})
        if place and drafter in (None, "bundled"):
            raise ValueError(f"drafter_{min(place)} needs a Hub id or a folder as drafter, got {drafter!r}.")
        sizes = functools.partial(settings_of, backbone, kwargs, hub)
        saved = None if drafter is None else read_drafter(drafter, sizes, **place, **hub)
        settings = settings if saved is None else saved.settings(settings)
        with warnings.catch_warnings(action="ignore"):
            TiDARConfig(**settings)  # Refuses a bad setting before the download.
        stock = own_backbone(backbone, kwargs, hub)
        if saved is not None:
            saved.check_made_for(stock, strict_drafter)
        config = TiDARConfig(stock.config, dtype=stock.dtype, **settings)
        config.backbone_source = source_of(backbone, kwargs, hub) if config.freeze_backbone else None
        mark_initialized(stock)
        model = cls(config, unfrozen(stock))
        model._update_fingerprint()
        model.generation_config = copy.deepcopy(stock.generation_config)
        if model.generation_config.use_cache is False:
            model.generation_config.use_cache = True  # Fine-tuning often leaves it off, and drafting needs it.
        model._move_added(stock.device)
        if saved is not None:
            model.drafter.load_state_dict(saved.weights)
        else:
            with torch.no_grad():
                ids = torch.arange(min(1024, config.vocab_size), device=stock.device)
                model.drafter.mask_embeddings.weight += Backbone(stock).embed(ids).mean(0)
            model.drafter.mark_untrained()
        del saved  # The probe brings the backbone's weights into memory, which sets the peak.
        check_backbone(model._parts)
        return model.eval()

    def to_backbone(self) -> PreTrainedModel:
        """Returns a copy of the AR side as the stock model, which any engine can load."""
        stock = unfrozen(copy.deepcopy(self.backbone))
        stock.generation_config = copy.deepcopy(self.generation_config)
        for name in OPTION_NAMES:
            vars(stock.generation_config).pop(name, None)
        return stock

    def save_drafter(self, folder: str | os.PathLike[str], *, int8: bool = False) -> None:
        """Saves the drafter of a frozen backbone alone, for `from_pretrained` or `from_backbone(..., drafter=folder)`.

        `int8` stores its matrices in 8 bits, with a scale for each row.
        """
        self._update_fingerprint()
        write_drafter(self.config, self.drafter, folder, int8)

    def push_drafter(
        self, repo_id: str, *, int8: bool = False, private: bool | None = None, token: str | None = None
    ) -> str:
        """Uploads what `save_drafter` writes, with a card, to the Hub. Returns the address of the commit."""
        return push_drafter(lambda folder: self.save_drafter(folder, int8=int8), self.config, repo_id, private, token)

    def _before_upload(self, folder: str | os.PathLike[str], repo_id: str) -> None:
        write_code(Path(__file__), folder)
        hide_local_paths(Path(folder) / "config.json")
        if (card := Path(folder) / "README.md").exists():
            fill_card(card, self.config, repo_id, drafter_alone=False)

    def add_model_tags(self, tags: list[str] | str) -> None:
        super().add_model_tags(tags)
        meet_trainer(self, tags)

    @property
    def base_model(self) -> nn.Module:
        """The decoder without its output layer, as in any causal LM."""
        return Backbone(self.backbone).decoder if hasattr(self, "backbone") else self

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.backbone.set_input_embeddings(value)

    def get_output_embeddings(self) -> nn.Module:
        return self.backbone.get_output_embeddings()

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        self.backbone.set_output_embeddings(new_embeddings)

    def _embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        given = input_ids if inputs_embeds is None else inputs_embeds
        if given is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        if not given.numel():
            raise ValueError(f"The input is empty: it has the shape {tuple(given.shape)}.")
        if inputs_embeds is None:
            return Backbone(self.backbone).embed(given)
        width = self.config.d_input or self.drafter.mask_embeddings.embedding_dim
        if inputs_embeds.shape[-1] != width:
            raise ValueError(f"inputs_embeds must be {width} wide, got {inputs_embeds.shape[-1]}. See d_input.")
        if self.input_projection is None:
            return inputs_embeds
        return self.input_projection(inputs_embeds.to(self.input_projection.weight.dtype)).to(self.dtype)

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
    ) -> TiDAROutput | SFTOutput:
        """Without `labels`, the backbone's own causal pass. With them, the rows and their blocks, and both losses.

        `cache` and `past_key_values` are two names for one argument.
        """
        check_text_only(kwargs)
        cache = past_key_values if cache is None else cache
        embeds = self._embed(input_ids, inputs_embeds)
        if labels is not None:
            if cache is not None:
                raise ValueError("labels cannot go with a cache: the loss needs whole rows.")
            count, for_sft = kwargs.pop("num_items_in_batch", None), kwargs.pop("_for_sft", False)
            scores = score(
                self._parts, self.config, embeds, attention_mask, position_ids, labels, for_sft, input_ids, **kwargs
            )
            return sft_output(scores, self.config.alpha) if for_sft else self._summed(scores, count)
        if "num_items_in_batch" in kwargs and self.training:
            raise ValueError(LABELS_TAKEN)
        if position_ids is None:
            self._parts.backbone.positions.check(embeds.shape[1], "row")
        by_id = input_ids is not None and self._parts.backbone.reads_ids
        output = self.backbone(
            **({"input_ids": input_ids} if by_id else {"inputs_embeds": embeds}),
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
        """Averages the losses over `count` labels: those of the whole accumulated or distributed batch."""
        count = torch.as_tensor(scores.labelled.sum() if count is None else count)
        ar_loss, diffusion_loss = scores.by_label.sum(1) / count.to(scores.by_label).clamp(min=1)
        loss = joint_loss(ar_loss, diffusion_loss, self.config.alpha)
        if scores.router_loss is not None:
            loss = loss + self._parts.backbone.router_loss_weight * scores.router_loss
        width = scores.labelled.shape[1]
        states, attentions = (scores.output.get(name) for name in ("hidden_states", "attentions"))
        return TiDAROutput(
            loss=loss,
            logits=scores.logits,
            hidden_states=states and tuple(layer[:, :width] for layer in states),
            attentions=attentions and tuple(layer[..., :width, :width] for layer in attentions),
            ar_loss=ar_loss,
            diffusion_loss=diffusion_loss,
        )
