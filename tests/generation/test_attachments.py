"""What a user attaches to a model acts as in stock `generate`, and what libraries attach keeps drafting."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, cpu_offload
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.state import AcceleratorState
from tiny import counter, counting, left_padded, stock_model, text
from torch import nn
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.drafting.plan import Plan
from modeling_tidar.drafting.tree import Guess, Tree
from modeling_tidar.runners.plain import PlainRunner

OPTIONS = {"max_new_tokens": 20, "return_dict_in_generate": True}


def steer(hidden):
    """Changes the last position alone, as activation steering does."""
    hidden = hidden.clone()
    hidden[:, -1] = hidden[:, -1].roll(3, -1) * 4
    return hidden


def steered(function):
    return functools.wraps(function)(lambda *args, **kwargs: steer(function(*args, **kwargs)))


def steer_logits(module, inputs, output):
    output.logits = steer(output.logits)


def steered_attention(*args, attend=ALL_ATTENTION_FUNCTIONS["sdpa"], **kwargs):
    return steer(attend(*args, **kwargs)[0]), None


class Steering(nn.Sequential):
    def forward(self, hidden):
        return steer(super().forward(hidden))


class SteeringHook(ModelHook):
    def post_forward(self, module, output):
        return steer(output)


def layer(model):
    return model.backbone.model.layers[1]


def on_all_mlps(module, inputs, output):
    return steer(output) if isinstance(module, modeling_llama.LlamaMLP) else None


MLP = modeling_llama.LlamaMLP
ATTACHMENTS = {
    "hook on backbone.model.layers.1.mlp": lambda m: layer(m).mlp.register_forward_hook(lambda *call: steer(call[2])),
    "hook on backbone.lm_head": lambda m: m.backbone.lm_head.register_forward_pre_hook(lambda _, x: steer(x[0])),
    "hook on backbone:": lambda m: m.backbone.register_forward_hook(steer_logits),
    "hook on all": lambda _: nn.modules.module.register_module_forward_hook(on_all_mlps),
    "replaced forward": lambda m: mock.patch.object(layer(m).mlp, "forward", steered(layer(m).mlp.forward)),
    "forward of backbone.model.layers.1": lambda m: add_hook_to_module(layer(m).mlp, SteeringHook()) and None,
    "LlamaMLP.forward": lambda _: mock.patch.object(MLP, "forward", steered(MLP.forward)),
    "rotate_half": lambda _: mock.patch.object(modeling_llama, "rotate_half", lambda x: 3 * x.flip(2)),
    "attention function": lambda _: mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, sdpa=steered_attention),
    "Steering.forward": lambda m: setattr(layer(m), "mlp", Steering(layer(m).mlp)),
}


@pytest.mark.parametrize("name", ATTACHMENTS)
def test_what_is_attached_later_gives_the_stock_text_and_is_named(guesser, name):
    model, prompt = copy.deepcopy(guesser), text(1, 9)
    before = model.generate(prompt, output_logits=True, **OPTIONS)
    with ATTACHMENTS[name](model) or contextlib.nullcontext():
        with pytest.warns(UserWarning, match=f"{name}.* not drafting"):
            output = model.generate(prompt, output_logits=True, **OPTIONS)
        expected = model.backbone.generate(prompt, output_logits=True, **OPTIONS)
        torch.testing.assert_close((output.sequences, output.logits), (expected.sequences, expected.logits))
        with pytest.raises(ValueError, match=f"runner='native' cannot go with .*{name.rstrip(':')}"):
            model.generate(prompt, runner="native", **OPTIONS)
    assert (output.logits[0] - before.logits[0]).abs().max() > 0.1
    assert (before.draft_stats.runner, output.draft_stats.runner) == ("native", "stock")
    assert name.rstrip(":") in output.draft_stats.reason


@pytest.mark.filterwarnings("ignore:.*not drafting")
def test_a_hook_on_the_model_itself_acts_until_it_is_removed():
    model, prompt, calls = counter(), counting(1, 9), []
    with model.register_forward_hook(steer_logits):
        found = model.generate(prompt, **OPTIONS).sequences
    assert found[0, 9] == 10 + 3
    with model.backbone.register_forward_hook(steer_logits):
        assert torch.equal(found, model.backbone.generate(prompt, **OPTIONS).sequences)
    with model.register_forward_pre_hook(lambda *_: calls.append(1)):
        small = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
        (result,) = model.generate_batch(prompt.tolist(), GenerationConfig(max_new_tokens=5), small).values()
    assert len(calls) >= 5
    assert result.generated_tokens == model.backbone.generate(prompt, max_new_tokens=5)[0, 9:].tolist()
    assert model.generate(prompt, **OPTIONS).draft_stats.runner == "native"


LEFT_BY_LIBRARIES = {
    "offloading": lambda model: cpu_offload(model, "cpu"),
    "gradient checkpointing": lambda model: model.enable_input_require_grads(),
    "recording": lambda model: model(text(1, 3), output_hidden_states=True),
}


@pytest.mark.parametrize("name", LEFT_BY_LIBRARIES)
def test_the_hooks_of_libraries_keep_drafting(guesser, name):
    model, prompt = copy.deepcopy(guesser), text(1, 9)
    LEFT_BY_LIBRARIES[name](model)
    output = model.generate(prompt, drafting="tree", **OPTIONS)
    assert torch.equal(output.sequences, guesser.backbone.generate(prompt, **OPTIONS).sequences)
    assert "mask" in output.draft_stats.sources[0]


def test_the_autocast_that_mixed_precision_leaves_keeps_drafting_and_applies_to_the_plain_runner(guesser, monkeypatch):
    AcceleratorState._reset_state(reset_partial_state=True)  # An earlier Trainer has set it.
    try:
        model = Accelerator(mixed_precision="bf16", cpu=True).prepare(copy.deepcopy(guesser))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert model.generate(text(1, 9), **OPTIONS).draft_stats.runner == "native"
    dtypes, run = set(), PlainRunner.run
    monkeypatch.setattr(PlainRunner, "run", lambda *args: [dtypes.add(o.logits.dtype) or o for o in run(*args)])
    assert "mask" in model.generate(text(1, 9), drafting="tree", runner="plain", **OPTIONS).draft_stats.sources[0]
    assert dtypes == {torch.bfloat16}


@pytest.mark.parametrize("drafting", ["off", "auto"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_padded_batch_past_dynamic_ropes_original_length_gets_the_stock_tokens(drafting, nested):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    if nested:
        rope = {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    settings = {"rope_parameters": rope, "max_position_embeddings": 32, "initializer_range": 0.15}
    stock = stock_model("gemma3_text" if nested else "llama", **settings)
    inputs = left_padded([text(1, length)[0] for length in (30, 8, 20)]) | {"pad_token_id": 0, **OPTIONS}
    output = TiDARForCausalLM.from_backbone(stock, block_size=4).generate(**inputs, drafting=drafting)
    assert torch.equal(output.sequences, stock.generate(**inputs).sequences)
    assert "rotary" in output.draft_stats.reason


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_beams": 3}, "beam_search"),
        ({"num_beams": 2, "do_sample": True}, "beam_sample"),
        ({"prompt_lookup_num_tokens": 3}, "assisted_generation"),
        ({"output_hidden_states": True}, "output_hidden_states"),
    ],
)
def test_each_call_that_stock_decoding_serves_has_stats(guesser, settings, reason):
    prompt, calls = text(1, 6).repeat(1, 3), []
    with guesser.backbone.register_forward_pre_hook(lambda *_: calls.append(1)):
        output = guesser.generate(prompt, **OPTIONS, **settings)
    stats = output.draft_stats
    assert (stats.runner, stats.reason, stats.tokens, stats.forwards) == ("stock", reason, 20, len(calls))
    assert stats.tokens_per_forward == 20 / len(calls)
    assert isinstance(output, type(guesser.backbone.generate(prompt, **OPTIONS, **settings)))


def test_the_plain_runner_keeps_attention_from_cudnn_and_puts_the_switch_back(guesser):
    seen, runner = [], PlainRunner(guesser.parts)
    with layer(guesser).register_forward_pre_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled())):
        runner.run(Plan().add(runner.open(), Tree([Guess(3)], [-1], [])))
    assert seen == [False] and torch.backends.cuda.cudnn_sdp_enabled()
