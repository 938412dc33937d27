"""Flex attention, against SDPA. Without a GPU it runs uncompiled, and has no backward pass."""

import copy

import pytest
import torch
from tiny import DEVICES, left_padded, text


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
