"""Who sees whom."""

import random

import pytest
import reference
import torch
from tiny import convert, noise

from modeling_tidar import TiDARConfig
from modeling_tidar.layout import tree_layout
from modeling_tidar.model.blocks import hang_blocks
from modeling_tidar.model.scoring import run_rows


@pytest.mark.parametrize("seed", range(30))
def test_the_mask_of_a_tree_equals_the_loop_written_one(seed):
    rng = random.Random(seed)
    cached, size, window = rng.randrange(5), rng.randint(1, 4), rng.choice([None, 1, 3])
    parents, line = [-1], [0]
    for token in range(1, rng.randint(1, 12)):
        line = line[: rng.randint(1, len(line))]
        parents.append(line[-1])
        line.append(token)
    anchors = rng.sample(range(len(parents)), rng.randint(0, len(parents)))
    layout = tree_layout([(parents, anchors, cached)], size, 100, torch.device("cpu"))

    whole = [*range(-1, cached - 1), *(parent + cached for parent in parents)]
    positions = []
    for parent in whole:
        positions.append(0 if parent < 0 else positions[parent] + 1)
    expected = reference.sees(whole, [anchor + cached for anchor in anchors], size, positions, window)
    assert torch.equal(layout.slots().table(torch.ones(1, cached, dtype=torch.bool), window)[0], expected[cached:])
    masks = [positions[anchor + cached] + 1 + slot for anchor in anchors for slot in range(size)]
    assert layout.slot_positions[0].tolist() == positions[cached:] + masks


@pytest.mark.parametrize("length", [2, 3, 4, 5, 9])
def test_the_training_mask_equals_the_loop_written_one(length):
    layout, _ = hang_blocks(TiDARConfig(block_size=4), noise(1, length), None, None, training=False)
    anchors = list(range(-1, length - 1, 4))
    assert torch.equal(
        layout.slots().table()[0], reference.sees(list(range(-1, length - 1)), anchors, 4, range(length))
    )
    assert layout.mask_positions.flatten().tolist() == list(range(4 * len(anchors)))


def test_full_context_masks_see_the_whole_row_and_earlier_blocks():
    with pytest.warns(UserWarning, match="own answer"):
        config = TiDARConfig(block_size=2, max_len=6, training_mask="full_context")
    layout, _ = hang_blocks(config, noise(1, 6), None, None, training=True)
    expected = [[k <= q if q < 6 else k // 2 <= q // 2 for k in range(12)] for q in range(12)]
    assert layout.slots().table()[0].tolist() == expected
    assert layout.slot_positions[0].tolist() == list(range(12))
    assert config.max_position_embeddings == 12


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("frozen", [False, True])
def test_changing_a_token_changes_only_what_may_see_it(attention, frozen):
    model, ids = convert("llama", attention, freeze_backbone=frozen), noise(1, 12)
    layout, _ = hang_blocks(model.config, ids, None, None, training=False)
    tokens, masks, _ = run_rows(model.parts, model.parts.backbone.embed(ids), layout)
    for i in range(12):
        changed = ids.clone()
        changed[0, i] = 0
        new_tokens, new_masks, _ = run_rows(model.parts, model.parts.backbone.embed(changed), layout)
        assert (new_tokens != tokens).any(-1)[0].tolist() == [j >= i for j in range(12)]
        assert (new_masks != masks).any(-1)[0].tolist() == [[4 * block > i] * 4 for block in range(3)]


def test_random_anchors_fall_on_labels_and_keep_each_rows_weight():
    labels = noise(2, 30)
    labels[0, :20] = -100
    config = TiDARConfig(block_size=3, num_anchors=5, slot_weights=[0.5, 2, 1])
    starts = set()
    for _ in range(40):
        layout, targets = hang_blocks(config, labels, None, None, training=True)
        assert layout.anchors.shape == (2, 5)
        assert torch.equal(targets.covered[..., 0], layout.anchors + 1)
        torch.testing.assert_close(targets.weights.sum((1, 2)), torch.tensor([10.0, 29.0]))
        starts |= set(targets.covered[0, :, 0].tolist())
    assert starts == set(range(20, 30))
