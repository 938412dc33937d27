"""The weights of a DFlash or DSpark drafter, under their makers' names."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen3ForCausalLM
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, Qwen3RotaryEmbedding, apply_rotary_pos_emb

from ..backbone.adapter import Backbone
from ..checkpoints.tensor_files import TensorFiles
from .base import Products, with_output_layer
from .dflash_format import DFlashFormat

# These serve training, or estimate what the planner knows from its record.
_UNUSED = r"t2d|verifier_lm_head\.weight|verifier_norm\.weight|confidence_head\.proj\.(weight|bias)"


class MarkovHead(nn.Module):
    """DSpark's head, which adds to a slot's logits what follows from the token before its guess."""

    def __init__(self, rank: int, kind: str, width: int, tokens: int, outputs: int) -> None:
        super().__init__()
        self.kind, self.markov_w1, self.markov_w2 = kind, nn.Embedding(tokens, rank), nn.Linear(rank, outputs, False)
        if kind == "gated":
            self.gate_proj = nn.Linear(width + rank, rank)
        elif kind == "rnn":
            self.joint_proj = nn.Linear(2 * rank + width, 3 * rank)

    def forward(self, tokens: Tensor, state: Tensor, memories: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the inputs of `markov_w2` after each of `tokens`, and the (tokens, rank) memories of their lines."""
        before = self.markov_w1(tokens)
        states = state.to(before).expand(len(tokens), -1)
        if self.kind == "gated":
            return self.gate_proj(torch.cat([states, before], -1)).sigmoid() * before, memories
        if self.kind == "rnn":
            gate, fresh, output = self.joint_proj(torch.cat([memories, before, states], -1)).chunk(3, -1)
            return output.tanh(), torch.lerp(fresh.tanh(), memories, gate.sigmoid())
        return before, memories


class DFlashModule(nn.Module):
    """A drafter without weights, for a target with a vocabulary of `tokens`, and a file with these `shapes`.

    Raises `ValueError`, as `DFlashFormat.of` does, unless those are the shapes of its own weights.

    Attributes:
        body: Its layers, as a stock model that reads embeddings.
    """

    d2t: Tensor | None

    def __init__(self, format: DFlashFormat, tokens: int, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.format, config = format, format.body
        width, outputs = config.hidden_size, shapes.get("d2t", (tokens,))[0]
        with torch.device("meta"):
            self.body: Any = Qwen3ForCausalLM(config)
            self.fc = nn.Linear(len(format.taps) * format.target_sizes["hidden_size"], width, bias=False)
            self.hidden_norm = Qwen3RMSNorm(width, config.rms_norm_eps)
            self.markov_head = MarkovHead(*format.markov, width, tokens, outputs) if format.markov[0] else None
            self.embed_tokens = nn.Embedding(tokens, width) if "embed_tokens.weight" in shapes else None
            self.lm_head = nn.Linear(width, outputs, False) if shapes.keys() & {"lm_head.weight", "d2t"} else None
            self.register_buffer("d2t", torch.empty(outputs, dtype=torch.long) if "d2t" in shapes else None)
        self.body.lm_head = self.body.model.embed_tokens = None
        self._names = {name.removeprefix("body.model."): name for name in self.state_dict()}
        expected = {name.removeprefix("body.model."): tuple(weight.shape) for name, weight in self.state_dict().items()}
        for name in sorted(shapes.keys() - expected.keys()):
            if not re.fullmatch(_UNUSED, name):
                raise ValueError(f"has the tensor {name!r}, which TiDAR does not know")
        for name, shape in expected.items():
            if shapes.get(name) != shape:
                raise ValueError(f"needs a tensor {name!r} of the shape {shape}, and has {shapes.get(name, 'none')}")

    def load(self, files: TensorFiles, target: Backbone) -> None:
        """Reads its weights. It shares the target's embeddings and output layer, unless it has its own."""
        tensors, layers = files.read(self._names), self.body.model.layers
        self.load_state_dict({self._names[name]: tensor for name, tensor in tensors.items()}, assign=True)
        self.requires_grad_(False).eval()
        self.body.model.rotary_emb = Qwen3RotaryEmbedding(self.format.body)
        for layer, sees_ahead in zip(layers, self.format.sees_ahead, strict=True):
            layer.self_attn.sees_ahead = sees_ahead
            if self.format.turns_neighbours:
                _pair_halves(layer.self_attn)
        with_output_layer(self.body, (self.lm_head or target.output_layer).weight)  # type: ignore[arg-type]
        self.embeddings = (self.embed_tokens or target.embeddings).weight
        self.embedding_scale = self.format.scale_for(target.config)

    def block(self, root: int, slots: int) -> Tensor:
        """Returns the (slots, width) embeddings of a block."""
        return self.embeddings[[root, *[self.format.mask_token] * (slots - 1)]] * self.embedding_scale

    def entries(self, taps: Tensor, start: int, products: Products) -> list[Tensor]:
        """Returns the `kv`, as a runner takes it, of tokens with these tapped states from the position `start` on."""
        model, width = self.body.model, self.format.body.head_dim
        attentions = [layer.self_attn for layer in model.layers]
        context = self.hidden_norm(products((self.fc,))(taps))
        found = products(tuple(part for each in attentions for part in (each.k_proj, each.v_proj)))(context)
        keys, values = found.view(len(taps), len(attentions), 2, -1, width).permute(2, 1, 3, 0, 4)
        keys = torch.stack([each.k_norm(key) for each, key in zip(attentions, keys, strict=True)])
        positions = torch.arange(start, start + len(taps), device=keys.device)[None]
        keys, _ = apply_rotary_pos_emb(keys, keys[:0], *model.rotary_emb(keys, positions))
        return [part for pair in zip(keys, values, strict=True) for part in pair]


def _pair_halves(attention: Any) -> None:
    """Reorders queries and keys alike, so that the pairs which were neighbours are the two halves of a head."""
    for module in (attention.q_proj, attention.k_proj, attention.q_norm, attention.k_norm):
        for weight in module.parameters():
            weight.data = weight.data.unflatten(0, (-1, attention.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
