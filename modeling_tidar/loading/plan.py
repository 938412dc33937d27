"""`LoadPlan`, and how the arguments of `from_backbone` and `from_pretrained` become one."""

import copy
import dataclasses
import os
import warnings
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..checkpoints.damage import check_no_tidar_code, check_no_tidar_weights
from ..checkpoints.downloads import HUB_OPTIONS, Name, download_options, hub_options_in, revision_and_subfolder
from ..checkpoints.drafter_files import DrafterFiles, find_backbone, find_drafter, is_drafter_alone
from ..checkpoints.gguf.file import GgufFile
from ..checkpoints.resolving import ModelFiles, resolve, resolve_gguf, resolve_repository
from ..checks import check_choice
from ..configuration_tidar import SETTING_NAMES, SIZE_NAMES, TiDARConfig
from ..draft_models.dflash_format import is_published
from ..generation.runtime import WEIGHTS
from ..internals import attention_of
from ..runners.native import library
from ..runners.native.families import FAMILIES
from ..runners.native.weights.copy_cache import CopyCache
from ..runners.native.weights.packed import NEEDS_ORIGINALS
from .guessers import KEYWORDS, Guessers, choose_guessers
from .loaded_model import LoadedModel

# What the Auto classes add to a call.
_FROM_AUTO = ("_from_auto", "_commit_hash", "adapter_kwargs", "name_or_path")
# The options of `from_pretrained` that hold for each kind of backbone, beside those of a download.
_FOR_LOADED = {"dtype", "attn_implementation"}
_FOR_GGUF = {*_FOR_LOADED, "gguf_file", "revision", "subfolder", "trust_remote_code"}


@dataclass(frozen=True)
class LoadPlan:
    """Which backbone, drafter and precision a call means.

    Making one downloads no weights, unless the config is within them, as in GGUF. It refuses what it can by then.

    Attributes:
        backbone: Where the backbone and its tokenizer are.
        is_checkpoint: Whether that is a whole TiDAR checkpoint. Then its config names what guesses.
        weights: "int8" or "int4" if the backbone is to be quantized as it loads.
        guessers: The drafter's weights, and the draft models.
        is_automatic: Whether "auto" has chosen those.
        strict_drafter: Whether the drafter must have been trained over these very weights.
        tokenizer: The backbone's, if the caller has given it.
        shares_tokenizer: Whether a draft model may have that very one, since the caller never pads or truncates.
        settings: The arguments of `TiDARConfig` that were given.
        options: The keyword arguments for Transformers' `from_pretrained`.
        positional: Its other arguments, which only a checkpoint takes.
        copy_cache: Where quantized weights are kept between processes, if anywhere.
        suggests_drafter: Whether the user may not know that the model has no drafter.
    """

    backbone: ModelFiles | LoadedModel
    is_checkpoint: bool = False
    weights: str | None = None
    guessers: Guessers = field(default_factory=Guessers)
    is_automatic: bool = False
    strict_drafter: bool = True
    tokenizer: PreTrainedTokenizerBase | None = field(default=None, repr=False)
    shares_tokenizer: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict, repr=False)  # They may hold a token.
    positional: tuple[Any, ...] = ()
    copy_cache: CopyCache | None = None
    suggests_drafter: bool = False

    @property
    def hub(self) -> dict[str, Any]:
        """The options that hold for a download from any repository."""
        return hub_options_in(self.options)

    @property
    def gguf(self) -> GgufFile | None:
        return self.backbone.gguf if isinstance(self.backbone, ModelFiles) else None

    @property
    def is_quantized(self) -> bool:
        """Whether a backbone that is converted is going to have only quantized weights."""
        keeps_blocks = self.gguf and self.gguf.is_quantized and self.gguf.config.model_type in FAMILIES
        return bool(self.weights or keeps_blocks)

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        """Returns the backbone's tokenizer for a draft model. Raises `FileNotFoundError` if it has none."""
        if self.tokenizer is not None:
            return self.tokenizer if self.shares_tokenizer else copy.deepcopy(self.tokenizer)
        return self.backbone.load_tokenizer(**self.hub, trust_remote_code=bool(self.options.get("trust_remote_code")))

    def needs_native_runner(self, obstacle: str) -> ValueError:
        """Returns the error for quantized weights that cannot run."""
        asked = f"weights={self.weights!r}" if self.weights else "This GGUF file"
        return ValueError(f"{asked} needs the native runner, but {obstacle}.")


