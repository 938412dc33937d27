"""Every private name of Transformers, torch, Accelerate and PEFT that we rely on, and what differs between versions.

Any release of those libraries may move one. So no other module uses them, and each has a test.
"""

import copy
import dataclasses
import functools
import inspect
import re
import sys
import types
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import (
    Cache,
    CompileConfig,
    GenerationConfig,
    GenerationMixin,
    LlamaModel,
    LogitsProcessorList,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_utils import load_state_dict
from transformers.utils.output_capturing import maybe_install_capturing_hooks

# The name of the cache, as an argument and in outputs: `past_key_values` in 5.17, `cache` in 5.27.
CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
_Wrapper = TypeVar("_Wrapper")


class _NoAdapterYet:
    """Acts as a missing attribute. PEFT looks for `peft_config` just before it chooses the layers to adapt."""

    def __get__(self, model: object, owner: type) -> Any:
        if "peft.tuners.tuners_utils" in sys.modules:
            _match_stock_names_in_adapters()
        raise AttributeError("peft_config")


class ModelOverrides(PreTrainedModel):
    """Turns private methods of `PreTrainedModel` into some of our own, which a subclass fills in."""

    _supports_sdpa = True
    _supports_flex_attn = True
    _auto_class: Any = "AutoModelForCausalLM"
    peft_config: Any = _NoAdapterYet()

    def _initialize(self, module: nn.Module) -> bool:
        """Gives a module its first weights. Returns False to leave that to Transformers."""
        raise NotImplementedError

    def _before_loading(self, saved: Mapping[str, Tensor], files: Any, device_map: Any) -> dict[str, Tensor] | None:
        """Sees the shapes and dtypes that are `saved` in `files`. May return tensors to load in their place."""
        raise NotImplementedError

    def _renames(self, saved: Collection[str]) -> dict[str, str]:
        """Returns the model's name for each of the `saved` tensors that has another."""
        raise NotImplementedError

    def _stock_names(self) -> dict[str, str]:
        """Returns the name that each module had in the stock model, where an adapter's targets may need that."""
        raise NotImplementedError

    def _init_weights(self, module: nn.Module) -> None:
        if not self._initialize(module):
            super()._init_weights(module)

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        shards = [load_state_dict(file, map_location="meta") for file in checkpoint_files or ()]
        saved = {name: tensor for shard in (*shards, state_dict or {}) for name, tensor in shard.items()}
        state_dict = model._before_loading(saved, checkpoint_files, load_config.device_map) or state_dict
        renamings = [WeightRenaming(f"^{re.escape(old)}$", new) for old, new in model._renames(saved).items()]
        load_config = dataclasses.replace(load_config, weight_mapping=renamings + (load_config.weight_mapping or []))
        loaded = PreTrainedModel._load_pretrained_model(
            model, state_dict, checkpoint_files, load_config, *args, **kwargs
        )
        if renamings:
            # `save_original_format=True` would undo the renaming.
            model._weight_conversions = [step for step in model._weight_conversions if step not in renamings]
        return loaded

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], *args: Any, **kwargs: Any) -> None:
        """Lets `load_state_dict` take older names. Trainer resumes without `strict`, and would pass over them."""
        for old, new in self._renames(state_dict).items():
            state_dict[new] = state_dict.pop(old)
        super()._load_from_state_dict(state_dict, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if type(value).__module__.startswith("peft.") or (name == "peft_config" and "peft.peft_model" in sys.modules):
            _rename_in_adapters()
        super().__setattr__(name, value)


def _rename_in_adapters() -> None:
    """Has PEFT ask a TiDAR model for the present names of an adapter's tensors. Other models are not affected.

    PEFT matches the names before any hook of the model runs, and Trainer resumes through a call that takes no mapping.
    """
    load = sys.modules["peft.peft_model"].set_peft_model_state_dict

    @functools.wraps(load)
    def load_renamed(model: Any, tensors: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        if getattr(getattr(model, "config", None), "model_type", None) == "tidar" and hasattr(model, "_renames"):
            renames = model._renames(tensors)
            tensors = {renames.get(name, name): tensor for name, tensor in tensors.items()}
        return load(model, tensors, *args, **kwargs)

    if not hasattr(load, "renames_for_tidar"):
        vars(load_renamed)["renames_for_tidar"] = True
        for name in ("peft", "peft.peft_model", "peft.utils", "peft.utils.save_and_load"):
            vars(sys.modules[name])["set_peft_model_state_dict"] = load_renamed


def _match_stock_names_in_adapters() -> None:
    """Has an adapter's targets and patterns match a TiDAR model's `_stock_names` too. Other models are not affected.

    PEFT would pass over the layers that it does not find, and over their tensors, in silence.
    """
    base = getattr(sys.modules["peft.tuners.tuners_utils"], "BaseTuner", None)  # It may still be being imported.
    if base is None or hasattr(inject := base.inject_adapter, "matches_for_tidar"):
        return

    @functools.wraps(inject)
    def inject_by_stock_names(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(model, ModelOverrides):
            return inject(tuner, model, adapter_name, *args, **kwargs)
        names, matches = model._stock_names(), tuner._check_target_module_exists
        for setting in ("rank_pattern", "alpha_pattern"):
            if patterns := getattr(tuner.peft_config[adapter_name], setting, None):
                patterns.update(_missed_by(patterns, names))

        def matches_either(config: Any, key: str) -> Any:
            results = [matches(config, name) for name in (key, names.get(key, key))]
            # That of an excluded module is false too, but of another type.
            excluded = [result for result in results if not result and result is not None and result is not False]
            return excluded[0] if excluded else any(results)

        tuner._check_target_module_exists = matches_either
        try:
            return inject(tuner, model, adapter_name, *args, **kwargs)
        finally:
            del tuner._check_target_module_exists

    vars(inject_by_stock_names)["matches_for_tidar"] = True
    base.inject_adapter = inject_by_stock_names


def _missed_by(patterns: Mapping[str, Any], stock_names: Mapping[str, str]) -> dict[str, Any]:
    """Returns, by their names here, the values for the modules that PEFT's `patterns` match only by a stock name."""
    key_for = sys.modules["peft.utils.other"].get_pattern_key
    found = {name: key_for(patterns, stock) for name, stock in stock_names.items()}
    return {
        name: patterns[key]
        for name, key in found.items()
        if key in patterns and key_for(patterns, name) not in patterns
    }


class GenerationOverrides(GenerationMixin):
    """Turns private steps of `generate` into methods of our own, which a subclass fills in."""

    _option_names: Collection[str]
    _check_inputs: Any  # Sees the arguments of `generate`, and may take some out.
    _option_values: Any  # Returns the values of our options, from those given and from the generation config.
    _check_prompts: Any  # Sees the prompts, the name of their argument, and the model's other inputs.
    _check_mode: Any  # Sees the name of the mode of decoding, and the generation config.
    _decode: Any  # Is the loop for greedy decoding and sampling, with the arguments of `_decode_as_stock`.

    def _prepare_generation_config(self, generation_config: Any, **kwargs: Any) -> Any:
        # Stock `generate` rejects our options as arguments, and prefers the saved ones to those of a given config.
        self._check_inputs(kwargs)
        given = {name: kwargs.pop(name) for name in self._option_names if name in kwargs}
        config, inputs = super()._prepare_generation_config(generation_config, **kwargs)  # type: ignore[misc]
        vars(config).update(self._option_values(given, generation_config))
        return config, inputs

    def _prepare_model_inputs(self, *args: Any, **kwargs: Any) -> Any:
        prompts, name, inputs = super()._prepare_model_inputs(*args, **kwargs)  # type: ignore[misc]
        self._check_prompts(prompts, name, inputs)
        return prompts, name, inputs

    def _validate_generation_mode(self, generation_mode: Any, generation_config: Any, *args: Any) -> None:
        self._check_mode(generation_mode.value, generation_config)
        super()._validate_generation_mode(generation_mode, generation_config, *args)  # type: ignore[misc]

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        return self._decode(*args, **kwargs)

    def _decode_as_stock(self, *args: Any, **kwargs: Any) -> Any:
        return super()._sample(*args, **kwargs)  # type: ignore[misc]


def warn_of_lost_overrides() -> None:
    """Warns if Transformers no longer has a method that the classes above override, and so would never call ours."""
    overridden = {
        PreTrainedModel: ("_init_weights", "_load_pretrained_model", "_load_from_state_dict"),
        GenerationMixin: (
            "_prepare_generation_config",
            "_prepare_model_inputs",
            "_validate_generation_mode",
            "_sample",
        ),
    }
    lost = ", ".join(name for stock, names in overridden.items() for name in names if not hasattr(stock, name))
    if lost:
        message = f"This version of Transformers has no {lost}, so TiDAR may not draft. Upgrade modeling-tidar."
        warnings.warn(message, stacklevel=2)


def attention_of(config: PreTrainedConfig) -> str | None:
    """Returns the name of a config's attention function, such as "sdpa"."""
    return config._attn_implementation


def set_experts(config: PreTrainedConfig, name: str) -> None:
    """Names the function that computes a mixture of experts, in this config alone."""
    config._experts_implementation_internal = name


def forget_renaming(model: PreTrainedModel) -> None:
    """Has a model save its weights under their present names, and not under those that `key_mapping` replaced."""
    vars(model)["_weight_conversions"] = None


def set_attention(config: PreTrainedConfig, name: str) -> None:
    """Chooses a registered attention function, without the checks and side effects of the public way."""
    config._attn_implementation_internal = name


def untie(*models: nn.Module) -> None:
    """Has models, whose output layer no longer is their embeddings, save and load the two apart."""
    for model in models:
        vars(model)["all_tied_weights_keys"] = {}
        vars(model.config).update(tie_word_embeddings=False)


def mark_initialized(model: nn.Module) -> None:
    """Keeps `post_init` of a model that holds this one from giving it new weights."""
    for module in model.modules():
        vars(module)["_is_hf_initialized"] = True


def forget_adapter(model: PreTrainedModel) -> None:
    """Has a model, whose adapter was merged, save its weights again and not the adapter's."""
    vars(model)["_hf_peft_config_loaded"] = False


def install_recording_hooks(decoder: PreTrainedModel) -> None:
    """Adds the hooks behind `output_hidden_states` now, which Transformers would add in the first forward."""
    maybe_install_capturing_hooks(decoder)


def keep_custom_options(config: GenerationConfig) -> None:
    """Makes a config load with entries such as `drafting`. One marked as derived from the model's drops them."""
    config._from_model_config = False


def is_users_cache(cache: Cache) -> bool:
    """Whether the caller passed this cache to `generate`, which otherwise makes one."""
    return cache.get_seq_length() > 0 or getattr(cache, "_is_user_defined", False)


def pad_token_of(config: Any) -> int | None:
    """Returns the token that fills finished rows, from a generation config that `generate` has prepared."""
    return None if config._pad_token_tensor is None else int(config._pad_token_tensor)


def processors_for(model: Any, config: GenerationConfig, prompt: Tensor) -> LogitsProcessorList:
    """Returns the logits processors that `config`, which is changed, asks for after the (1, length) `prompt`."""
    model._prepare_special_tokens(config, True, device=prompt.device)
    return model._get_logits_processor(config, prompt.shape[1], encoder_input_ids=prompt, device=prompt.device)


def with_allowed_tokens(processor: Any, wrap: Callable[[Any], _Wrapper]) -> tuple[Any, _Wrapper]:
    """Returns a copy of a `PrefixConstrainedLogitsProcessor` whose function is wrapped, and the wrapper."""
    twin = copy.copy(processor)
    twin._prefix_allowed_tokens_fn = wrap(processor._prefix_allowed_tokens_fn)
    return twin, twin._prefix_allowed_tokens_fn


def compile_on_any_device(config: CompileConfig) -> CompileConfig:
    """Has stock `generate` compile on a CPU too."""
    vars(config)["_compile_all_devices"] = True
    return config


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """Returns the dictionary in which a module keeps its children. Changing it changes the module."""
    return module._modules


def shallow_copy(module: nn.Module) -> nn.Module:
    """Returns a copy that shares the module's weights and children. Its children can be replaced."""
    twin = object.__new__(type(module))  # `copy.copy` fails on a module that FSDP has sharded.
    vars(twin).update(vars(module), _modules=dict(module._modules), _compiled_call_impl=None)
    if "_old_forward" in vars(module):
        # Accelerate's offloading binds `forward` to the original, which would run the original's layers.
        vars(twin)["_old_forward"] = types.MethodType(type(module).forward, twin)
        vars(twin)["forward"] = functools.partial(vars(module)["forward"].func, twin)
    elif vars(module).get("forward") == types.MethodType(type(module).forward, module):
        del vars(twin)["forward"]  # So does what it leaves behind when it takes its hook off.
    elif getattr(vars(module).get("forward"), "__self__", None) is module:
        vars(twin)["forward"] = types.MethodType(vars(module)["forward"].__func__, twin)  # As vLLM fuses a layer.
    return twin


def callable_alone(layer: nn.Module) -> Callable[[Tensor], Tensor]:
    """Lets a layer be called again in a forward, though FSDP has sharded it in one group with others.

    Before torch 2.13 such a call waits for the rest of the group, and the next forward finds no weights.
    """
    sharded: Any = layer
    if not hasattr(layer, "unshard") or torch.__version__ >= "2.13":
        return layer

    def call(hidden: Tensor) -> Tensor:
        waiting = sharded._get_fsdp_state()._modules_to_run_forward
        with layer.register_forward_pre_hook(lambda *_: waiting.intersection_update({layer})):
            return layer(hidden)

    return call


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Returns the hooks that run before and after a module's `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def offloading_hooks_of(module: nn.Module) -> list[object]:
    """Returns the objects that Accelerate's `add_hook_to_module` has put around a module's `forward`."""
    hooks: list[object] = [module._hf_hook] if "_hf_hook" in vars(module) else []
    for hook in hooks:
        hooks += getattr(hook, "hooks", ())  # A `SequentialHook` holds others.
    return hooks


def _changes_no_value(hook: object) -> bool:
    """Whether a hook is one of Transformers' that record outputs, or the one for gradient checkpointing."""
    home, name = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
    asks_for_gradients = (home, name) == (PreTrainedModel.__module__, "make_inputs_require_grads")
    return asks_for_gradients or home == maybe_install_capturing_hooks.__module__


def settings_of(module: nn.Module) -> dict[str, Any]:
    """Returns a module's attributes, but for its children, weights, hooks, mode and gradient checkpointing."""
    return {name: value for name, value in vars(module).items() if not _is_bookkeeping(name)}


@functools.cache
def _is_bookkeeping(name: str) -> bool:
    return name in vars(nn.Module()) or bool(re.search("checkpointing|_hooks?(_|$)|^_compiled_call_impl$", name))


def is_hooked(module: nn.Module) -> bool:
    """Whether calling a module may give another result than its class's `forward` does."""
    is_foreign = not all(map(_changes_no_value, hooks_of(module)))
    forward = vars(module).get("forward")
    # Accelerate leaves the class's own `forward` on a module when it takes its hook off.
    return is_foreign or (forward is not None and forward != types.MethodType(type(module).forward, module))


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def edits_of(tensor: Tensor) -> int:
    """Returns how often a tensor was changed in place. Fused optimizers and edits of `.data` do not count."""
    return 0 if tensor.is_inference() else tensor._version


def without_storage(
    kind: type[_Wrapper], shape: Collection[int], dtype: torch.dtype, strides: tuple[int, ...] | None = None
) -> _Wrapper:
    """Returns a CPU tensor of a subclass, all of whose operations go to its `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, tuple(shape), strides, dtype=dtype, device=torch.device("cpu"))  # type: ignore[type-var]


def tensors_in(values: Any) -> list[Tensor]:
    """Returns the tensors in nested tuples, lists and dictionaries."""
    return [leaf for leaf in torch.utils._pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def map_tensors(kind: type[Tensor], function: Callable[[Any], Tensor], values: Any) -> Any:
    """Applies a function to each tensor of one kind, in nested tuples, lists and dictionaries."""
    return torch.utils._pytree.tree_map_only(kind, function, values)


def is_cast(operation: object) -> bool:
    """Whether an operation that is dispatched is the one behind `Tensor.to`."""
    return operation is torch.ops.aten._to_copy.default


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Tells the compiler that a size varies, and is at least 2."""
    torch._dynamo.mark_dynamic(tensor, dim)


def mark_unbacked(tensor: Tensor, dims: list[int]) -> None:
    """Tells the compiler that sizes vary, and may be 0 or 1. It then cannot branch on them."""
    torch._dynamo.decorators.mark_unbacked(tensor, dims)


def frozen_weights(is_on: bool) -> AbstractContextManager[object]:
    """Lets the compiler take weights as constants, and so pack them for oneDNN."""
    return torch._inductor.config.patch(freezing=is_on)


def drop_cublas_workspaces() -> None:
    """Has cuBLAS allocate its workspaces again, when it is next called. Only a build for CUDA has this."""
    torch._C._cuda_clearCublasWorkspaces()


def abandon_graph_pool(device: torch.device, pool: Any) -> None:
    """Stops CUDA's allocator from serving the graph pool of a capture that has failed, if it still does."""
    try:
        torch._C._cuda_endAllocateToPool(device.index, pool)
    except RuntimeError:  # The capture has got far enough to do that itself.
        return
    torch._C._cuda_releasePool(device.index, pool)


def count_image_tokens(processor: Any, width: int, height: int) -> int:
    """Returns the tokens of an image of this size, or 0 if the processor does not say.

    Transformers 5.17 counts those that mark its tiles and rows too, and 5.27 only the placeholders.
    """
    if not hasattr(processor, "_get_num_multimodal_tokens"):
        return 0
    return int(processor._get_num_multimodal_tokens(image_sizes=[(height, width)]).num_image_tokens[0])
