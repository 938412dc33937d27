"""Generating in the middle of training: in train mode, under autocast, and with weights that change at every step."""

import copy

import datasets
import pytest
import torch
from accelerate.state import AcceleratorState
from tiny import convert, fit, make_tokenizer, stock_model, text

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.generation import runtime
from modeling_tidar.runners.native import preparation
from modeling_tidar.runners.native.runner import NativeRunner

OPTIONS = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def calls(monkeypatch):
    """The names of the probe and of the timing of steps, as they run."""
    found = []
    for module, name in ((preparation, "Probe"), (runtime, "measure_costs")):

        def noted(*args, name=name, function=getattr(module, name)):  # noqa: B008
            found.append(name)
            return function(*args)

        monkeypatch.setattr(module, name, noted)
    return found


def check_native(model):
    prompt = text(1, 7)
    output = model.generate(prompt, **OPTIONS)
    assert output.draft_stats.runner == "native"
    with torch.autocast("cpu", enabled=False):
        torch.testing.assert_close(output.logits[0], model(prompt).logits[:, -1], atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_train_mode_checkpointing_and_autocast_change_nothing(guesser):
    model = copy.deepcopy(guesser).train()
    with torch.autocast("cpu", torch.bfloat16):  # The probe runs in here.
        check_native(model)
    native = model.runtime.runner().model
    model.gradient_checkpointing_enable()
    check_native(model)
    assert all(module.training for module in model.modules())
    check_native(model.eval())
    assert model.runtime.runner().model is native


def test_weights_that_change_at_every_step_need_no_new_probe_and_no_new_costs(guesser, calls):
    model = copy.deepcopy(guesser).bfloat16().float()  # The runner first reads copies, and then the weights themselves.
    for _ in range(3):
        check_native(model.train())
        fit(model, lambda: text(4, 12), 1, 0.02)
    assert calls == ["Probe", "measure_costs"]
    model.backbone.model.layers[0].self_attn.scaling = 1.0
    check_native(model)
    assert calls[2:] == ["Probe"]


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("llama", "attention_dropout"),
        ("phi3", "resid_pdrop"),
        ("gpt2", "attn_pdrop"),
        ("mixtral", "router_jitter_noise"),
    ],
)
def test_dropout_gets_the_plain_runner_and_one_warning(family, setting):
    quiet = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0) if family == "gpt2" else {}
    model = TiDARForCausalLM.from_backbone(stock_model(family, **quiet | {setting: 0.25})).train()
    with pytest.warns(UserWarning, match=r"is in train mode, with \w+=0.25") as said:
        stats = [model.generate(text(1, 5), **OPTIONS).draft_stats for _ in range(2)]
    assert len(said) == 1 and stats[1].runner == "plain" and "train mode" in stats[1].reason
    check_native(model.eval())


def test_a_forward_of_the_users_own_is_still_an_obstacle(guesser):
    model = copy.deepcopy(guesser)
    stock_forward = model.forward
    model.forward = torch.autocast("cpu")(lambda *args, **kwargs: stock_forward(*args, **kwargs))
    assert "forward was replaced" in model.runtime.why_not_native()


@pytest.mark.filterwarnings("ignore:The trainer tagged")
@pytest.mark.parametrize("has_lora", [False, True])
def test_grpo_rolls_out_natively_with_the_weights_of_each_step(tmp_path, monkeypatch, calls, has_lora):
    trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
    model, runs, run = convert(), [], NativeRunner.run
    monkeypatch.setattr(NativeRunner, "run", lambda *args: runs.append(1) or run(*args))
    prompt, logits = text(1, 5), []

    def reward(completions, **_):
        assert runs and model.training
        with torch.no_grad():
            logits.append(model.generate(prompt, **OPTIONS).logits[0])
            torch.testing.assert_close(logits[-1], model.backbone(prompt).logits[:, -1], atol=1e-4, rtol=0)
        runs.clear()
        return [float(index) for index in range(len(completions))]

    settings = {"max_steps": 3, "learning_rate": 0.02, "max_completion_length": 6, "num_generations": 4}
    AcceleratorState._reset_state(reset_partial_state=True)  # An earlier Trainer has set it.
    try:
        trl.GRPOTrainer(
            model,
            reward,
            trl.GRPOConfig(tmp_path, use_cpu=True, save_strategy="no", disable_tqdm=True, **settings),
            train_dataset=datasets.Dataset.from_dict({"prompt": ["a b c", "d e", "f", "g h"] * 2}),
            processing_class=make_tokenizer("left"),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if has_lora else None,
        ).train()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert len(logits) == 3 and not torch.allclose(logits[0], logits[2], atol=1e-3)
    assert calls == ["Probe", "measure_costs"]
