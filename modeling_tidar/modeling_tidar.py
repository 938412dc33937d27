"""`TiDARForCausalLM`: a stock causal LM, and a drafter that guesses its next tokens in the same forward."""

import copy
import os
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import CommitInfo
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import AutoModelForCausalLM, Cache, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import can_return_tuple

from .backbone.adapter import Backbone, unfrozen
from .backbone.attention_masks import check_attention
from .backbone.fingerprint import fingerprint
from .checkpoints.carried_code import AUTO_MAP, AUTO_MAP_FOR_IMAGES
from .checkpoints.drafter_files import write_drafter
from .checkpoints.model_files import save_checkpoint
from .checkpoints.publishing import push_checkpoint, push_drafter
from .checkpoints.renaming import present_names, warn_of_adapted_tower, warn_of_unadapted_layers
from .checkpoints.widening import NUMBERS, widened, with_whole_weights
from .checks import check_no_audio_or_video, drop_token_types
from .configuration_tidar import TiDARConfig
from .generation.batch import BatchGenerationMixin
from .generation.images import check_reads_images, has_placeholders
from .generation.options import OPTION_NAMES
from .generation.stock_images import check_cache_needs_no_images, forward_as_stock
from .internals import CACHE, ModelOverrides, attention_of
from .loading.build import build
from .loading.plan import LoadPlan, plan_conversion, plan_pretrained
from .model.drafter import Drafter, first_not_finite, initialize, is_at_hand
from .model.outputs import TiDAROutput, loss_output
from .model.parts import ModelParts
from .model.scoring import score
from .model.sft import FOR_SFT, LABELS_TAKEN, SFTOutput, install_sft_hook, is_from_trl, sft_output
from .runners.native import library
from .runners.native.weights.files import Reader, check_parts, saved_tensors, without_column_scales
from .runners.native.weights.packed import PackedWeight, first_packed, is_packed
from .runners.probe import check_backbone
from .vision.inputs import image_inputs_in

_NO_TRAINING_ON_IMAGES = "A TiDAR model cannot train on images. Train the stock model, and convert it afterwards."


