"""Describes the sublayers of a model's layers to the C++ code. `src/sublayers.h` says what each value means."""

import functools
import math
from typing import Any

import torch
from torch import nn
from torch.nn.functional import gelu, relu, silu

from ...backbone.attention_masks import sees_spans, window_of
from ...backbone.positions import kinds_of
from ...backbone.view import shape_of, weight_of
from ...internals import attention_of
from ...model.parts import ModelParts
from .families import FAMILIES, Sublayer
from .library import cpp
from .matrices import Linear, Matrices

# The names that the linear layers of a sublayer go by. Of each line, the first that a module has counts.
_ATTENTION_IN = "q_proj k_proj v_proj", "qkv_proj", "c_attn", "query_key_value"
_ATTENTION_OUT = "o_proj", "out_proj", "c_proj", "dense"
_MLP_IN = "gate_proj up_proj", "gate_up_proj", "input_linear", "w1 w3", "up_proj", "c_fc", "fc1", "dense_h_to_4h"
_MLP_OUT = "down_proj", "output_linear", "w2", "c_proj", "fc2", "dense_4h_to_h"
_ACTIVATIONS = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": functools.partial(gelu, approximate="tanh"),
    "relu": relu,
    "relu_squared": lambda values: relu(values) ** 2,
}

Fields = dict[str, Any]


def first_of(owner: Any, *names: str, default: Any = None) -> Any:
    """Returns the first of the attributes `names` that `owner` has, and that is not None."""
    return next((value for name in names if (value := getattr(owner, name, None)) is not None), default)


def _layers_in(module: nn.Module, choices: tuple[str, ...]) -> list[nn.Module]:
    names = next((choice.split() for choice in choices if first_of(module, choice.split()[0]) is not None), [])
    return [layer for name in names if (layer := getattr(module, name, None)) is not None]


def _activation(module: nn.Module) -> Any:
    function = first_of(module, "act_fn", "activation_fn", "act", "activation", default=silu)
    points = torch.linspace(-4, 4, 17, dtype=torch.float32, device="cpu")
    for name, known in _ACTIVATIONS.items():
        if torch.allclose(function(points.clone()), known(points), atol=1e-5):  # type: ignore[operator]
            return cpp.Activation(kind=cpp.ActivationKind[name])
    raise NotImplementedError(f"it does not know the activation {type(function).__name__}")


