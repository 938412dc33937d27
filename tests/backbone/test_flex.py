"""Flex attention, against SDPA. Without a GPU it runs uncompiled, and has no backward pass."""

import copy

import pytest
import torch
from recorded import Calls
from tiny import DEVICES, left_padded, noise, stock_model, text
from torch.nn.attention.flex_attention import create_mask, flex_attention
from torch.utils._pytree import tree_leaves

from modeling_tidar import TiDARConfig, TiDARForCausalLM
from modeling_tidar.backbone.training_masks import training_masks
from modeling_tidar.model.blocks import hang_blocks
from modeling_tidar.training.models import use_flex


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "frozen"), [("llama", False), ("llama", True), ("gemma3_text", False)])
def test_losses_gradients_and_tokens_equal_those_under_sdpa(guessers, tmp_path, device, family, frozen):
    sdpa = copy.deepcopy(guessers(family)).to(device)
    sdpa.save_pretrained(tmp_path)
    flex = type(sdpa).from_pretrained(tmp_path, attn_implementation="flex_attention").to(device)
    assert flex.backbone.config._attn_implementation == "flex_attention"
    inputs = {name: part.to(device) for name, part in left_padded([text(1, 130)[0], text(1, 9)[0]]).items()}
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    found = []
    for model in (flex, sdpa):
        model.zero_grad()
        model.backbone.requires_grad_(not frozen)
        on_gpu = device == "cuda"
        with torch.set_grad_enabled(on_gpu), torch.compiler.set_stance("default" if on_gpu else "force_eager"):
            loss = model(**inputs, labels=labels).loss
            if on_gpu:
                loss.backward()
            tokens = model.generate(inputs["input_ids"][:1, :9], max_new_tokens=12, drafting="tree")
        found.append([loss, model.drafter.mask_embeddings.weight.grad, tokens])
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def packed_layout(length, **settings):
    config = TiDARConfig(stock_model(max_position_embeddings=2 * length).config, block_size=4, **settings)
    ids, mask = noise(2, length), torch.ones(2, length, dtype=torch.long)
    mask[1, :37] = 0
    positions = torch.stack([torch.arange(length) % (length * 2 // 3), (torch.arange(length) - 37).clamp(min=0)])
    return hang_blocks(config, ids.masked_fill(mask == 0, -100), mask, positions, training=True)[0]


def flex_config(window=None):
    return stock_model("mistral", "flex_attention", sliding_window=window).config


def tiles_of(counts, columns):
    listed = torch.arange(columns.shape[-1]) < counts[..., None]
    tiles = torch.zeros_like(listed).scatter(-1, columns.long(), listed)[:, 0]
    return tiles.repeat_interleave(128, 1).repeat_interleave(128, 2)


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("settings", [{}, {"num_anchors": 50}, {"training_mask": "full_context"}])
def test_the_tiles_that_a_kernel_reads_give_the_dense_mask(settings, window):
    layout = packed_layout(700, **settings)
    dense, slots = layout.slots().table(window=window), layout.slot_positions.shape[1]
    for start, stop in ((0, slots), (0, 700), (700, slots)):
        mask = training_masks(flex_config(window), layout, torch.float32)(start, stop)
        assert mask.shape == (2, 1, stop - start, stop)
        rule = create_mask(mask.mask_mod, 2, 1, stop - start, stop, "cpu")[:, 0]
        some, every = (
            tiles_of(*listed)[:, : stop - start, :stop]
            for listed in ((mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices))
        )
        assert not (some & every).any() and torch.equal(every | (some & rule), dense[:, start:stop, :stop])


def test_the_papers_length_builds_nothing_dense_and_skips_most_tiles():
    layout = packed_layout(4096)
    with Calls() as calls:
        mask = training_masks(flex_config(), layout, torch.bfloat16)(0, 8192)
    assert max(tensor.numel() for tensor in tree_leaves([result for *_, result in calls.found])) < 3 * 8192
    assert mask.sparsity() > 70 and mask.full_kv_num_blocks.sum() > mask.kv_num_blocks.sum()


@torch.no_grad()
def test_the_compiled_kernel_takes_the_rule():
    layout = packed_layout(200)
    query, key, value = torch.randn(3, 2, 2, slots := layout.slot_positions.shape[1], 16)
    mask = training_masks(flex_config(50), layout, torch.float32)(200, slots)
    found = torch.compile(flex_attention, fullgraph=True)(query[:, :, 200:].contiguous(), key, value, block_mask=mask)
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, layout.slots().table(window=50)[:, None]
    )
    torch.testing.assert_close(found, expected[:, :, 200:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "length", "expected"),
    [
        ("llama", {}, 4096, True),
        ("llama", {}, 2048, False),
        ("llama", {"attention_dropout": 0.1}, 4096, False),
        ("llama", {"head_dim": 8}, 4096, False),
        ("gpt2", {}, 4096, False),
    ],
)
def test_tidar_train_chooses_it_for_long_rows_within_its_limits(family, settings, length, expected):
    model = TiDARForCausalLM.from_backbone(stock_model(family, **settings))
    assert use_flex(model, length) == expected
    assert model.parts.backbone.config._attn_implementation == ("flex_attention" if expected else "sdpa")
