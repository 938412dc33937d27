"""`TiDARForCausalLM`, as the package exports it."""

import copy
import functools
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import CommitInfo
from transformers import GenerationMixin, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME

from .. import modeling_tidar
from ..backbone.adapter import Backbone
from ..backbone.fingerprint import fingerprint
from ..checkpoints import nemotron
from ..checkpoints.conversion import Report, note_loaded_from
from ..checkpoints.damage import check_none_missing, naming_damage
from ..checkpoints.downloads import hub_options_in, loading, place_in
from ..checkpoints.drafter_files import (
    bundled_for,
    find_backbone,
    find_drafter,
    read_drafter,
    write_drafter,
)
from ..checkpoints.publishing import hide_local_paths, upload
from ..checkpoints.remote_code import flat_code
from ..checkpoints.saving import SOURCE_FILE
from ..checks import check_choice
from ..configuration_tidar import SETTING_NAMES, SIZE_NAMES, TiDARConfig
from ..drafter.parts import ModelParts
from ..drafter.weights import renamed
from ..drafts.causal_lm import CausalDraft
from ..drafts.choice import KEYWORDS, SECOND_PASS, automatic, draft_model_in, load_draft_model, mtp_in
from ..drafts.dflash_format import is_published
from ..generation.batch import BatchGenerationMixin
from ..internals import attention_of, mark_initialized
from ..quantized.files import Reader, check_parts, saved_tensors, without_column_scales
from ..runners.native import library
from ..runners.native.copy_cache import CopyCache
from ..runners.native.packed import PackedWeight, first_packed, is_packed
from ..runners.probe import check_backbone
from .attention import attend_by_products
from .kinds import kind_of
from .runners import ASSISTANT, TunedRunners
from .source import BackboneSource

# What the Auto classes add to a call.
_FROM_AUTO = ("_from_auto", "_commit_hash", "adapter_kwargs", "name_or_path")