def plan_conversion(
    backbone: Name | nn.Module | ModelFiles,
    *,
    drafter: str | os.PathLike[str] | DrafterFiles | None = None,
    drafter_revision: str | None = None,
    drafter_subfolder: str | None = None,
    strict_drafter: bool = True,
    weights: str | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    **options: Any,
) -> LoadPlan:
    """Takes the arguments of `from_backbone`. The backbone and the drafter may have been resolved already."""
    settings = {name: options.pop(name) for name in SETTING_NAMES if name in options}
    if "torch_dtype" in options:
        options.setdefault("dtype", options.pop("torch_dtype"))
    if sizes := options.keys() & SIZE_NAMES:
        raise ValueError(f"{min(sizes)}={options[min(sizes)]!r} was given beside a backbone, which has its own sizes.")
    check_choice("strict_drafter", strict_drafter, (True, False))
    check_choice("weights", weights, (*WEIGHTS, None))
    _check_tokenizer(tokenizer)
    of_drafter = revision_and_subfolder({"revision": drafter_revision, "subfolder": drafter_subfolder})
    if of_drafter and drafter in (None, *KEYWORDS):
        raise ValueError(f"drafter_{min(of_drafter)} needs a Hub id or a folder as drafter, got {drafter!r}.")

    plan = LoadPlan(
        _resolved(backbone, options),
        weights=weights,
        strict_drafter=strict_drafter,
        tokenizer=tokenizer,
        settings=settings,
        options=options,
    )
    _check_weights(plan)
    _check_options(plan)
    guessers = choose_guessers(drafter, plan.backbone, plan.hub | of_drafter)
    with warnings.catch_warnings(action="ignore"):  # Building the model gives them.
        TiDARConfig(**guessers.drafter.settings(settings) if guessers.drafter else settings)
    return dataclasses.replace(plan, guessers=guessers, is_automatic=drafter == "auto")


def plan_pretrained(name: Name | None, positional: tuple[Any, ...], options: dict[str, Any]) -> LoadPlan:
    """Takes the arguments of `from_pretrained`. An adapter counts as what its base model is."""
    if name is None:  # The options have a config and a state dict.
        return plan_checkpoint(ModelFiles(""), options, positional)
    files = resolve_gguf(name, options)
    try:
        files = files or resolve_repository(name, options)
    except (PermissionError, ConnectionError):
        raise
    except (OSError, ValueError):  # Transformers is going to say what is wrong with it.
        return plan_checkpoint(ModelFiles(str(name), hub=download_options(options)), options, positional)
    if files.is_tidar:
        return plan_saved(files, options, positional)
    _check_is_stock(files)
    _check_no_positional(files, positional)
    plan = plan_conversion(files, **{key: value for key, value in options.items() if key not in _FROM_AUTO})
    return dataclasses.replace(plan, suggests_drafter=options.get("drafter") is None)


def plan_saved(files: ModelFiles, options: dict[str, Any], positional: tuple[Any, ...] = ()) -> LoadPlan:
    """Plans to load what TiDAR has saved: a whole checkpoint, or a drafter with the backbone that it names."""
    if not is_drafter_alone(files.name, **files.hub):
        return plan_checkpoint(files, options, positional)
    _check_no_positional(files, positional)
    return plan_drafter_alone(files, options)


def plan_checkpoint(files: ModelFiles, options: dict[str, Any], positional: tuple[Any, ...] = ()) -> LoadPlan:
    options = options | files.hub
    if weights := options.pop("weights", None):
        raise ValueError(f"Load a whole checkpoint first, then call optimize_for_generation({weights!r}).")
    tokenizer = options.pop("tokenizer", None)
    _check_tokenizer(tokenizer)
    return LoadPlan(files, is_checkpoint=True, tokenizer=tokenizer, options=options, positional=positional)


