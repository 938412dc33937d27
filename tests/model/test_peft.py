"""Adapters through PEFT."""

import copy

import pytest
import torch
from tiny import convert, rows, text, trainer
from transformers import AutoModel

peft = pytest.importorskip("peft")
OPTIONS = {"max_new_tokens": 20, "return_dict_in_generate": True}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("family", "rank"), [("llama", 0), ("llama", 4), ("gpt2", 0)])
def test_lora_trains_both_losses_and_merges(tmp_path, family, rank, checkpointing):
    start, data = convert(family, drafter_rank=rank), rows([16] * 4)
    ids = torch.tensor([row["input_ids"] for row in data])
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["drafter"])
    model = peft.get_peft_model(copy.deepcopy(start), lora)
    settings = {"max_steps": 15, "optim": "adamw_torch", "learning_rate": 0.01, "gradient_checkpointing": checkpointing}
    trainer(model, tmp_path, data, **settings).train()
    before, after = start(ids, labels=ids), model.eval()(ids, labels=ids)
    assert after.ar_loss < before.ar_loss and after.diffusion_loss < before.diffusion_loss

    model.save_pretrained(tmp_path / "adapter")
    adapted = model.generate(ids[:1], drafting="tree", **OPTIONS)
    peft.PeftModel.from_pretrained(copy.deepcopy(start), tmp_path / "adapter").merge_and_unload().save_pretrained(
        tmp_path
    )
    merged = AutoModel.from_pretrained(tmp_path)
    assert not torch.equal(merged.drafter.mask_embeddings.weight, start.drafter.mask_embeddings.weight)
    torch.testing.assert_close(merged(ids, labels=ids).diffusion_loss, after.diffusion_loss)
    assert torch.equal(adapted.sequences, merged.to_backbone().generate(ids[:1], **OPTIONS).sequences)
    assert adapted.draft_stats.forwards < 20


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["embed_tokens", "lm_head"]])
def test_an_adapter_changes_the_ar_side_as_it_does_the_stock_model(guesser, targets):
    ids, found = text(1, 8), []
    for model in (copy.deepcopy(guesser), guesser.to_backbone()):
        torch.manual_seed(0)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        found.append(peft.get_peft_model(model, lora).eval().generate(ids, output_logits=True, **OPTIONS).logits)
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


def test_an_adapter_added_after_tuning_is_not_ignored(guesser):
    with torch.compiler.set_stance("force_eager"):
        model = copy.deepcopy(guesser).optimize_for_generation()
    dora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, use_dora=True)
    model = peft.get_peft_model(model, dora).eval()
    ids = text(1, 8)
    with pytest.warns(UserWarning, match="optimize_for_generation again"):
        found = model.generate(ids, output_logits=True, **OPTIONS)
    torch.testing.assert_close(found.logits[0], model(ids).logits[:, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_prompt_learning_generates_as_the_stock_model_does(guesser, kind):
    ids, found = text(1, 8), []
    for model in (copy.deepcopy(guesser), guesser.to_backbone()):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        found.append(model.generate(**inputs, output_logits=True, **OPTIONS).logits)
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)
