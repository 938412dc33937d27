"""When the native runner is used, when it is not, and that it never runs on stale weights."""

import contextlib
import copy
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
from tiny import convert, fit, stock_model, text
from torch import nn
from transformers import AutoModel
from transformers.activations import ACT2FN

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.backbone.adapter import Backbone
from modeling_tidar.runners.native import library
from modeling_tidar.runners.native.preparation import NativeRunners
from modeling_tidar.runners.native.weights.pages import MappedFiles

OPTIONS = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True, "drafting": "tree"}


@pytest.fixture
def model(guesser):
    """A model that has already generated natively."""
    model = copy.deepcopy(guesser)
    assert runner_of(model) == "native"
    return model


def runner_of(model):
    """Returns the runner that "auto" means, after checking its logits against the model's own forward."""
    prompt = text(1, 7)
    output = model.generate(prompt, **OPTIONS)
    tolerance = 0.1 if model.dtype == torch.bfloat16 else 1e-4
    torch.testing.assert_close(output.logits[0], model(prompt).logits[:, -1].float(), atol=tolerance, rtol=0)
    return output.draft_stats.runner


def first_layer(model):
    return model.backbone.model.layers[0]


@contextlib.contextmanager
def changed(owner, name, value):
    old = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, old)


OBSTACLES = {
    "does not know backbone.model.layers.0.mlp.up_proj": lambda model: changed(
        first_layer(model).mlp, "up_proj", nn.Sequential(nn.Linear(64, 96)).eval()
    ),
    "activation": lambda model: changed(first_layer(model).mlp, "act_fn", ACT2FN["mish"].eval()),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_it_cannot_honour_gets_the_plain_runner_for_as_long_as_it_lasts(model, reason):
    with OBSTACLES[reason](model):
        assert runner_of(model) == "plain"
        with pytest.raises(ValueError, match=f"runner='native' cannot run: .*{reason}"):
            model.generate(text(1, 3), runner="native", **OPTIONS)
    assert runner_of(model) == "native"


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: convert("nanochat"), "does not know nanochat"),
        (lambda: convert().double(), "float64"),
        (lambda: TiDARForCausalLM.from_backbone(stock_model("olmo", clip_qkv=0.1)), "does not clip"),
    ],
)
def test_other_models_get_the_plain_runner_and_can_ask_why(make, reason):
    model = make()
    assert runner_of(model) == "plain"
    assert reason in model.generate(text(1, 3), max_new_tokens=1, return_dict_in_generate=True).draft_stats.reason


def test_a_model_that_fails_the_probe_says_so_once(guesser, monkeypatch):
    model = copy.deepcopy(guesser)
    assert runner_of(model) == "native"
    monkeypatch.setattr(type(first_layer(guesser).mlp), "forward", nn.Identity.forward)
    with pytest.warns(UserWarning, match="its layer 0 did not match the model's own"):
        assert runner_of(model) == "plain"
    assert runner_of(model) == "plain"


def test_a_missing_extension_is_reported_once(guesser, monkeypatch):
    for owner, name, value in (
        (library, "cpp", None),
        (library, "why_missing", "why"),
        (NativeRunners, "_has_warned", False),
    ):
        monkeypatch.setattr(owner, name, value)
    with pytest.warns(UserWarning, match="slower without its native runner: why"):
        assert runner_of(copy.deepcopy(guesser)) == "plain"
    assert runner_of(copy.deepcopy(guesser)) == "plain"


def test_an_instruction_set_that_the_machine_lacks_is_refused(model, monkeypatch):
    monkeypatch.setenv("TIDAR_INSTRUCTIONS", "mmx")
    with pytest.raises(ValueError, match=r"TIDAR_INSTRUCTIONS must be one of .*portable"):
        runner_of(model)


