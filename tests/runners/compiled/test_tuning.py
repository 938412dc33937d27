"""The compiled runner as a CPU has it, against the plain one and the stock model."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import DEVICES, FAMILIES, fit, left_padded, text
from transformers import AutoModel

from modeling_tidar.drafting.plan import Plan
from modeling_tidar.drafting.tree import Guess, Tree

pytestmark = pytest.mark.usefixtures("without_native")
OPTIONS = {"max_new_tokens": 30, "return_dict_in_generate": True}


@pytest.fixture(scope="module")
def tuned(guessers):
    model = copy.deepcopy(guessers()).optimize_for_generation()
    model._runners.new(model._parts, "compiled")
    return model


@pytest.fixture
def uncompiled():
    """Leaves out the compiler alone, which takes many seconds for each model."""
    with torch.compiler.set_stance("force_eager"):
        yield


def assert_as_plain(tuned, inputs, **options):
    found, inputs = [], {name: part.to(tuned.device) for name, part in inputs.items()}
    for model in (tuned, copy.deepcopy(tuned)):
        torch.manual_seed(2)
        found.append(model.generate(**inputs, **OPTIONS | options))
    assert torch.equal(found[0].sequences, found[1].sequences)
    assert options["drafting"] == "auto" or found[0].draft_stats == found[1].draft_stats


@pytest.mark.parametrize("drafting", ["off", "linear", "quadratic", "tree", "auto"])
def test_the_tuned_path_gives_the_plain_paths_tokens_and_drafts_without_compiling_again(tuned, drafting):
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (1, 9, 131):
            assert_as_plain(tuned, {"input_ids": text(1, length)}, drafting=drafting, do_sample=length == 9)
        batch = left_padded([text(1, length)[0] for length in (9, 2, 5)])
        assert_as_plain(tuned, batch, drafting=drafting, eos_token_id=17, pad_token_id=0)


@pytest.mark.parametrize("stance", ["default", "force_eager"])
def test_threads_share_a_compiled_model(tuned, stance):
    prompts = [text(1, length).to(tuned.device) for length in (3, 11, 20, 7)]
    with torch.compiler.set_stance(stance), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda prompt: tuned.generate(prompt, max_new_tokens=60, drafting="tree"), prompts))
    for prompt, own in zip(prompts, found, strict=True):
        assert torch.equal(own, tuned.backbone.generate(prompt, max_new_tokens=60))


def test_runners_that_live_at_once_share_no_state_and_later_ones_build_none(tuned):
    def states(count):
        runners = [tuned._runners.new(tuned._parts, "compiled") for _ in range(count)]
        return {id(runner.packed_layers.state) for runner in runners}

    first = states(8)
    tuned.generate(text(1, 5).to(tuned.device), max_new_tokens=3)
    assert len(first) == 8
    assert states(8) == first


def test_the_cache_grows(tuned):
    assert_as_plain(tuned, {"input_ids": text(1, 9)}, drafting="tree", max_new_tokens=300)


def test_saving_and_converting_give_the_original_weights(tuned, guesser, tmp_path):
    tuned.save_pretrained(tmp_path)
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path).state_dict(), guesser.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(tuned.to_backbone().cpu().state_dict(), guesser.backbone.state_dict(), rtol=0, atol=0)


def test_changed_weights_are_packed_again(tuned):
    saved, inputs = copy.deepcopy(tuned.state_dict()), {"input_ids": text(1, 9)}
    fit(tuned, lambda: text(4, 20).flip(1).to(tuned.device), 10, 0.02)
    assert_as_plain(tuned, inputs, drafting="tree")
    tuned.backbone.model.layers[0].mlp.down_proj.weight.data.mul_(-3)
    assert_as_plain(tuned, inputs, drafting="tree")
    tuned.load_state_dict(saved)


@pytest.mark.parametrize("device", DEVICES)
def test_the_compiled_bfloat16_step_gives_the_plain_logits(guesser, device):
    model = copy.deepcopy(guesser).to(device, torch.bfloat16).optimize_for_generation()
    trees = [Tree([Guess(3), Guess(4), Guess(9)], [-1, 0, 0], [0, 2]), Tree([Guess(7), Guess(8)], [-1, 0], [1, 0])]
    for change in (1, -1):
        model.drafter.updates()[0].up.data.mul_(change)
        logits = []
        for name in ("compiled", "plain"):
            runner, plan = model._runners.new(model._parts, name), Plan()
            for tree in trees:
                plan.add(runner.open(), tree)
            with torch.no_grad():
                runner.run(plan)
                runner.keep([[0, 2], [0]])
                logits.append([(output.token_logits, output.block(1).logits()) for output in runner.run(plan)])
        torch.testing.assert_close(*logits, atol=0.15, rtol=0.02)
    stats = model.generate(text(1, 9).to(device), drafting="tree", draft_lookup=False, **OPTIONS).draft_stats
    assert stats.tokens_per_forward > 1.5


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "llama"])
def test_every_family_can_be_tuned(guessers, family, uncompiled):
    model = copy.deepcopy(guessers(family)).optimize_for_generation()
    assert_as_plain(model, {"input_ids": text(1, 9)}, drafting="quadratic")


def test_without_the_native_products_it_packs_the_weights_itself(guesser, uncompiled, monkeypatch):
    monkeypatch.setattr("modeling_tidar.runners.native.library.cpp", None)
    model = copy.deepcopy(guesser).optimize_for_generation()
    assert not model._runners.compiled.tuning.is_native
    assert_as_plain(model, {"input_ids": text(1, 9)}, drafting="tree")


def test_an_interrupt_while_measuring_leaves_the_plain_runner(guesser, uncompiled, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    model = copy.deepcopy(guesser)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("modeling_tidar.generation.runners.measure_costs", interrupt)
        model.optimize_for_generation()
    assert model.generate(text(1, 5), **OPTIONS).draft_stats.runner == "plain"


def test_a_change_of_dtype_falls_back_to_the_plain_path(guesser, uncompiled):
    model = copy.deepcopy(guesser).optimize_for_generation().double()
    with pytest.warns(UserWarning, match="optimize_for_generation again"):
        assert_as_plain(model, {"input_ids": text(1, 9)}, drafting="tree")
    with pytest.raises(ValueError, match=r"runner='compiled' cannot run: .* dtype or device has changed"):
        model.generate(text(1, 9), runner="compiled", **OPTIONS)


NO_COMPILER = """
import sys, torch, modeling_tidar
for dtype in ("float32", "bfloat16"):
    model = modeling_tidar.TiDARForCausalLM.from_pretrained(sys.argv[1], dtype=dtype).optimize_for_generation()
    print(model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=2).tolist())
"""


def test_without_a_compiler_it_says_so_and_runs_the_plain_path(guessers, tmp_path):
    guesser = guessers("gpt2")
    guesser.save_pretrained(tmp_path)
    environment = os.environ | {"CXX": "no-such-compiler"}
    environment |= dict.fromkeys(("TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR"), str(tmp_path / "cache"))
    command = [sys.executable, "-W", "always::UserWarning", "-c", NO_COMPILER, str(tmp_path)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stderr.count("Cannot tune this model") == 2
    assert (
        result.stdout.splitlines() == [str(guesser.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=2).tolist())] * 2
    )


def test_autocast_leaves_the_tuned_step_alone(tuned):
    prompt = text(1, 9).to(tuned.device)
    with torch.autocast(tuned.device.type, torch.bfloat16):
        found = tuned.generate(prompt, max_new_tokens=20, drafting="tree")
    assert torch.equal(found, tuned.backbone.generate(prompt, max_new_tokens=20))
