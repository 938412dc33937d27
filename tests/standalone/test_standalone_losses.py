"""The standalone file's attention mask and losses, against the slow reference and against the package."""

import pytest
import reference
import torch
from carried import as_standalone, standalone
from tiny import FAMILIES, ROLLS_BACK, VOCAB, convert, noise, rows, stock_model, trainer
from torch.testing import assert_close

from modeling_tidar import TiDARForCausalLM

ALL_PARTS = {"drafter_rank": 3, "previous_token_head": True, "distillation": 0.4, "alpha": 0.7}


@pytest.mark.parametrize("window", [None, 1, 3])
@pytest.mark.parametrize("block_size", [1, 3])
def test_the_rule_is_the_pairwise_one(window, block_size):
    anchors = [-1, 0, 3, 3, 6]
    slots = [standalone.token_slot(position) for position in range(7)]
    for block, anchor in enumerate(anchors):
        slots += standalone.block_slots(anchor, block_size, block)
    fields = torch.tensor(slots).T
    found = standalone.sees(standalone.Slot(*fields[:, :, None]), standalone.Slot(*fields[:, None]), window)
    assert found.equal(reference.sees(list(range(-1, 6)), anchors, block_size, range(7), window))


@pytest.mark.parametrize("length", [2, 3, 4, 5, 14])
def test_the_losses_are_those_of_one_block_at_a_time(tmp_path, length):
    model, ids = convert(drafter_rank=3, distillation=0.3), noise(1, length)
    labels = ids.masked_fill(torch.arange(length) % 5 == 2, -100)
    ar_loss, diffusion_loss, count = reference.losses(model, ids[0], labels[0])
    output = as_standalone(model, tmp_path)(ids, labels=labels)
    assert_close((output.ar_loss, output.diffusion_loss), (ar_loss / count, diffusion_loss / count))


def ragged_batch():
    """Rows that are padded on the right, padded on the left, packed, and without any label."""
    ids, mask, positions = noise(4, 23), torch.ones(4, 23, dtype=torch.long), torch.arange(23).repeat(4, 1)
    mask[0, 18:] = mask[1, :6] = 0
    positions[1] = (positions[1] - 6).clamp(min=0)
    positions[2] = torch.cat([torch.arange(9), torch.arange(1), torch.arange(13)])
    labels = ids.masked_fill((torch.rand(4, 23) < 0.2) | (mask == 0), -100)
    labels[0, :9] = labels[3] = -100
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "labels": labels}


