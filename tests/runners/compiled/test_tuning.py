"""The compiled runner as a CPU has it, against the plain one and the stock model."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import DEVICES, FAMILIES, convert, fit, left_padded, stock_model, text
from torch.profiler import profile
from transformers import AutoModel

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.drafting.plan import Plan
from modeling_tidar.drafting.tree import Guess, Tree
from modeling_tidar.internals import CACHE
from modeling_tidar.runners.compiled.decoder import compiled_decode

pytestmark = pytest.mark.usefixtures("without_native")
OPTIONS = {"max_new_tokens": 30, "return_dict_in_generate": True}


@pytest.fixture(scope="module")
def tuned(guessers):
    model = copy.deepcopy(guessers()).optimize_for_generation()
    model.runtime.runner("compiled")
    return model


@pytest.fixture
def uncompiled():
    """Leaves out the compiler alone, which takes many seconds for each model."""
    with torch.compiler.set_stance("force_eager"):
        yield


def assert_as_plain(tuned, inputs, ran="compiled", **options):
    """Checks that the runner `ran` is chosen, and that it writes and drafts as the plain runner does."""
    found, inputs = [], {name: part.to(tuned.device) for name, part in inputs.items()}
    for runner in ("auto", "plain"):
        torch.manual_seed(2)
        found.append(tuned.generate(**inputs, runner=runner, **OPTIONS | options))
    ours, plain = (output.draft_stats for output in found)
    assert (ours.runner, plain.runner) == (ran, "plain") and torch.equal(found[0].sequences, found[1].sequences)
    assert options["drafting"] == "auto" or (ours.forwards, ours.sources) == (plain.forwards, plain.sources)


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
    options = {"max_new_tokens": 60, "drafting": "tree", "runner": "compiled"}
    with torch.compiler.set_stance(stance), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.inference_mode()(lambda prompt: tuned.generate(prompt, **options)), prompts))
    for prompt, ids in zip(prompts, found, strict=True):
        assert torch.equal(ids, tuned.backbone.generate(prompt, max_new_tokens=60))


def test_runners_that_live_at_once_share_no_state_and_later_ones_build_none(tuned):
    def states(count):
        runners = [tuned.runtime.runner("compiled") for _ in range(count)]
        return {runner.cache for runner in runners}

    first = states(8)
    tuned.generate(text(1, 5).to(tuned.device), max_new_tokens=3)
    assert len(first) == 8
    assert states(8) == first


def test_the_compiled_code_writes_a_growing_cache_in_place_and_makes_no_copy_of_it(tuned):
    runner = tuned.runtime.runner("compiled")
    runner.cache.free_pages(50_000)
    plan = Plan().add(row := runner.open(), Tree([Guess(3)], [-1], [0]), [1, 2])
    with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile"), profile(profile_memory=True) as profiler:
        runner.run(plan)
    runner.keep([[0]])
    stock = tuned.backbone(torch.tensor([[1, 2, 3]]))[CACHE].layers[1].values[0]
    torch.testing.assert_close(runner.read_kv(row)[3], stock)
    events = profiler.profiler.kineto_results.events()  # These have each allocation, even one that is freed at once.
    assert any("Torch-Compiled Region" in event.name() for event in events)
    assert 0 < max(event.nbytes() for event in events) < runner.cache.buffers[0].nbytes / 100


def test_saving_and_converting_give_the_original_weights(tuned, guesser, tmp_path):
    tuned.save_pretrained(tmp_path)
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path).state_dict(), guesser.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(tuned.to_backbone().cpu().state_dict(), guesser.backbone.state_dict(), rtol=0, atol=0)


def test_changed_weights_and_buffers_are_followed_without_compiling_again(tuned):
    saved, inputs = copy.deepcopy(tuned.state_dict()), {"input_ids": text(1, 9)}
    with torch.compiler.set_stance("fail_on_recompile"):
        fit(tuned, lambda: text(4, 20).flip(1), 10, 0.02)
        assert_as_plain(tuned, inputs, drafting="tree")
        weight, frequencies = (
            tuned.backbone.model.layers[0].mlp.down_proj.weight,
            tuned.backbone.model.rotary_emb.inv_freq,
        )
        weight.data = -3 * weight.data
        frequencies.mul_(-1)
        assert_as_plain(tuned, inputs, drafting="tree")
    frequencies.mul_(-1)
    tuned.load_state_dict(saved)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@torch.no_grad()
def test_an_edit_of_one_value_reaches_each_copy_of_a_weight(family, uncompiled):
    """GPT-2's weights are copied to be transposed, and the others because they fit bfloat16."""
    model, prompt = convert(family, drafter_rank=4).bfloat16().float().optimize_for_generation(), text(1, 5)
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True, "runner": "compiled"}
    for name, weight in model.backbone.named_parameters():
        if weight.ndim == 2 and ".1." not in name:
            weight.data[1, 3] += 0.51
            found = model.generate(prompt, **options).logits[0]
            torch.testing.assert_close(found, model.backbone(prompt).logits[:, -1], atol=1e-5, rtol=1e-5, msg=name)


def test_an_interrupt_while_compiling_again_leaves_no_half_of_it(guesser, uncompiled, monkeypatch):
    model, started = copy.deepcopy(guesser).optimize_for_generation(), []

    def interrupt_once():
        started.append(compiled_decode())
        if len(started) == 1:
            raise KeyboardInterrupt
        return started[-1]

    monkeypatch.setattr("modeling_tidar.runners.compiled.preparation.compiled_decode", interrupt_once)
    model.backbone.model.layers[0].self_attn.scaling = -3.0
    with pytest.raises(KeyboardInterrupt):
        model.generate(text(1, 5), **OPTIONS)
    assert_as_plain(model, {"input_ids": text(1, 9)}, drafting="tree")
    assert len(started) == 2