CHANGES = {
    "training": lambda model: fit(model, lambda: text(4, 20).flip(1), 3, 0.02),
    "in place": lambda model: first_layer(model).mlp.down_proj.weight.data.mul_(-2),
    "new data": lambda model: setattr(first_layer(model).mlp.up_proj.weight, "data", torch.randn(96, 64) / 8),
    "new weight": lambda model: setattr(
        first_layer(model).mlp.up_proj, "weight", nn.Parameter(torch.randn(96, 64) / 8)
    ),
    "new head": lambda model: setattr(model.backbone, "lm_head", nn.Linear(64, 24)),
    "setting": lambda model: setattr(first_layer(model).self_attn, "scaling", 1.0),
    "one value": lambda model: first_layer(model).mlp.down_proj.weight.data[5, 7].add_(30),
    "two rows swapped": lambda model: (rows := model.backbone.lm_head.weight.data[:24]).copy_(rows.flip(0)),
    "two values swapped": lambda model: (pair := first_layer(model).mlp.up_proj.weight.data[3, 1:4:2]).copy_(
        pair.flip(0)
    ),
    "config": lambda model: setattr(model.backbone.config, "num_hidden_layers", 1),
    "buffer": lambda model: model.backbone.model.rotary_emb.inv_freq.mul_(0.3),
    "vocabulary": lambda model: model.resize_token_embeddings(30, mean_resizing=False),
    "dtype": lambda model: model.bfloat16(),
    "shared memory": lambda model: model.share_memory(),
}


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_never_stale(model, change, is_copied):
    if is_copied:
        assert runner_of(model.bfloat16().float()) == "native"
    CHANGES[change](model)
    assert runner_of(model) == "native"


def test_one_changed_value_counts_where_weights_are_read_in_place(model):
    prepared = model.runtime._native._prepared
    first_layer(model).mlp.down_proj.weight.data[5, 7] = 30
    assert runner_of(model) == "native"
    assert model.runtime._native._prepared is prepared


def test_other_defaults_of_dtype_and_grad_mode_change_nothing(guesser):
    prompt = text(1, 7)
    expected = first_logits(guesser, prompt)
    try:
        torch.set_default_dtype(torch.bfloat16)
        with torch.inference_mode():
            assert torch.equal(first_logits(copy.deepcopy(guesser), prompt, runner="native"), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def first_logits(model, prompt, **options):
    return model.generate(prompt, **OPTIONS | options).logits[0]


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantized_weights_change_the_logits_a_little_and_no_parameter(model, guesser, weights, tmp_path):
    prompt = text(1, 9)
    original, quantized = first_logits(model, prompt), first_logits(model.optimize_for_generation(weights), prompt)
    assert 0 < (quantized - original).norm() / original.norm() < {"int8": 0.02, "int4": 0.15}[weights]
    stats = model.generate(prompt, **OPTIONS | {"max_new_tokens": 40, "draft_lookup": False}).draft_stats
    assert stats.tokens_per_forward > 1.5
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), guesser.state_dict(), rtol=0, atol=0)
    # Not `model`: once any test has asked it for hidden states, it has hooks of Transformers that cannot be pickled.
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(loaded.optimize_for_generation(weights)))):
        assert torch.equal(first_logits(twin, prompt), quantized)
    assert torch.equal(first_logits(model.optimize_for_generation(), prompt), original)


def test_quantized_weights_follow_the_parameters(model):
    prompt = text(1, 9)
    before = first_logits(model.optimize_for_generation("int8"), prompt)
    first_layer(model).mlp.down_proj.weight.data.mul_(-2)
    expected = model(prompt).logits[:, -1]
    assert (first_logits(model, prompt) - expected).norm() < 0.1 * (before - expected).norm()


