"""Training with the stock Trainer and collators."""

import copy

import pytest
import torch
from tiny import convert, make_tokenizer, rows, text, trainer
from transformers import (
    AutoModel,
    DataCollatorForLanguageModeling,
    DataCollatorWithFlattening,
)


@pytest.mark.parametrize("settings", [{}, {"freeze_backbone": True, "slot_weights": [0.2, 1, 0.5, 0.5]}])
def test_accumulation_and_checkpointing_give_the_update_of_one_batch(tmp_path, settings):
    start, data = convert(**settings), rows()
    whole, pieces = copy.deepcopy(start), copy.deepcopy(start)
    trainer(whole, tmp_path, data).train()
    accumulation = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    trainer(pieces, tmp_path, data, gradient_checkpointing=True, **accumulation).train()
    torch.testing.assert_close(pieces.state_dict(), whole.state_dict())
    assert not torch.equal(whole.drafter.mask_embeddings.weight, start.drafter.mask_embeddings.weight)


def test_the_stock_collators_give_one_loss(tmp_path):
    model, data = convert(), [{"input_ids": row["input_ids"]} for row in rows()]
    collators = [DataCollatorForLanguageModeling(make_tokenizer(side), mlm=False) for side in ("right", "left")]
    losses = []
    for collator in [*collators, DataCollatorWithFlattening()]:
        with torch.no_grad():
            losses.append(model(**collator(data)).loss)
        assert trainer(copy.deepcopy(model), tmp_path, data, collator).train().training_loss > 0
    torch.testing.assert_close(losses[1:], losses[:1] * 2)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_frozen_backbone_stays_as_it_was_while_the_loss_falls(tmp_path, bf16):
    model = convert(freeze_backbone=True, num_anchors=4, loss_chunk_size=16)
    stock = model.to_backbone()
    run = trainer(model, tmp_path, rows(), bf16=bf16, max_steps=12, optim="adamw_torch", learning_rate=5e-3)
    before = run.evaluate()["eval_loss"]
    run.train()
    assert run.evaluate()["eval_loss"] < before
    torch.testing.assert_close(model.backbone.state_dict(), stock.state_dict(), rtol=0, atol=0)
    prompt = text(1, 5)
    assert (
        model.generate(prompt, max_new_tokens=9, drafting="tree", return_dict_in_generate=True).draft_stats.tokens == 9
    )


def test_predictions_are_the_ar_logits(tmp_path):
    model, data = convert(), rows([6, 6])
    expected = model.backbone(torch.tensor([row["input_ids"] for row in data])).logits
    torch.testing.assert_close(torch.tensor(trainer(model, tmp_path, data).predict(data).predictions), expected)


@pytest.mark.parametrize(("family", "frozen"), [("gpt2", False), ("llama", True), ("mixtral", False)])
def test_a_resumed_run_reaches_the_same_weights(tmp_path, family, frozen):
    start, data = convert(family, freeze_backbone=frozen, num_anchors=3), rows()
    arguments = {"max_steps": 4, "per_device_train_batch_size": 3, "optim": "adamw_torch", "learning_rate": 0.01}
    whole = copy.deepcopy(start)
    trainer(whole, tmp_path, data, save_strategy="steps", save_steps=2, **arguments).train()
    for resumed in (start, AutoModel.from_pretrained(tmp_path / "checkpoint-2")):
        trainer(resumed, tmp_path, data, **arguments).train(str(tmp_path / "checkpoint-2"))
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict())


def test_label_smoothing_and_a_custom_loss_stop_with_a_message(tmp_path):
    custom = trainer(convert(), tmp_path, rows())
    custom.compute_loss_func = lambda output, labels, **_: output.logits.mean()
    for run in (trainer(convert(), tmp_path, rows(), label_smoothing_factor=0.1), custom):
        with pytest.raises(ValueError, match="only the AR side would learn"):
            run.train()