class TiDARForCausalLM(ModelOverrides, BatchGenerationMixin):
    """A causal LM that drafts by diffusion and checks its guesses autoregressively, in one forward."""

    config: TiDARConfig
    config_class = TiDARConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _sft_hook: RemovableHandle | None = None

    def __init__(self, config: TiDARConfig, _backbone: PreTrainedModel | None = None) -> None:
        """Builds a model with new weights. A conversion passes the stock model that is to be its `_backbone`."""
        config = TiDARConfig.adopted(config)
        config.check_settings()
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
        config.auto_map = dict(AUTO_MAP)
        self.drafter = Drafter(Backbone(self.backbone), config)
        width = self.drafter.mask_embeddings.embedding_dim
        self.input_projection = nn.Linear(config.d_input, width) if config.d_input else None
        # In half precision small steps round to nothing. But FSDP needs one dtype for all weights that train.
        dtype = self.backbone.dtype
        self._move_added(torch.promote_types(dtype, torch.float32) if config.freeze_backbone else dtype)
        self.post_init()
        self._freeze()
        self.add_model_tags("tidar")
        if not is_new:
            self._update_fingerprint()
            self._move_added(self.backbone.device)
        elif self.backbone.device.type != "meta":  # A checkpoint, whose weights come later, has passed this check.
            check_backbone(self.parts)

    @property
    def parts(self) -> ModelParts:
        taps = next((draft_model.taps for draft_model in self.runtime.draft_models if draft_model.taps), ())
        return ModelParts(self, Backbone(self.backbone), self.drafter, taps)

    def _update_fingerprint(self) -> None:
        """Samples a frozen backbone again, since a merged adapter may have changed it.

        Offloaded or sharded weights give fewer values, and then the old sample stays.
        """
        if self.config.freeze_backbone:
            old = self.config.backbone_fingerprint or []
            self.config.backbone_fingerprint = max(fingerprint(self.backbone), old, key=len)

    def _move_added(self, to: torch.dtype | torch.device) -> None:
        """Casts or moves the weights that TiDAR adds to the backbone."""
        for added in filter(None, (self.drafter, self.input_projection)):
            added.to(to)

    def _before_loading(self, saved: Mapping[str, Tensor], files: Any, device_map: Any) -> dict[str, Tensor] | None:
        self._keep_precision(saved)
        return self._with_quantized(saved, files, device_map)

    def _keep_precision(self, saved: Mapping[str, Tensor]) -> None:
        """A float32 drafter that was saved beside a half-precision backbone stays in float32."""
        masks = saved.get("drafter.mask_embeddings.weight")
        is_half = any(tensor.dtype == self.dtype for tensor in saved.values()) and self.dtype.itemsize == 2
        if is_half and masks is not None and masks.dtype == torch.float32 and not hasattr(self, "unshard"):
            self.drafter.float()

    def _with_quantized(self, saved: Mapping[str, Tensor], files: Any, device_map: Any) -> dict[str, Tensor] | None:
        """Returns the tensors in a checkpoint's files, if some of those that it has `saved` are quantized."""
        check_parts(self, saved)
        names = [name.removesuffix(NUMBERS) for name in saved if name.endswith(NUMBERS)]
        return with_whole_weights(self, files, names, self._quantized_reader(device_map)) if names else None

    def _quantized_reader(self, device_map: Any) -> Any:
        if library.cpp and all(str(device) == "cpu" for device in (device_map or {}).values()):
            return Reader()
        warnings.warn("Without the native runner on a CPU, the quantized weights are widened.", stacklevel=1)
        return widened

    def _initialize(self, module: nn.Module) -> bool:
        return initialize(module)

    def initialize_weights(self) -> None:
        """As part of custom code, the backbone would skip buffers that a parent module fills, as in Falcon-H1."""
        self.backbone.initialize_weights()
        super().initialize_weights()

    def _renames(self, saved: Collection[str]) -> dict[str, str]:
        if self.tower:
            warn_of_adapted_tower(saved, self.tower)
        renames = present_names(saved, self.backbone, self.drafter)
        warn_of_unadapted_layers(renames, self)
        return renames

    def _stock_names(self) -> dict[str, str]:
        stock = self.backbone
        if self.tower is not None:
            stock = self.tower.stock_model(Backbone(stock), with_tower=False)
        names = {module: name for name, module in stock.named_modules()}
        return {name: names[module] for name, module in self.named_modules() if module in names}

    def _freeze(self) -> None:
        if self.config.freeze_backbone:
            self.backbone.requires_grad_(False)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Loads a checkpoint as any Transformers model does, or a drafter with the backbone that it was made for.

        Given a stock model, it does what `from_backbone` does, and takes the same arguments.
        """
        returns_info = kwargs.pop("output_loading_info", False)
        plan = plan_pretrained(pretrained_model_name_or_path, args, kwargs)
        model, loading_info = build(plan, cls, cls._read_checkpoint)
        return (model, loading_info) if returns_info else model

    @classmethod
    def from_plan(cls, plan: LoadPlan) -> Self:
        """For the commands, which read a plan's tokenizer before they load its model."""
        return build(plan, cls, cls._read_checkpoint)[0]

    @classmethod
    def _read_checkpoint(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Loads a checkpoint as any Transformers model does. What was frozen stays frozen."""
        loaded: Any = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model._freeze()
        weights = {name: weight for name, weight in model.drafter.named_parameters() if is_at_hand(weight)}
        if name := first_not_finite(weights):
            message = f"This checkpoint's drafter cannot guess: {name} holds values that are not finite."
            warnings.warn(message, stacklevel=2)
        return loaded

    @classmethod
    def from_backbone(
        cls,
        backbone: str | os.PathLike[str] | PreTrainedModel,
        *,
        drafter: str | os.PathLike[str] | None = None,
        drafter_revision: str | None = None,
        drafter_subfolder: str | None = None,
        strict_drafter: bool = True,
        weights: str | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        **kwargs: Any,
    ) -> Self:
        """Converts a stock causal LM, and returns the result in eval mode.

        Args:
            backbone: A Hub id, a folder, a GGUF file, `"repository:Q4_K_M"`, or a model, which is copied. A PEFT
                adapter is merged into its base model. Of a multimodal model it takes the language model and, where
                that is of a family whose images we read, the vision tower.
            drafter: Where guesses come from. A folder or Hub id holds a drafter trained for this backbone, which may
                be DFlash or DSpark, or a smaller causal LM with any tokenizer. "bundled" is our drafter, "mtp" the
                head in the backbone's own files, and "self" a 4-bit copy of the backbone. "auto" is the first of those
                three that can serve. For a backbone of about a billion parameters or more it also downloads
                SmolLM2-135M-Instruct (271 MB), which takes the place of the copy.
            drafter_revision: The branch, tag or commit of the drafter's repository.
            drafter_subfolder: The drafter's folder within that.
            strict_drafter: False also takes a drafter that was made for a backbone with other weights, such as the
                model that this one was fine-tuned or quantized from.
            weights: "int8" or "int4" quantizes the backbone as it loads, and keeps no original of its linear layers.
            tokenizer: The backbone's, for a draft model with other tokens. By default it comes from its files.
            kwargs: Arguments of `TiDARConfig`, such as `block_size` and `freeze_backbone`. The others, such as
                `dtype`, go to the backbone's `from_pretrained`. `token`, `cache_dir`, `local_files_only` and
                `force_download` hold for the drafter too.
        """
        plan = plan_conversion(
            backbone,
            drafter=drafter,
            drafter_revision=drafter_revision,
            drafter_subfolder=drafter_subfolder,
            strict_drafter=strict_drafter,
            weights=weights,
            tokenizer=tokenizer,
            **kwargs,
        )
        return cls.from_plan(plan)

    @classmethod
    def is_remote_code(cls) -> bool:
        """Whether Transformers is to copy this class's file into checkpoints. Only a user's subclass needs that.

        For this class `save_pretrained` writes the standalone files. FSDP makes a subclass too.
        """
        return cls.__module__ != __name__ and not cls.__module__.startswith("torch.")

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoModel") -> None:
        """The Auto classes call this when a checkpoint's code hands over. That must not change later saves."""
        if cls.is_remote_code():
            super().register_for_auto_class(auto_class)

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Saves a checkpoint as any Transformers model does, with the code that `trust_remote_code` runs.

        Raises `FileExistsError` rather than replace a file that is not ours. If it fails, the folder stays as it was.
        `push_to_hub=True` then uploads those files, and no others.
        """
        self._update_fingerprint()
        self.config.vision_language_config = self.tower.settings if self.tower else None
        self.config.auto_map = self.config.auto_map | (AUTO_MAP_FOR_IMAGES if self.tower else {})
        if is_packed(self):
            kwargs["state_dict"] = saved_tensors(kwargs.get("state_dict") or self.state_dict())
            self.config.unscaled_weights = without_column_scales(kwargs["state_dict"])
        save_checkpoint(self, Path(save_directory), is_main_process, *args, **kwargs)

    def push_to_hub(  # type: ignore[override]
        self,
        repo_id: str,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        max_shard_size: int | str = "50GB",
        tags: list[str] | str | None = None,
        **options: Any,
    ) -> CommitInfo:
        """Uploads a checkpoint, a card and the `tokenizer` if given. The other arguments are those of any model."""
        return push_checkpoint(self, repo_id, tokenizer, max_shard_size, tags, **options)

    def save_drafter(self, folder: str | os.PathLike[str], *, int8: bool = False) -> None:
        """Saves the drafter of a frozen backbone alone, for `from_pretrained` or `from_backbone(..., drafter=folder)`.

        `int8` stores its matrices in 8 bits, with a scale for each row.
        """
        self._update_fingerprint()
        write_drafter(self.config, self.drafter, Path(folder), int8)

    def push_drafter(
        self, repo_id: str, *, int8: bool = False, private: bool | None = None, token: str | None = None
    ) -> str:
        """Uploads what `save_drafter` writes, with a card, to the Hub. Returns the address of the commit."""
        return push_drafter(self, repo_id, int8, private=private, token=token).commit_url

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if (packed := first_packed(self)) is not None:
            packed.to(*args, **kwargs)  # If it cannot move, nothing else may have.
        return super().to(*args, **kwargs)

    def cuda(self, *args: Any, **kwargs: Any) -> Any:
        return self.to("cuda") if is_packed(self) else super().cuda(*args, **kwargs)

    def to_backbone(self, *, with_tower: bool = False) -> PreTrainedModel:
        """Returns a copy of the AR side as the stock model, which any engine can load, and so never quantized.

        That is a causal LM, or `with_tower` the whole vision-language model.
        """
        stock = self.backbone
        if with_tower:
            if self.tower is None:
                raise ValueError("with_tower=True needs a model that has a vision tower.")
            stock = self.tower.stock_model(Backbone(self.backbone))
        stock = unfrozen(copy.deepcopy(stock))
        stock.generation_config = copy.deepcopy(self.generation_config)
        for name in OPTION_NAMES:
            vars(stock.generation_config).pop(name, None)
        packed = [weight for weight in stock.parameters() if isinstance(weight, PackedWeight)]
        if not packed:
            return stock
        return copy.deepcopy(stock, {id(weight): nn.Parameter(weight.widened()) for weight in packed})

    def add_model_tags(self, tags: list[str] | str) -> None:
        super().add_model_tags(tags)
        if is_from_trl(tags):
            if self._sft_hook is not None:
                self._sft_hook.remove()
            self._sft_hook = install_sft_hook(self, tags)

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
        """Checks the input of a forward, and returns it as the backbone's embeddings."""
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

        `cache` and `past_key_values` are two names for one argument. With images, it is the stock model's pass.
        """
        check_no_audio_or_video(kwargs)
        cache = past_key_values if cache is None else cache
        if pixels := image_inputs_in(kwargs):
            check_reads_images(self, pixels)
            if labels is not None or (self.training and torch.is_grad_enabled()):
                raise ValueError(_NO_TRAINING_ON_IMAGES)
            kwargs |= {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
            kwargs |= {"inputs_embeds": inputs_embeds, CACHE: cache, "use_cache": use_cache}
            return _output_of(forward_as_stock(self, logits_to_keep=logits_to_keep, return_dict=True, **kwargs))
        if self.tower:
            drop_token_types(self.backbone, kwargs)
        if labels is not None and has_placeholders(self, input_ids):  # Trainer drops the columns with the images.
            raise ValueError(_NO_TRAINING_ON_IMAGES)
        if position_ids is None:
            check_cache_needs_no_images(cache)
        embeds = self._embed(input_ids, inputs_embeds)
        if labels is not None:
            if cache is not None:
                raise ValueError("labels cannot go with a cache: the loss needs whole rows.")
            num_labels = kwargs.pop("num_items_in_batch", None)
            for_sft = kwargs.pop(FOR_SFT, False)
            scores = score(
                self.parts, self.config, embeds, attention_mask, position_ids, labels, for_sft, input_ids, **kwargs
            )
            if for_sft:
                return sft_output(scores, self.config.alpha)
            return loss_output(scores, num_labels, self.config.alpha, self.backbone)

        if "num_items_in_batch" in kwargs and self.training:
            raise ValueError(LABELS_TAKEN)
        backbone = Backbone(self.backbone)
        if position_ids is None:
            backbone.positions.check(embeds.shape[1], "row")
        if input_ids is not None and backbone.reads_ids:
            kwargs["input_ids"] = input_ids
        else:
            kwargs["inputs_embeds"] = embeds
        kwargs[CACHE if isinstance(cache, Cache | None) else "cache"] = cache  # A paged cache has only this name.
        output = self.backbone(
            attention_mask=attention_mask,
            position_ids=position_ids,
            use_cache=use_cache,
            logits_to_keep=logits_to_keep,
            return_dict=True,
            **kwargs,
        )
        return _output_of(output)


def _output_of(stock: Any) -> TiDAROutput:
    return TiDAROutput(**{name: stock.get(name) for name in ("logits", CACHE, "hidden_states", "attentions")})