def test_a_call_that_cannot_use_the_weights_asked_for_raises(model):
    prompt = text(1, 5)
    with pytest.raises(ValueError, match="weights must be one of"):
        model.optimize_for_generation("int3")
    with pytest.raises(ValueError, match="weights='int8' needs the native runner, but it does not know nanochat"):
        convert("nanochat").optimize_for_generation("int8")
    model.optimize_for_generation("int8")
    for options in ({"num_beams": 2}, {"use_cache": False}, {"runner": "plain"}, {"runner": "compiled"}):
        with pytest.raises(ValueError, match="weights='int8' cannot go with"):
            model.generate(prompt, max_new_tokens=2, **options)
    with pytest.raises(ValueError, match=r"weights='int8' needs the native runner, but .* train mode"):
        first_layer(model).self_attn.attention_dropout = 0.1
        model.train().generate(prompt, max_new_tokens=2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_only_unchanged_pages_of_a_file_are_released(tmp_path):
    def resident():
        return int(re.findall(r"RssFile:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    (tmp_path / "ones").write_bytes(b"\1" * (1 << 23))
    clean, edited = (torch.from_file(str(tmp_path / "ones"), size=1 << 23, dtype=torch.uint8) for _ in range(2))
    edited[5], unmapped = 2, clean.clone()
    before, files = resident(), MappedFiles()
    for weight in (clean, edited, unmapped):
        files.release(nn.Parameter(weight, requires_grad=False))
    assert before - resident() > 4000
    assert [int(weight.sum()) - (1 << 23) for weight in (clean, edited, unmapped)] == [0, 1, 0]


def test_sizes_are_checked_at_the_boundary(model):
    cpp, runner = library.cpp, model.runtime.runner("native")
    name, core, floats = library.instruction_set(), runner.model.core, torch.zeros(2, 64)
    matrix = cpp.Matrix(name, floats)
    calls = [
        lambda: cpp.Matrix(name, floats[:1].expand(2, -1)),
        lambda: cpp.Matrix(name, floats[0]),
        lambda: cpp.Matrix(name, floats.long()),
        lambda: cpp.Projection([cpp.Linear(matrix, cpp.Vector(floats[0]))]),
        lambda: cpp.Projection([cpp.Linear(matrix)], [cpp.Lora(matrix, [matrix])]),
        lambda: core.with_loras({99: []}),
        lambda: cpp.Projection([cpp.Linear(cpp.Matrix())]),
        lambda: cpp.Arena().quantize(cpp.Matrix(), cpp.Format.int8, cpp.Vector(), 1),
        lambda: cpp.Arena().quantize(matrix, cpp.Format.float32, cpp.Vector(), 1),
        lambda: cpp.Workspace().project(cpp.Projection(), floats, None, 1),
        lambda: cpp.Workspace().logits(core, torch.zeros(2, 8), 1),
        lambda: cpp.Block(core, floats),
        lambda: cpp.Cache(core).read(0, 5, 1),
        lambda: cpp.Cache(core).write(2, torch.zeros(2, 1, 3, 32), 0),
        lambda: runner.open([torch.zeros(1, 3, 16)] * 4),
        lambda: runner.open([torch.zeros(1, 3, 32)] * 2),
        lambda: model.generate(torch.tensor([[24]]), max_new_tokens=1),
    ]
    for call in calls:
        with pytest.raises(ValueError):
            call()


def test_on_an_accelerator_it_says_once_how_to_get_a_faster_runner(guesser, monkeypatch):
    model = copy.deepcopy(guesser)
    monkeypatch.setattr(Backbone, "device", torch.device("meta"))
    with pytest.warns(UserWarning, match="plain runner.*optimize_for_generation.*device='cpu'") as said:
        assert [model.runtime.runner("auto").name for _ in range(2)] == ["plain", "plain"]
    assert len(said) == 1


def test_a_float32_drafter_over_a_bfloat16_backbone_drafts_as_a_bfloat16_one_and_is_never_stale(guesser):
    model, prompt = copy.deepcopy(guesser).bfloat16(), text(1, 7)
    options = OPTIONS | {"drafting": "quadratic", "beta": 0.5, "runner": "native"}
    before = model.generate(prompt, **options).logits
    model.drafter.float()
    torch.testing.assert_close(model.generate(prompt, **options).logits, before, atol=0, rtol=0)
    model.drafter.updates()[0].up.data[3, 1] = 9
    after = model.generate(prompt, **options).logits
    assert not torch.equal(after[0], before[0])
    torch.testing.assert_close(after, model.bfloat16().generate(prompt, **options).logits, atol=0, rtol=0)