class Sublayers:
    """Describes one layer after another. The method for a kind returns its fields, or None if a module is not of it.

    Attributes:
        projections: For each sublayer so far, the linear layers of its `in_`, and then those of its `out`.
    """

    def __init__(self, model: ModelParts, matrices: Matrices, quantized: str | None) -> None:
        self.matrices, self.quantized = matrices, quantized
        self.config, self.decoder = model.backbone.config, model.backbone.decoder
        self.family, self.width = FAMILIES[self.config.model_type], model.backbone.embeddings.embedding_dim
        loras = model.drafter.updates
        # For each linear layer, its group's LoRA and its index in that group.
        self._loras = {
            self.decoder.get_submodule(name): (lora, index)
            for group, lora in zip(loras.groups, loras(), strict=True)
            for index, name in enumerate(group)
        }
        self.projections: list[list[nn.Module]] = []
        self._index, self._layer = -1, nn.Module()
        self._kv_layers: list[str | None] = []  # The kind of each layer that has stored keys and values.

    def of(self, layer: Any) -> list[Any]:
        """Returns the sublayers of the next layer."""
        self._index, self._layer = self._index + 1, layer
        found, last = [], Sublayer("", "none")
        for part in self.family.sublayers:
            module = functools.reduce(first_of, part.module.split("."), layer) if part.module else layer
            if module is None or (fields := getattr(self, part.kind)(module)) is None:
                continue
            is_parallel = part.beside == last.module and getattr(layer, "use_parallel_residual", True)
            before = first_of(layer, part.before, *[last.before] * is_parallel)
            norms = {"before": before, "after": first_of(layer, part.after), "joint": first_of(layer, part.joint)}
            fields |= {name: self.norm(norm, self.width) for name, norm in norms.items()}
            scale = getattr(layer, "residual_multiplier", 1)
            found.append(cpp.Sublayer(**fields, is_parallel=is_parallel, scale=scale))
            last = part
        found[-1].stream_scale = float(getattr(layer, "layer_scalar", 1))
        return found

    def norm(self, norm: Any, width: int, offset: float | None = None) -> Any:
        """`width` is how many values it takes together."""
        if norm is None:
            return cpp.Norm()
        gain, bias = (self.matrices.vector(getattr(norm, name, None)) for name in ("weight", "bias"))
        offset = 1 if first_of(norm, "weight") is None else self.family.norm_offset if offset is None else offset
        epsilon = first_of(norm, "eps", "variance_epsilon", default=1e-5)
        centers = "LayerNorm" in type(norm).__name__
        return cpp.Norm(width=width, gain=gain, bias=bias, offset=offset, epsilon=epsilon, centers=centers)

    def projection(self, *layers: Any) -> Any:
        linears = [Linear(layer.weight, weight_of(layer), layer.bias, self._loras.get(layer)) for layer in layers]
        return self.matrices.projection(linears, self.quantized)

    def attention(self, module: Any) -> Fields:
        config, first, (last,) = self.config, _layers_in(module, _ATTENTION_IN), _layers_in(module, _ATTENTION_OUT)
        if getattr(config, "clip_qkv", None) is not None:
            raise NotImplementedError("it does not clip queries, keys and values")
        width = first_of(module, "head_dim", "head_size")
        heads = shape_of(last)[1] // width
        kv_heads = heads // getattr(module, "num_key_value_groups", 1)
        work = cpp.Attention(heads=heads, kv_heads=kv_heads, head_width=width, scale=module.scaling)
        _place_heads(work, module, first)
        kind = (getattr(config, "layer_types", None) or [None] * (self._index + 1))[self._index]
        self._kv_layers += [kind] * bool(work.keys.stride)
        work.kv_layer = max(index for index, stored in enumerate(self._kv_layers) if stored == kind)
        for name, count in (("query", heads), ("key", kv_heads), ("value", 0)):
            norm = first_of(module, f"{name[0]}_norm", f"{name[0]}_layernorm")
            is_over_all_heads = getattr(first_of(norm, "weight"), "shape", None) == (count * width,)
            setattr(work, f"{name}_norm", self.norm(norm, width * (count if is_over_all_heads else 1)))
        if (rotary := first_of(self.decoder, "rotary_emb")) is not None and self.family.rotates(module):
            work.rotary = kinds.index(kind) if kind in (kinds := kinds_of(rotary)) else 0
            work.turns_neighbours = self.family.turns_neighbours
        if config.model_type == "ministral3":
            work.heat = config.rope_parameters["llama_4_scaling_beta"]
            work.heat_period = config.rope_parameters["original_max_position_embeddings"]
        # Only Gemma 2 passes its cap on, and SDPA ignores it.
        if config.model_type == "gemma2" and attention_of(config) != "sdpa":
            work.cap = module.attn_logit_softcapping or 0
        work.window = min(window_of(config, kind) or 0, 1 << 30)
        work.sees_ahead = getattr(module, "sees_ahead", False)
        work.sees_spans = sees_spans(config, window_of(config, kind))
        work.sinks = self.matrices.vector(first_of(module, "sinks"))
        return self._between(first, work, last)

    def mlp(self, module: Any) -> Fields | None:
        if not (first := _layers_in(module, _MLP_IN)):
            return None
        block = getattr(self._layer, "mlp", None)
        if module is getattr(block, "shared_expert", None):
            first += _layers_in(block, ("shared_expert_gate",))  # type: ignore[arg-type]
        return self._between(first, cpp.Mlp(activation=_activation(module)), *_layers_in(module, _MLP_OUT))

    def layer_input(self, layer: Any) -> Fields | None:
        if not hasattr(layer, "per_layer_input_gate"):
            return None
        work = cpp.Mlp(activation=_activation(layer), layer_input=self._index)
        return self._between([layer.per_layer_input_gate], work, layer.per_layer_projection)

    def experts(self, module: Any) -> Fields | None:
        if (experts := first_of(module, "experts")) is None:
            return None
        router, count, matrices = first_of(module, "router", "gate"), experts.num_experts, self.matrices
        if getattr(router, "num_group", 1) > 1:
            raise NotImplementedError("it does not choose experts by groups")
        bias = first_of(module, "expert_bias", default=first_of(router, "e_score_correction_bias"))
        work = cpp.Experts(
            experts=[self._expert(experts, index) for index in range(count)],
            is_interleaved=not getattr(experts, "is_concatenated", True),
            top_k=first_of(router, "top_k") or self.config.top_k_experts,
            is_sigmoid=self.family.has_sigmoid_router,
            choice_bias=matrices.vector(bias),
            renormalizes=bool(getattr(router, "norm_topk_prob", True)),
            epsilon=1e-6 if self.config.model_type == "lfm2_moe" else 0,
            factors=[getattr(router, "routed_scaling_factor", 1)] * count,
        )
        work.activation = _activation(experts)
        if hasattr(experts, "alpha"):
            work.activation = cpp.Activation(kind=cpp.ActivationKind.clamped, alpha=experts.alpha, limit=experts.limit)
        if hasattr(router, "per_expert_scale"):  # Gemma 4
            gain = matrices.vector(matrices.copied(router.scale) * router.scalar_root_size)
            work.router_norm = cpp.Norm(width=self.width, gain=gain, epsilon=router.eps)
            work.factors, router = matrices.copied(router.per_expert_scale).tolist(), router.proj
        # A near-tie between two experts changes much, so the router is never rounded.
        logits = matrices.projection([Linear(router.weight, router.weight, first_of(router, "bias"))], "exact")
        self.projections += [[], []]
        return {"in_": logits, "work": work}

    def _expert(self, experts: Any, index: int) -> Any:
        def projection(name: str) -> Any:
            parameter, biases = getattr(experts, name), first_of(experts, f"{name}_bias")
            weight = parameter[index].T if experts.is_transposed else parameter[index]
            layer = Linear(parameter, weight, None if biases is None else biases[index], expert=index)
            return self.matrices.projection([layer], self.quantized)

        return cpp.Expert(in_=projection("gate_up_proj"), out=projection("down_proj"))

    def conv(self, module: Any) -> Fields:
        return self._between([module.in_proj], cpp.ShortConv(**self._convolution(module.conv)), module.out_proj)

    def delta_net(self, module: Any) -> Fields:
        sizes = module.num_v_heads, module.num_k_heads, module.head_k_dim, module.head_v_dim
        work = cpp.DeltaNet(**self._recurrence(module, *sizes), norm=self.norm(module.norm, module.head_v_dim, 0))
        first = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
        return self._between(list(first), work, module.out_proj)

    def mamba2(self, module: Any) -> Fields:
        if tuple(module.time_step_limit) != (0, math.inf):
            raise NotImplementedError("it does not limit time steps, which Transformers does in a prompt alone")
        sizes = module.num_heads, module.n_groups, module.ssm_state_size, module.head_dim
        norm = self.norm(module.norm, getattr(module.norm, "group_size", module.intermediate_size))
        work = cpp.Mamba2(**self._recurrence(module, *sizes), norm=norm, skips=self.matrices.copied(module.D).tolist())
        return self._between([module.in_proj], work, module.out_proj)

    def _recurrence(self, module: Any, *sizes: int) -> Fields:
        if module.activation != "silu":
            raise NotImplementedError(f"it does not know the activation {module.activation} in a recurrent layer")
        fields: Fields = dict(zip(("heads", "key_heads", "key_width", "value_width"), sizes, strict=True))
        rates, biases = (self.matrices.copied(weight).tolist() for weight in (module.A_log, module.dt_bias))
        return fields | {"log_rates": rates, "time_biases": biases} | self._convolution(module.conv1d)

    def _convolution(self, conv: nn.Conv1d) -> Fields:
        taps = self.matrices.vector(self.matrices.copied(conv.weight)[:, 0].T.contiguous())
        return {"channels": conv.in_channels, "taps": taps, "bias": self.matrices.vector(conv.bias)}

    def _between(self, first: list[nn.Module], work: Any, last: nn.Module) -> Fields:
        self.projections += [first, [last]]
        return {"in_": self.projection(*first), "work": work, "out": self.projection(last)}


def _place_heads(work: Any, module: nn.Module, layers: list[nn.Module]) -> None:
    """Tells attention where its heads lie among the outputs of `layers`."""
    width, outputs = work.head_width, sum(shape_of(layer)[0] for layer in layers)
    if hasattr(module, "query_key_value"):  # GPT-NeoX has a query, a key and a value for each head in turn.
        work.queries, work.keys, work.values = (cpp.Heads(first=at * width, stride=3 * width) for at in range(3))
        return
    has_gates = hasattr(module, "q_proj") and shape_of(layers[0])[0] == 2 * work.heads * width
    work.queries = cpp.Heads(stride=width * (1 + has_gates))
    work.gates = cpp.Heads(first=width, stride=2 * width * has_gates)
    if outputs > (queries := work.heads * work.queries.stride):
        # Where there is no layer for the values, they are the keys.
        work.keys, work.values = (
            cpp.Heads(first=at, stride=width) for at in (queries, outputs - work.kv_heads * width)
        )