def plan_drafter_alone(files: ModelFiles, options: dict[str, Any]) -> LoadPlan:
    """Any `config`, `revision` and `subfolder` among the `options` are the drafter's."""
    if (options.get("adapter_kwargs") or {}).get("_adapter_model_path"):
        raise ValueError(f"Load the drafter {files.name!r} first, then the adapter by PeftModel.from_pretrained.")
    drafter = find_drafter(files.name, **files.hub)
    config = options.get("config") or drafter.config
    backbone = find_backbone(files.name, config, **hub_options_in(options))
    arguments = {name: getattr(config, name) for name in SETTING_NAMES}
    if attention := attention_of(config):
        arguments["attn_implementation"] = attention
    left_out = (*_FROM_AUTO, "proxies", "config", "revision", "subfolder")
    arguments |= {name: value for name, value in options.items() if name not in left_out}
    arguments["trust_remote_code"] = False  # It was not given for a model that a file names.
    return plan_conversion(backbone, drafter=drafter, **arguments)


def _resolved(backbone: Name | nn.Module | ModelFiles, options: dict[str, Any]) -> ModelFiles | LoadedModel:
    if isinstance(backbone, nn.Module):
        return LoadedModel(backbone)
    files = backbone if isinstance(backbone, ModelFiles) else resolve(backbone, options)
    if is_published(files.config_dict):
        raise ValueError(f"{files.name!r} is a drafter. Name its model, and give this as its drafter.")
    return files


def _check_is_stock(files: ModelFiles) -> None:
    """Refuses a checkpoint whose config would pass for that of a stock model."""
    if files.gguf:
        return
    check_no_tidar_weights(files.name, files.config_dict, files.hub)
    check_no_tidar_code(files.name, files.hub)
    if files.config_dict.get("model_type") is None:
        raise ValueError(f"The config.json of {files.name!r} has no model_type, so it describes no model.")


def _check_no_positional(files: ModelFiles, positional: tuple[Any, ...]) -> None:
    if positional:
        raise TypeError(f"{files.name!r} is no TiDAR checkpoint, so from_pretrained takes only keyword arguments.")


def _check_tokenizer(tokenizer: object) -> None:
    if not isinstance(tokenizer, PreTrainedTokenizerBase | None):
        raise TypeError(f"tokenizer must be a tokenizer of Transformers, got {type(tokenizer).__name__}.")


def _check_weights(plan: LoadPlan) -> None:
    if plan.weights and plan.gguf and plan.gguf.is_quantized:
        raise ValueError(f"weights={plan.weights!r} {NEEDS_ORIGINALS}.")
    if plan.weights:
        if library.why_missing:
            raise plan.needs_native_runner(library.why_missing)
        config_dict = plan.backbone.config_dict
        family = (config_dict.get("text_config") or config_dict).get("model_type")
        if family not in FAMILIES and plan.backbone.config.get_text_config().model_type not in FAMILIES:
            raise plan.needs_native_runner(f"it does not know {family} models")
    if plan.is_quantized and plan.settings.get("freeze_backbone") is False:
        raise ValueError(f"freeze_backbone=False {NEEDS_ORIGINALS}.")


def _check_options(plan: LoadPlan) -> None:
    """Refuses an option that nothing would read. For other backbones, Transformers does that."""
    options = plan.options
    if isinstance(plan.backbone, LoadedModel):
        taken = _FOR_LOADED
        why_not = "is no setting of TiDARConfig, and the backbone is already loaded"
    elif plan.gguf:
        device = only_device(options.get("device_map"))
        can_move = device == "cpu" or (device is not None and not plan.is_quantized)
        taken = _FOR_GGUF | {"device_map"} if can_move else _FOR_GGUF
        why_not = "cannot go with a GGUF file"
    else:
        return
    if others := options.keys() - taken - HUB_OPTIONS:
        raise ValueError(f"{min(others)}={options[min(others)]!r} {why_not}.")


def only_device(device_map: Any) -> Any:
    """Returns the one device that a `device_map` puts a GGUF file's model on. None stands for several."""
    devices = {*device_map.values()} if isinstance(device_map, dict) else {device_map}
    if len(devices) != 1:
        return None
    (device,) = devices
    return "cpu" if str(device) in ("None", "cpu", "auto") else device