def results(model, batch):
    """Returns the logits, the losses and the gradients of a step of training."""
    torch.manual_seed(1)
    output = model.train()(**batch)
    output.loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    return [output[name] for name in ("logits", "loss", "ar_loss", "diffusion_loss")], gradients


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_losses_and_gradients_equal_the_packages(tmp_path, family):
    model, batch = convert(family, **ALL_PARTS), ragged_batch()
    alone = as_standalone(model, tmp_path)
    assert_close(alone(batch["input_ids"]).logits, model(batch["input_ids"]).logits, rtol=0, atol=0)
    assert_close(results(alone, batch), results(model, batch), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"block_size": 1},
        {"freeze_backbone": True, "drafter_rank": 2},
        {"slot_weights": [0, 3, 2, 1]},
        {"attention": "eager", "head_width": 8, "previous_token_head": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("left_out", [(), ("position_ids",), ("position_ids", "attention_mask")], ids=str)
def test_each_setting_trains_as_in_the_package(tmp_path, settings, left_out):
    model = convert(**settings)
    alone = as_standalone(model, tmp_path, attn_implementation=settings.get("attention"))
    batch = {name: value for name, value in ragged_batch().items() if name not in left_out}
    assert_close(results(alone, batch), results(model, batch), rtol=1e-4, atol=2e-5)


def test_features_are_projected(tmp_path):
    model, batch = convert(d_input=5), {"inputs_embeds": torch.randn(2, 9, 5), "labels": noise(2, 9)}
    assert_close(results(as_standalone(model, tmp_path), batch), results(model, batch), rtol=1e-4, atol=2e-5)


def test_a_row_may_fill_the_learned_positions_and_no_more(tmp_path):
    model = TiDARForCausalLM.from_backbone(stock_model("gpt2", max_position_embeddings=10), block_size=4)
    alone, ids = as_standalone(model, tmp_path), noise(1, 11)
    assert_close(alone(ids[:, :10], labels=ids[:, :10]).loss, model(ids[:, :10], labels=ids[:, :10]).loss)
    with pytest.raises(ValueError, match="longer than the model's 10 positions"):
        alone(ids, labels=ids)


def test_a_batch_without_labels_gives_zero_and_a_gradient_for_each_weight(tmp_path):
    alone = as_standalone(convert(slot_weights=[1, 2, 3, 4], **ALL_PARTS), tmp_path)
    (_, loss, *_), gradients = results(alone, {"input_ids": noise(2, 5), "labels": torch.full((2, 5), -100)})
    assert loss == 0 and not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize(("settings", "checkpoints_gradients"), [({"freeze_backbone": True}, False), ({}, True)])
def test_trainer_makes_the_packages_update_from_accumulated_batches(tmp_path, settings, checkpoints_gradients):
    model, data = convert(**settings), rows()
    alone, before = as_standalone(model, tmp_path / "start"), model.drafter.mask_embeddings.weight.clone()
    trainer(model, tmp_path / "package", data, per_device_train_batch_size=8).train()
    arguments = {"gradient_accumulation_steps": 4, "gradient_checkpointing": checkpoints_gradients}
    run = trainer(alone, tmp_path / "alone", data, per_device_train_batch_size=2, save_strategy="epoch", **arguments)
    run.train()
    trained = TiDARForCausalLM.from_pretrained(tmp_path / "alone/checkpoint-2")
    assert not trained.drafter.mask_embeddings.weight.equal(before)
    assert_close(trained.state_dict(), model.state_dict())
    assert run.evaluate()["eval_loss"] > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"head_reach": 1, "previous_token_head": True},
        {"num_anchors": 2},
        {"loss_vocabulary": VOCAB // 2},
        pytest.param({"training_mask": "full_context"}, marks=pytest.mark.filterwarnings("ignore:Under training_mask")),
    ],
    ids=str,
)
def test_a_training_setting_that_it_cannot_honour_names_the_package(tmp_path, settings):
    alone, ids = as_standalone(convert(**settings), tmp_path).train(), noise(1, 9)
    with pytest.raises(ValueError, match=f"{next(iter(settings))}=.* needs the package modeling-tidar"):
        alone(ids, labels=ids)


def test_no_way_of_training_leaves_a_part_of_the_loss_out_in_silence(tmp_path):
    alone, ids = as_standalone(convert("mixtral", drafter_rank=2), tmp_path / "saved").train(), noise(1, 9)
    with pytest.raises(ValueError, match="output_router_logits needs the package"):
        alone(ids, labels=ids, output_router_logits=True)
    with pytest.raises(ValueError, match="took the labels away"):
        trainer(alone, tmp_path, rows(), label_smoothing_factor=0.1).train()
    with pytest.raises(ValueError, match="TRL needs the package"):
        alone.add_model_tags(["trl", "sft"])
    with pytest.raises(ValueError, match=r"gradient checkpointing .* needs the package"):
        trainer(alone, tmp_path, rows(), gradient_checkpointing=True).train()


@pytest.mark.skipif(not ROLLS_BACK, reason="needs a newer Transformers")
def test_recurrent_layers_give_the_stock_text_and_no_loss(tmp_path):
    stock, ids = stock_model("lfm2", layer_types=["conv", "full_attention"]), noise(1, 9)
    model = TiDARForCausalLM.from_backbone(stock, block_size=4)
    model.config.untrained_sample = None
    alone = as_standalone(model, tmp_path)
    output = alone.generate(ids, max_new_tokens=8, return_dict_in_generate=True)
    assert output.sequences.equal(stock.generate(ids, max_new_tokens=8))
    assert output.draft_stats.reason == "conv layers"
    with pytest.raises(ValueError, match="conv layers needs the package"):
        alone(ids, labels=ids)
