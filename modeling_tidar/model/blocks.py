"""Hangs blocks on training rows, and says what each of their masks has to predict."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backbone.positions import Positions
from ..configuration_tidar import TiDARConfig
from ..layout import Layout

IGNORE = -100


@dataclass(frozen=True)
class Targets:
    """What a batch is scored on.

    Attributes:
        labels: (rows, tokens) The labels that count, and `IGNORE` elsewhere.
        previous: (rows, tokens) The index of the real token before each token: the one whose AR logits predict it.
        covered: (rows, blocks, block_size) The index of the token that each mask predicts.
        weights: (rows, blocks, block_size) How much each mask counts. A row's weights sum to its number of labels.
    """

    labels: Tensor
    previous: Tensor
    covered: Tensor
    weights: Tensor


def longest_row(config: TiDARConfig) -> int:
    """Returns the most tokens in a training row. Under `full_context` its masks take half of the positions."""
    limit = Positions.of(config.text_config).limit
    return limit // 2 if config.training_mask == "full_context" else limit


@dataclass(frozen=True)
class _Documents:
    """The rows of a batch with their padding moved to the end. Each tensor is (rows, tokens).

    Attributes:
        given_index: Where each token is in its row as given.
        positions: The position of each token.
        is_first: Whether a token opens a document. Each token of padding is one.
        first: The index of the first token of each token's document.
        last: The index of its last token.
        labels: The labels that count, and `IGNORE` elsewhere.
    """

    given_index: Tensor
    positions: Tensor
    is_first: Tensor
    first: Tensor
    last: Tensor
    labels: Tensor

    @property
    def index(self) -> Tensor:
        return _column_indices(self.labels)


def _column_indices(batch: Tensor) -> Tensor:
    return torch.arange(batch.shape[1], device=batch.device).expand_as(batch)


def true_first(flags: Tensor) -> Tensor:
    """Returns the columns at which each row of `flags` is true, in their order.

    Other columns fill the rows up to one length, which is at least 1.
    """
    count = max(1, int(flags.sum(1).max()))
    return flags.argsort(dim=1, descending=True, stable=True)[:, :count]


def _find_documents(labels: Tensor, is_real: Tensor, positions: Tensor) -> _Documents:
    """A document starts wherever the positions do not go up by one. Its first label does not count."""
    given_index = is_real.argsort(dim=1, descending=True, stable=True)
    positions = positions.gather(1, given_index)
    is_first = pad(positions.diff() != 1, (1, 0), value=True) | ~is_real.gather(1, given_index)
    is_last = is_first.roll(-1, 1)
    index = _column_indices(labels)
    first = index.masked_fill(~is_first, 0).cummax(1).values
    last = index.masked_fill(~is_last, labels.shape[1]).flip(1).cummin(1).values.flip(1)
    labels = labels.gather(1, given_index).masked_fill(is_first, IGNORE)
    return _Documents(given_index, positions, is_first, first, last, labels)


def _random_starts(documents: _Documents, count: int) -> Tensor:
    """Returns (rows, tokens), true at up to `count` random labels of each row."""
    is_labelled = documents.labels != IGNORE
    draw = torch.rand(is_labelled.shape, device=is_labelled.device).masked_fill(~is_labelled, -1)
    chosen = draw.topk(min(count, draw.shape[1])).indices
    return torch.zeros_like(is_labelled).scatter(1, chosen, True) & is_labelled


def _grid_starts(documents: _Documents, config: TiDARConfig, training: bool) -> Tensor:
    """Returns (rows, tokens), true at the first token of each document and at every `block_size`-th."""
    depth = documents.index - documents.first
    shift: Tensor | int = 0
    if training and config.training_mask == "prefix" and not Positions.of(config.text_config).are_rotary:
        # Learned positions would otherwise teach blocks to draft on the grid alone.
        shift = torch.randint(config.block_size, (len(depth), 1), device=depth.device)
    return ((depth + shift) % config.block_size == 0) | (depth == 0)


def _candidate_blocks(documents: _Documents, config: TiDARConfig, training: bool) -> tuple[Tensor, Tensor]:
    """For a block that starts at each token: the index of the token that each mask predicts, and whether that counts.

    Both are (rows, tokens, block_size). Nothing counts where no block starts.
    """
    wanted = documents.index[..., None] + torch.arange(config.block_size, device=documents.labels.device)
    covered = torch.minimum(wanted, documents.last[..., None])

    def at_covered(values: Tensor) -> Tensor:
        return values.gather(1, covered.flatten(1)).view_as(covered)

    counts = (wanted == covered) & (at_covered(documents.labels) != IGNORE)
    if training and config.num_anchors:
        return covered, counts & _random_starts(documents, config.num_anchors)[..., None]
    starts = _grid_starts(documents, config, training)
    block = starts.cumsum(1)
    is_before_next_block = at_covered(block) == block[..., None]
    return covered, counts & starts[..., None] & is_before_next_block


def _mask_weights(counts: Tensor, slot_weights: list[float] | None, num_labels: Tensor) -> Tensor:
    """Returns the weights of the (rows, blocks, block_size) masks. Those of a row sum to its `num_labels`."""
    by_slot = torch.tensor(slot_weights or 1.0, device=counts.device).float()
    weights = torch.where(counts, by_slot, 0.0)
    return weights * (num_labels / weights.sum((1, 2)).clamp(min=1e-9))[:, None, None]


def hang_blocks(
    config: TiDARConfig, labels: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, training: bool
) -> tuple[Layout, Targets]:
    """Lays out a batch: each block hangs on the token before the first one that it predicts."""
    is_real = torch.ones_like(labels, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
    positions = is_real.cumsum(1) - 1 if position_ids is None else position_ids.expand_as(labels)
    positions = positions.masked_fill(~is_real, 0)
    length = int(positions.max()) + 1
    if length > longest_row(config):
        raise ValueError(f"A row of {length} tokens is longer than the model's {longest_row(config)} positions.")

    documents = _find_documents(labels, is_real, positions)
    covered, counts = _candidate_blocks(documents, config, training)
    row = torch.arange(len(labels), device=labels.device)[:, None]
    start = true_first(counts.any(2))  # One block stays even without labels, so that every weight gets a gradient.
    weights = _mask_weights(counts[row, start], config.slot_weights, (documents.labels != IGNORE).sum(1))

    # From here on, indices are those of the rows as given.
    given_index = documents.given_index
    previous = given_index.roll(1, 1)
    last = given_index.gather(1, documents.last)
    covered = given_index[row[..., None], covered[row, start]]
    mask_positions = documents.positions[row, start][..., None] + torch.arange(config.block_size, device=row.device)
    full_context = config.training_mask == "full_context"
    if full_context:
        anchors = last[row, start]
        mask_positions = mask_positions + positions.gather(1, anchors)[..., None] + 1
    else:
        anchors = previous.masked_fill(documents.is_first, -1)[row, start]
    mask_positions = mask_positions.clamp(max=Positions.of(config.text_config).limit - 1)

    as_given = given_index.argsort(1)
    layout = Layout(positions, (last + 1).gather(1, as_given), anchors, mask_positions, full_context)
    return layout, Targets(documents.labels.gather(1, as_given), previous.gather(1, as_given), covered, weights)
