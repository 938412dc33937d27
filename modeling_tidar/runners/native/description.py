"""Describes a model to the C++ code. `src/model.h` says what each value means."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import gelu, silu

from ...backbone.attention_masks import window_of
from ...backbone.positions import kinds_of
from ...drafter.parts import ModelParts
from ...internals import attention_of
from .library import cpp
from .matrices import Matrices


def _is_gelu(feed_forward: nn.Module) -> bool:
    activation: Any = getattr(feed_forward, "act_fn", None) or feed_forward.activation_fn
    points = torch.linspace(-4, 4, 17, dtype=torch.float32, device="cpu")
    for is_gelu, expected in ((False, silu(points)), (True, gelu(points, approximate="tanh"))):
        if torch.allclose(activation(points.clone()), expected, atol=1e-5):
            return is_gelu
    raise NotImplementedError(f"it does not know the activation {type(activation).__name__}")


class _Describer:
    def __init__(self, model: ModelParts, matrices: Matrices, quantized: str | None) -> None:
        self.model, self.matrices, self.quantized = model, matrices, quantized
        self.config, self.decoder = model.backbone.config, model.backbone.decoder
        self.is_gemma = self.config.model_type.startswith("gemma")
        loras = model.drafter.updates
        # For each layer, its group's LoRA and the layers of that group, in the order of the LoRA's rows.
        self.loras = {name: (lora, group) for group, lora in zip(loras.groups, loras(), strict=True) for name in group}

    def norm(self, owner: nn.Module, name: str) -> Any:
        if (norm := getattr(owner, name, None)) is None:
            return cpp.Norm()
        epsilon = norm.eps if self.is_gemma else norm.variance_epsilon
        return cpp.Norm(self.matrices.vector(norm.weight), float(self.is_gemma), epsilon)

    def projection(self, path: str, *choices: tuple[str, ...]) -> Any:
        """Takes the first of `choices` whose layers the module at `path` has."""
        owner = self.decoder.get_submodule(path)
        names = [f"{path}.{name}" for name in next(choice for choice in choices if hasattr(owner, choice[0]))]
        layers: list[Any] = [self.decoder.get_submodule(name) for name in names]
        lora, group = self.loras.get(names[0], (None, names))
        weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
        return self.matrices.projection(weights, biases, self.quantized, lora, list(map(group.index, names)))

    def layer(self, index: int) -> Any:
        path = f"layers.{index}"
        layer: Any = self.decoder.get_submodule(path)
        attention, kind = layer.self_attn, (getattr(self.config, "layer_types", None) or [None] * (index + 1))[index]
        # Gemma 2 and 3 have a norm on both sides of each branch, and use one of Llama's names for another place.
        norms = ["input_layernorm", "", "post_attention_layernorm", ""]
        if hasattr(layer, "pre_feedforward_layernorm"):
            norms[1:] = "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
        kinds = kinds_of(self.decoder.get_submodule("rotary_emb"))
        # Only Gemma 2 passes its cap on, and SDPA ignores it.
        is_capped = self.config.model_type == "gemma2" and attention_of(self.config) != "sdpa"
        return cpp.Layer(
            attention=cpp.Branch(
                self.norm(layer, norms[0]),
                self.projection(f"{path}.self_attn", ("q_proj", "k_proj", "v_proj"), ("qkv_proj",)),
                self.projection(f"{path}.self_attn", ("o_proj",)),
                self.norm(layer, norms[1]),
            ),
            feed_forward=cpp.Branch(
                self.norm(layer, norms[2]),
                self.projection(f"{path}.mlp", ("gate_proj", "up_proj"), ("gate_up_proj",)),
                self.projection(f"{path}.mlp", ("down_proj",)),
                self.norm(layer, norms[3]),
            ),
            query_norm=self.norm(attention, "q_norm"),
            key_norm=self.norm(attention, "k_norm"),
            rotary=(kinds.index(kind) if kind in kinds else 0) if getattr(attention, "use_rope", True) else -1,
            window=min(window_of(self.config, kind) or 0, 1 << 30),
            scale=attention.scaling,
            cap=(is_capped and attention.attn_logit_softcapping) or 0,
        )

    def settings(self) -> Any:
        backbone, config = self.model.backbone, self.config
        layer: Any = self.decoder.get_submodule("layers.0")
        head, dtype = backbone.head(), backbone.embeddings.weight.dtype
        token_scale = getattr(backbone.embeddings, "embed_scale", None)
        return cpp.Settings(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_width=layer.self_attn.head_dim,
            cache_format=cpp.Format.bfloat16 if dtype == torch.bfloat16 else cpp.Format.float32,
            is_gelu=_is_gelu(layer.mlp),
            token_scale=1 if token_scale is None else float(token_scale.to(dtype)),
            input_scale=getattr(self.decoder, "embedding_multiplier", 1),
            branch_scale=getattr(layer, "residual_multiplier", 1),
            logit_scale=head.scale,
            logit_cap=head.cap or 0,
            mask_limit=min(backbone.positions.drafting_limit, 1 << 30),
        )

    def guessing(self, output_head: Any) -> Any:
        output, drafter, matrices = self.model.backbone.output_layer.weight, self.model.drafter, self.matrices
        products = [cpp.Projection()] * 2
        if drafter.head:
            products = [
                matrices.projection([weight], [None], "int8") for weight in (drafter.head.mix, drafter.head.out)
            ]
        if self.quantized != "int4" or drafter.vocabulary:
            output_head = matrices.projection([output[: drafter.vocabulary]], [None], "int4")
        return cpp.Guessing(output_head, matrices.in_place(output), *products)


def describe(model: ModelParts, matrices: Matrices, quantized: str | None) -> Any:
    """Returns the C++ model. Raises `NotImplementedError` for one that the C++ code cannot take."""
    describer, backbone = _Describer(model, matrices, quantized), model.backbone
    output = backbone.output_layer
    try:
        head = matrices.projection([output.weight], [output.bias], quantized)
        return cpp.Model(
            settings=describer.settings(),
            embeddings=matrices.in_place(backbone.embeddings.weight),
            mask_embeddings=matrices.in_place(model.drafter.mask_embeddings.weight),
            layers=[describer.layer(index) for index in range(backbone.config.num_hidden_layers)],
            norm=describer.norm(backbone.decoder, "norm"),
            head=head,
            guessing=describer.guessing(head),
        )
    except (AttributeError, ValueError) as error:
        raise NotImplementedError(f"the model is not built as it expects: {str(error).rstrip('.')}") from error
