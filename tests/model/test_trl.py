"""TRL's trainers."""

import copy

import datasets
import pytest
import torch
from tiny import convert, make_tokenizer, rows, text, trainer

trl = pytest.importorskip("trl")
ARGUMENTS = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "use_cpu": True, "bf16": False}
ARGUMENTS |= {"disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}


def sft(model, folder, data, peft_config=None, **arguments):
    table = datasets.Dataset.from_list(data)
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, **ARGUMENTS | arguments),
        train_dataset=table,
        eval_dataset=table,
        processing_class=make_tokenizer(),
        peft_config=peft_config,
    )


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ({"alpha": 0.5}, {}),
        ({"freeze_backbone": True, "loss_chunk_size": 16}, {}),
        ({}, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}),
        ({}, {"packing": True, "max_length": 40}),
    ],
)
def test_sft_makes_the_update_of_the_stock_trainer(tmp_path, settings, arguments):
    expected, data = convert(**settings), rows()
    found = copy.deepcopy(expected)
    loss = trainer(expected, tmp_path, data).train().training_loss
    assert sft(found, tmp_path, data, **arguments).train().training_loss == pytest.approx(loss, rel=1e-4)
    torch.testing.assert_close(found.state_dict(), expected.state_dict())


def test_sft_reports_the_stock_models_entropy_and_accuracy(tmp_path):
    model, data = convert(), rows()
    expected, found = (sft(either, tmp_path, data).evaluate() for either in (model.to_backbone(), model))
    for name in ("eval_entropy", "eval_mean_token_accuracy"):
        assert found[name] == pytest.approx(expected[name], rel=1e-4)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_sft_with_lora_lowers_both_losses_of_a_checkpoint_given_by_name(tmp_path, family):
    peft = pytest.importorskip("peft")
    start, data = convert(family), rows([16] * 4)
    ids = torch.tensor([row["input_ids"] for row in data])
    start.save_pretrained(tmp_path / "start")
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj", "o_proj"], modules_to_save=["drafter"])
    run = sft(str(tmp_path / "start"), tmp_path, data, lora, max_steps=15, optim="adamw_torch", learning_rate=0.01)
    run.train()
    before, after = start(ids, labels=ids), run.model.eval()(ids, labels=ids)
    assert after.ar_loss < before.ar_loss and after.diffusion_loss < before.diffusion_loss


def test_label_smoothing_under_sft_stops_with_a_message(tmp_path):
    with pytest.raises(ValueError, match="only the AR side would learn"):
        sft(convert(), tmp_path, rows(), label_smoothing_factor=0.1).train()


def test_dpo_after_sft_trains_the_ar_side_as_the_stock_model_and_says_so(tmp_path):
    model = convert()
    stock = model.to_backbone()
    sft(model, tmp_path, rows())
    pairs = datasets.Dataset.from_list([{"prompt": "a b ", "chosen": "c d ", "rejected": "e a "}] * 2)

    def train(policy):
        args, reference = trl.DPOConfig(tmp_path, **ARGUMENTS), copy.deepcopy(untrained)
        trl.DPOTrainer(policy, reference, args, train_dataset=pairs, processing_class=make_tokenizer()).train()

    untrained = copy.deepcopy(stock)
    train(stock)
    with pytest.warns(UserWarning, match="AR side alone"):
        train(model)
    torch.testing.assert_close(model.backbone.state_dict(), stock.state_dict())


def test_a_model_still_drafts_after_sft(guesser, tmp_path):
    model, prompt = copy.deepcopy(guesser), text(1, 7)
    sft(model, tmp_path, rows(), learning_rate=1e-4).train()
    output = model.eval().generate(prompt, max_new_tokens=20, drafting="tree", return_dict_in_generate=True)
    assert torch.equal(output.sequences, model.to_backbone().generate(prompt, max_new_tokens=20))
    assert "mask" in output.draft_stats.sources[0]
