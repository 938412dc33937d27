"""The loss of a previous-token head that guesses alone, computed from records."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, pad

from ...model.lines import SURVIVAL
from ...modeling_tidar import TiDARForCausalLM
from .records import Records

WINDOW = 16  # The roots in one example. It is short, so that a batch mixes many answers.
# The weight of the distance to the model's own hidden state, which tells more than a token does. From 72k tokens of
# SmolLM3-3B, a first guess was right 31.2% of the time with a weight of 0, 33.4% with 3, and 33.5% with 10.
_REGRESSION = 5


class Windows(torch.utils.data.Dataset):
    """The records, in examples of `WINDOW` tokens, each with the `reach` tokens that follow."""

    def __init__(self, records: Records, reach: int) -> None:
        self._size = WINDOW + reach
        self._starts = [(file, start) for file in records.files for start in range(0, len(file["tokens"]), WINDOW)]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        file, start = self._starts[index]
        parts = {name: tensor[start : start + self._size] for name, tensor in file.items()}
        return {name: pad(part, (0, 0) * (part.ndim - 1) + (0, self._size - len(part))) for name, part in parts.items()}


class HeadLoss(nn.Module):
    """What `Trainer` trains: it holds the head's weights, and only reads the backbone's embeddings and output layer."""

    def __init__(self, model: TiDARForCausalLM, dtype: torch.dtype) -> None:
        super().__init__()
        assert model.drafter.head is not None
        self.head, self._backbone, self._dtype = model.drafter.head, model.parts.backbone, dtype
        self._distillation = model.config.distillation

    def forward(self, tokens: Tensor, states: Tensor, likely: Tensor, goes_on: Tensor) -> dict[str, Tensor]:
        """Takes a batch of `Windows`. Each root starts a line of guesses, from the state that it was picked from."""
        width, states = states.shape[-1], states.to(self._dtype)
        ids = torch.cat([tokens.flatten(), likely.flatten()]).unique()  # No other token gets a logit.
        output_head = self._backbone.head().restricted(ids, self._dtype)
        with torch.no_grad():
            embeds = self._backbone.embed(tokens)
            targets = output_head(states).softmax(-1, dtype=torch.float32).mul_(self._distillation)
            targets.scatter_(2, torch.searchsorted(ids, tokens)[..., None], 1 - self._distillation, reduce="add")
            variance = states.flatten(0, 1).float().var(0).mean().clamp(min=1e-12)
        # The head's first input is a mask's state, which is zero here.
        mix, out = self.head.mix[:, width:].to(self._dtype), self.head.out.to(self._dtype)
        products = (lambda inputs: linear(inputs[..., width:], mix)), (lambda inner: linear(inner, out))
        state, weights = states[:, :WINDOW], torch.ones_like(tokens[:, :WINDOW], dtype=torch.float32)
        loss = total = weights.new_zeros(())
        for level in range(self.head.reach):
            at, after = slice(level, level + WINDOW), slice(level + 1, level + 1 + WINDOW)
            state = self.head(torch.zeros_like(state), state, embeds[:, at], products)
            weights = weights * goes_on[:, at] * (SURVIVAL if level else 1)
            losses = cross_entropy(
                output_head(state).flatten(0, 1).float(), targets[:, after].flatten(0, 1), reduction="none"
            )
            losses += _REGRESSION / variance * (state - states[:, after]).float().square().mean(-1).flatten()
            loss, total = loss + losses @ weights.flatten(), total + weights.sum()
        return {"loss": loss / total.clamp(min=1)}