def test_a_long_prompt_under_longrope_gets_the_frequencies_of_its_end(uncompiled):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 600, "factor": 2.0}
    rope |= {"short_factor": [1.0] * 16, "long_factor": [7.0] * 16}
    stock = stock_model(rope_parameters=rope, max_position_embeddings=1200, initializer_range=0.3)
    model, ids = TiDARForCausalLM.from_backbone(stock).optimize_for_generation(), text(1, 700)
    runner, (*before, root) = model.runtime.runner("compiled"), ids[0].tolist()
    with torch.no_grad():
        (output,) = runner.run(Plan().add(runner.open(), Tree([Guess(root)], [-1], []), before))
        torch.testing.assert_close(output.logits, model.backbone(ids).logits[:, -1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_the_compiled_bfloat16_step_gives_the_plain_logits(guesser, device):
    model = copy.deepcopy(guesser).to(device, torch.bfloat16)
    model.drafter.float()
    model.optimize_for_generation()
    trees = [Tree([Guess(3), Guess(4), Guess(9)], [-1, 0, 0], [0, 2]), Tree([Guess(7), Guess(8)], [-1, 0], [1, 0])]
    for change in (1, -1):
        model.drafter.updates()[0].up.data.mul_(change)
        logits = []
        for name in ("compiled", "plain"):
            runner, plan = model.runtime.runner(name), Plan()
            for tree in trees:
                plan.add(runner.open(), tree, needs_mask_logits=True)
            with torch.no_grad():
                runner.run(plan)
                runner.keep([[0, 2], [0]])
                logits.append([(output.logits, output.mask_logits) for output in runner.run(plan)])
        torch.testing.assert_close(*logits, atol=0.15, rtol=0.02)
    stats = model.generate(text(1, 9).to(device), drafting="tree", draft_lookup=False, **OPTIONS).draft_stats
    assert stats.runner == "compiled" and stats.tokens_per_forward > 1.5


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "llama"])
def test_every_family_can_be_tuned(guessers, family, uncompiled):
    model = copy.deepcopy(guessers(family)).optimize_for_generation()
    assert_as_plain(model, {"input_ids": text(1, 9)}, drafting="quadratic")


def test_without_the_native_products_it_reads_the_models_weights(guessers, uncompiled, monkeypatch):
    monkeypatch.setattr("modeling_tidar.runners.native.library.cpp", None)
    for family in ("llama", "gpt2"):
        model = copy.deepcopy(guessers(family)).optimize_for_generation()
        assert_as_plain(model, {"input_ids": text(1, 9)}, drafting="tree")


def test_an_interrupt_while_measuring_leaves_the_plain_runner(guesser, uncompiled, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    model = copy.deepcopy(guesser)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("modeling_tidar.runners.compiled.preparation.measure_costs", interrupt)
        model.optimize_for_generation()
    assert model.generate(text(1, 5), **OPTIONS).draft_stats.runner == "plain"


def test_a_change_of_dtype_falls_back_to_the_plain_path(guesser, uncompiled):
    model = copy.deepcopy(guesser).optimize_for_generation().double()
    with pytest.warns(UserWarning, match="optimize_for_generation again"):
        assert_as_plain(model, {"input_ids": text(1, 9)}, ran="plain", drafting="tree")
    with pytest.raises(ValueError, match=r"runner='compiled' cannot run: .* dtype or device has changed"):
        model.generate(text(1, 9), runner="compiled", **OPTIONS)


NO_COMPILER = """
import sys, torch, modeling_tidar
for dtype in ("float32", "bfloat16"):
    model = modeling_tidar.TiDARForCausalLM.from_pretrained(sys.argv[1], dtype=dtype).optimize_for_generation()
    print(model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=2).tolist())
"""


def test_without_a_compiler_it_says_so_and_runs_the_plain_path(tmp_path):
    guesser = convert("opt")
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
        found = tuned.generate(prompt, max_new_tokens=20, drafting="tree", runner="compiled")
    assert torch.equal(found, tuned.backbone.generate(prompt, max_new_tokens=20))


def test_a_changed_attribute_leaves_no_stale_compiled_code(tuned, monkeypatch):
    inputs = {"input_ids": text(1, 9)}
    before = tuned.generate(**inputs, **OPTIONS, output_logits=True).logits[0]
    monkeypatch.setattr(tuned.backbone.model.layers[1].post_attention_layernorm, "variance_epsilon", 1e4)
    monkeypatch.setattr(tuned.backbone.model.layers[0].self_attn, "scaling", 1.0)
    assert_as_plain(tuned, inputs, drafting="tree")
    after = tuned.generate(**inputs, **OPTIONS, output_logits=True).logits[0]
    torch.testing.assert_close(after, tuned.backbone(**inputs).logits[:, -1], atol=1e-4, rtol=0)
    assert (after - before).abs().max() > 0.01


def test_a_family_whose_layers_attend_twice_keeps_the_plain_runner():
    model = TiDARForCausalLM.from_backbone(stock_model("diffllama", num_key_value_heads=2))
    with pytest.warns(UserWarning, match="keeps the plain runner: its layers attend more than once"):
        model.optimize_for_generation()