class TiDARForCausalLM(BatchGenerationMixin, modeling_tidar.TiDARForCausalLM):
    """A causal LM that drafts by diffusion and checks its guesses autoregressively, in one forward.

    To the class that checkpoints carry it adds conversion, drafters without their backbone, cards and faster runners.
    """

    _runners_type = TunedRunners
    _code = staticmethod(flat_code)

    def __init__(self, config: TiDARConfig, _backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config, _backbone)
        # Loading builds the model without weights, from a checkpoint that has passed this check before.
        if _backbone is None and self.backbone.device.type != "meta":
            check_backbone(self._parts)

    @classmethod
    def is_remote_code(cls) -> bool:
        return cls.__module__ != __name__ and super().is_remote_code()

    @property
    def _runners(self) -> TunedRunners:
        return super()._runners  # type: ignore[return-value]

    @property
    def _parts(self) -> ModelParts:
        taps = getattr(self._runners.draft_model, "taps", ())
        return ModelParts(self, Backbone(self.backbone), self.drafter, attend_by_products, taps)

    def _update_fingerprint(self) -> None:
        """Samples a frozen backbone again, since a merged adapter may have changed it.

        Offloaded or sharded weights give fewer values, and then the old sample stays.
        """
        if self.config.freeze_backbone:
            self.config.backbone_fingerprint = max(
                fingerprint(self.backbone), self.config.backbone_fingerprint or [], key=len
            )

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Loads a checkpoint as any Transformers model does, or a drafter with the backbone that it was made for.

        Given a stock model, it does what `from_backbone` does, and takes the same arguments.
        """
        source = pretrained_model_name_or_path
        kind = kind_of(source, kwargs)
        if kind == "checkpoint":
            return cls._from_checkpoint(source, args, kwargs)
        if args:
            raise TypeError(f"{str(source)!r} is no TiDAR checkpoint, so from_pretrained takes only keyword arguments.")
        report: Report | None = None
        if kwargs.pop("output_loading_info", False):
            report = {"missing_keys": set(), "unexpected_keys": set(), "mismatched_keys": set(), "error_msgs": []}
        if kind == "drafter":
            model = cls._from_drafter(source, kwargs | {"_report": report})
        else:
            given = {key: value for key, value in kwargs.items() if key not in _FROM_AUTO}
            model = cls.from_backbone(source, **given, _report=report)
            model._runners.suggests_drafter = given.get("drafter") is None
        return model if report is None else (model, report)

    @classmethod
    def _from_checkpoint(cls, source: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if weights := kwargs.pop("weights", None):
            raise ValueError(f"Load a whole checkpoint first, then call optimize_for_generation({weights!r}).")
        if source is None:
            model, report = super().from_pretrained(None, *args, **kwargs | {"output_loading_info": True})
        else:
            hub = hub_options_in(kwargs) | place_in(kwargs)
            with loading(source, (GENERATION_CONFIG_NAME,), hub), naming_damage(source, hub):
                model, report = super().from_pretrained(source, *args, **kwargs | {"output_loading_info": True})
            # A setting such as `drafter_rank` may ask for new weights, but only of the drafter.
            check_none_missing(source, [name for name in report["missing_keys"] if name.startswith("backbone.")])
            adapter = (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path")
            note_loaded_from(model.backbone, adapter or source, hub.get("subfolder"))
            if (path := Path(source, hub.get("subfolder", ""), SOURCE_FILE)).is_file():
                model.config.update(json.loads(path.read_bytes()))
        if draft := model.config.draft_model:
            try:
                model._runners.draft_model = load_draft_model(draft, model._parts, **hub_options_in(kwargs))
            except (OSError, ValueError) as error:
                warnings.warn(f"Going on without the draft model {draft['name']!r}: {error}", stacklevel=3)
        return (model, report) if kwargs.get("output_loading_info") else model

    @classmethod
    def _from_drafter(cls, source: str | os.PathLike[str], kwargs: dict[str, Any]) -> Self:
        """Does `from_pretrained` for a drafter without its backbone. `revision` and `subfolder` are the drafter's."""
        if (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path"):
            raise ValueError(f"Load the drafter {str(source)!r} first, then the adapter by PeftModel.from_pretrained.")
        hub, place = hub_options_in(kwargs), place_in(kwargs)
        config = kwargs.get("config") or find_drafter(source, dict, **hub, **place)[1]
        name, backbone_place = find_backbone(source, config, **hub)
        left_out = (*_FROM_AUTO, "proxies", "config", "revision", "subfolder")
        given = {key: getattr(config, key) for key in SETTING_NAMES}
        given |= {"attn_implementation": attention_of(config)} if attention_of(config) else {}
        given |= {key: value for key, value in kwargs.items() if key not in left_out}
        given |= {f"drafter_{key}": value for key, value in place.items()} | backbone_place
        given["trust_remote_code"] = False  # It was not given for a model that a file names.
        return cls.from_backbone(name, drafter=source, **given)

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
        _cache: CopyCache | None = None,
        _report: Report | None = None,
        **kwargs: Any,
    ) -> Self:
        """Converts a stock causal LM, and returns the result in eval mode.

        Args:
            backbone: A Hub id, a folder, a GGUF file, `"repository:Q4_K_M"`, or a model, which is copied. Of a
                multimodal model it takes the language model, and a PEFT adapter is merged into its base model.
            drafter: Where guesses come from. A folder or Hub id holds a drafter trained for this backbone, which may
                be DFlash or DSpark, or a smaller causal LM with the same tokens. "bundled" is our drafter, "mtp" the
                head in the backbone's own files, and "self" a 4-bit copy of the backbone. "auto" is the first of those
                three that can serve, if any can.
            drafter_revision: The branch, tag or commit of the drafter's repository.
            drafter_subfolder: The drafter's folder within that.
            strict_drafter: False also takes a drafter that was made for a backbone with other weights, such as the
                model that this one was fine-tuned or quantized from.
            weights: "int8" or "int4" quantizes the backbone as it loads, and keeps no original of its linear layers.
            kwargs: Arguments of `TiDARConfig`, such as `block_size` and `freeze_backbone`. The others, such as
                `dtype`, go to the backbone's `from_pretrained`. `token`, `cache_dir`, `local_files_only` and
                `force_download` hold for the drafter too.
        """
        settings = {name: kwargs.pop(name) for name in SETTING_NAMES if name in kwargs}
        for name in kwargs.keys() & SIZE_NAMES:
            raise ValueError(f"{name}={kwargs[name]!r} was given beside a backbone, which has its own sizes.")
        check_choice("strict_drafter", strict_drafter, (True, False))
        place = place_in({"revision": drafter_revision, "subfolder": drafter_subfolder})
        if place and drafter in (None, *KEYWORDS):
            raise ValueError(f"drafter_{min(place)} needs a Hub id or a folder as drafter, got {drafter!r}.")
        source = BackboneSource(backbone, weights, kwargs)
        settings, sizes = source.settings(settings), functools.cache(source.sizes)
        hub, draft, own_masks = hub_options_in(kwargs), None, None
        if not isinstance(backbone, torch.nn.Module) and is_published(sizes()):
            raise ValueError(f"{str(backbone)!r} is a drafter. Name its model, and give this as its drafter.")
        if not isinstance(backbone, torch.nn.Module) and nemotron.is_nemotron(sizes()):
            own_masks = nemotron.Masks(str(backbone), sizes(), **hub, **place_in(kwargs))
            settings = settings | {"drafter_rank": own_masks.rank} if own_masks.rank else settings
            drafter, draft = (None, dict(SECOND_PASS)) if drafter in (None, "auto") else (drafter, None)
        if is_auto := drafter == "auto":
            drafter = "bundled" if bundled_for(sizes()) else None
        if drafter == "mtp":
            draft = mtp_in(source.place(), source.config(), **hub)
        elif drafter is not None:
            draft = draft_model_in(drafter, source.config, **place, **hub)
        saved = None if drafter is None or draft else read_drafter(drafter, sizes, **place, **hub)
        draft = dict(SECOND_PASS) if saved and own_masks else draft
        with warnings.catch_warnings(action="ignore"):
            TiDARConfig(**saved.settings(settings) if saved else settings)  # Refuses a bad one before the download.
        stock = source.load(_report)
        if is_auto and saved is not None and strict_drafter and not saved.is_made_for(stock):
            saved = None
        has_drafter = saved is not None
        if saved is not None:
            saved.check_made_for(stock, strict_drafter)
            settings = saved.settings(settings)
        elif source.is_quantized:  # Untrained, these would take a third as much memory as the backbone.
            settings = {
                "drafter_rank": 0,
                "previous_token_head": "head_width" in settings or "head_reach" in settings,
            } | settings
        config = TiDARConfig(stock.config, dtype=stock.dtype, **settings)
        config.backbone_source = source.origin() if config.freeze_backbone else None
        mark_initialized(stock)
        model = cls(config, modeling_tidar.unfrozen(stock))
        model._update_fingerprint()
        model.generation_config = copy.deepcopy(stock.generation_config)
        if model.generation_config.use_cache is False:
            model.generation_config.use_cache = True  # Fine-tuning often leaves it off, and drafting needs it.
        model._move_added(stock.device)
        if saved is not None:
            model.drafter.load_state_dict(renamed(saved.weights, model.drafter.updates))
        elif own_masks is not None:
            own_masks.put_into(model.drafter, Backbone(stock))
        else:
            with torch.no_grad():
                ids = torch.arange(min(1024, config.vocab_size), device=stock.device)
                model.drafter.mask_embeddings.weight += Backbone(stock).embed(ids).mean(0)
            config.untrained_sample = model.drafter.first_sample = model.drafter.sample()
        del saved  # The probe brings the backbone's weights into memory, which sets the peak.
        source.finish(model.eval(), _cache)
        if is_auto and not has_drafter:
            model._runners.draft_model, config.draft_model = automatic(source.place(), model._parts, **hub)
        elif draft:
            model._runners.draft_model, config.draft_model = load_draft_model(draft, model._parts, **hub), draft
        if draft and isinstance(other := model._runners.draft_model, CausalDraft):
            other.check_fits(model.eval()._parts, source.place(), draft, **hub)
        return model.eval()

    def optimize_for_generation(self, weights: str | None = None) -> Self:
        """Prepares the fastest runner that this model can have, and returns the model.

        The native runner takes seconds, which the first call to `generate` would otherwise spend. Any other model is
        compiled, and the code is cached on disk. Where that is not possible, this warns and the plain runner stays.

        Args:
            weights: "int8" or "int4" has the native runner generate with quantized copies of the weights. That changes
                the text, and never the parameters. None goes back to the original weights.
        """
        return super().optimize_for_generation(weights)

    def _decline(self, options: Any, runner_name: str, obstacle: str, is_hidden: bool = False) -> None:
        self._runners.check_weights(obstacle)
        super()._decline(options, runner_name, obstacle, is_hidden)

    @functools.wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        assistant = self._runners.assistant_for(self._parts, kwargs)
        if kwargs.get("assistant_model") is None:
            self._runners.suggest_drafter(self._parts)
        token = ASSISTANT.set(assistant)
        try:
            return super().generate(*args, **kwargs | ({"assistant_model": None} if assistant else {}))
        finally:
            ASSISTANT.reset(token)

    @functools.wraps(BatchGenerationMixin.generate_batch)
    def generate_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._runners.suggest_drafter(self._parts)
        return super().generate_batch(*args, **kwargs)

    def _with_quantized(self, saved: Any, files: Any, device_map: Any) -> Any:
        check_parts(self, saved)
        return super()._with_quantized(saved, files, device_map)

    def _quantized_reader(self, device_map: Any) -> Any:
        stays = all(str(place) == "cpu" for place in (device_map or {}).values())
        return Reader() if library.cpp and stays else super()._quantized_reader(device_map)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if (packed := first_packed(self)) is not None:
            packed.to(*args, **kwargs)  # If it cannot move, nothing else may have.
        return super().to(*args, **kwargs)

    def cuda(self, *args: Any, **kwargs: Any) -> Any:
        return self.to("cuda") if is_packed(self) else super().cuda(*args, **kwargs)

    def to_backbone(self) -> PreTrainedModel:
        """Returns a copy of the AR side as the stock model, which any engine can load, and so never quantized."""
        stock = super().to_backbone()
        packed = [weight for weight in stock.parameters() if isinstance(weight, PackedWeight)]
        return copy.deepcopy(stock, {id(own): torch.nn.Parameter(own.widened()) for own in packed}) if packed else stock

    def _complete(self, staging: Path) -> None:
        """Trainer uploads config.json as it is. So local folders go into a file that it leaves out."""
        super()._complete(staging)
        if (staging / "config.json").exists() and (sources := hide_local_paths(staging / "config.json")):
            (staging / SOURCE_FILE).write_text(json.dumps(sources), encoding="utf-8")

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Saves a checkpoint as the parent class does. `push_to_hub=True` then uploads those files, and no others."""
        folder, pushes = Path(save_directory), kwargs.pop("push_to_hub", False)
        if pushes and kwargs.get("distributed_checkpoint"):
            raise ValueError("A distributed_checkpoint cannot be pushed. Save the gathered weights for that.")
        self._update_fingerprint()
        if is_packed(self):
            kwargs["state_dict"] = saved_tensors(kwargs.get("state_dict") or self.state_dict())
            self.config.unscaled_weights = without_column_scales(kwargs["state_dict"])
        if (written := self._save(folder, is_main_process, *args, **kwargs)) and pushes:
            options = {key: kwargs[key] for key in kwargs.keys() & {"private", "token", "commit_message", "create_pr"}}
            with tempfile.TemporaryDirectory() as links:
                for path in written:
                    Path(links, path.name).symlink_to(path.resolve())
                upload(Path(links), kwargs.get("repo_id", folder.name), self.model_tags or (), **options)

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
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, max_shard_size=max_shard_size)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
            tags = [*(self.model_tags or ()), *([tags] if isinstance(tags, str) else tags or ())]
            return upload(Path(folder), repo_id, tags, **options)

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
        with tempfile.TemporaryDirectory() as folder:
            self.save_drafter(folder, int8=int8)
            return upload(Path(folder), repo_id, ["tidar"], private=private, token=token).commit_url
