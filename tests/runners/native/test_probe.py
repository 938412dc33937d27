"""The probe finds any one mistake in a model's description, in every precision."""

import itertools

import pytest
import torch
from tiny import noise, stock_model
from variants import variant

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.runners.native import description, library
from modeling_tidar.runners.native.matrices import Matrices
from modeling_tidar.runners.native.probe import Probe
from modeling_tidar.runners.native.weights.packed import PackedWeight
from modeling_tidar.runners.native.weights.quantize import _Quantizer


@torch.no_grad()
def fault_of(model):
    return Probe(model.parts, library.instruction_set(), None).fault_in_description()


def spoil(monkeypatch, index, path, change):
    """Has a field of one sublayer, or with an `index` of None one of the model, described wrongly."""
    describe = description.description_of

    def changed(owner, names):
        if names:
            setattr(owner, names[0], changed(getattr(owner, names[0]), names[1:]))
        return owner if names else change(owner)

    def spoiled(*arguments):
        whole, *rest = describe(*arguments)
        if index is None:
            return changed(whole, path.split(".")), *rest
        whole.sublayers = [
            changed(own, path.split(".")) if at == index else own for at, own in enumerate(whole.sublayers)
        ]
        return whole, *rest

    monkeypatch.setattr(description, "description_of", spoiled)


def more(value):
    return value * 1.02


MISTAKES = [
    ("granitemoe", None, "input_scale", more, "embeddings"),
    ("granitemoe", None, "logit_scale", more, "logits"),
    ("granitemoe", 2, "scale", more, "layer 1"),
    ("granitemoe", 0, "work.scale", more, "layer 0"),
    ("granitemoe", 1, "work.top_k", lambda count: count + 1, "layer 0"),
    ("qwen2_moe", 1, "work.renormalizes", lambda flag: not flag, "layer 0"),
    ("glm4_moe", 3, "work.factors", lambda factors: list(map(more, factors)), "layer 1"),
    ("gpt_oss", 1, "work.activation.alpha", more, "layer 0"),
    ("gpt_oss", 1, "work.activation.limit", more, "layer 0"),
    ("mistral", 2, "work.window", lambda window: window + 1, "layer 1"),
    ("mistral", 2, "work.window", lambda _: 0, "layer 1"),
    ("ministral3", 0, "work.heat", lambda _: 0, "layer 0"),
    ("gemma2 eager", 0, "work.cap", more, "layer 0"),
    ("gemma3_text", 2, "work.window", lambda _: 5, "layer 1"),
    ("gemma3_text", 2, "work.rotary", lambda table: 1 - table, "layer 1"),
    ("gemma4_text small", 5, "stream_scale", more, "layer 1"),
    ("gemma4_text small", None, "layer_inputs.token_scale", more, "layer 0"),
    ("gpt_neox parallel", 1, "is_parallel", lambda _: False, "layer 0"),
    ("cohere2", 0, "work.turns_neighbours", lambda _: False, "layer 0"),
    ("granitemoehybrid experts", 0, "work.skips", lambda skips: [*skips[:-1], more(skips[-1])], "layer 0"),
    ("qwen3_5_text", 0, "work.log_rates", lambda rates: [rate - 1 for rate in rates], "layer 0"),
]


@pytest.mark.parametrize(("name", "index", "path", "change", "place"), MISTAKES)
def test_a_wrong_setting_is_found_and_placed(name, index, path, change, place, monkeypatch):
    model = variant(name, **{"sliding_window": 100} if name == "mistral" else {}).bfloat16()
    assert fault_of(model) is None
    spoil(monkeypatch, index, path, change)
    assert fault_of(model) == f"its {place}"


@pytest.mark.parametrize("name", ["llama biases", "gpt2", "gpt_oss", "lfm2", "granitemoehybrid dense"])
def test_each_bias_and_each_norm_counts(name, monkeypatch):
    model, vector = variant(name), Matrices.vector
    for wrong in itertools.count():
        numbers = itertools.count()

        def spoiled(self, values, wrong=wrong, numbers=numbers):
            is_wrong = values is not None and next(numbers) == wrong
            return vector(self, values + torch.rand_like(values) * 0.05 if is_wrong else values)

        monkeypatch.setattr(Matrices, "vector", spoiled)
        fault = fault_of(model)
        if next(numbers) <= wrong:
            break
        assert fault
    assert wrong >= 8 and not fault


def test_each_expert_counts_though_no_token_of_the_probe_chooses_it(monkeypatch):
    model = variant("mixtral", num_local_experts=40, num_experts_per_tok=1)
    for wrong in range(40):
        with monkeypatch.context() as patch:
            spoil(patch, 3, "work.experts", lambda all, at=wrong: [*all[:at], all[at - 1], *all[at + 1 :]])
            assert fault_of(model).endswith("its layer 1")


def test_a_mistake_is_found_before_anything_is_quantized(monkeypatch):
    model = variant("granitemoe")
    spoil(monkeypatch, 1, "scale", more)
    monkeypatch.delattr(_Quantizer, "quantize")
    with pytest.warns(UserWarning, match="layer 0"), pytest.raises(ValueError, match="layer 0 did not match"):
        model.optimize_for_generation("int4")


def test_a_fault_in_the_quantized_weights_is_found(monkeypatch):
    rounded = _Quantizer._rounded
    monkeypatch.setattr(_Quantizer, "_rounded", lambda self, matrix, scales: rounded(self, -matrix, scales))
    with pytest.warns(UserWarning, match="layer 0"), pytest.raises(ValueError, match="layer 0 did not match"):
        variant("qwen3").optimize_for_generation("int4")


@pytest.mark.parametrize("instructions", library.cpp.instruction_sets())
def test_the_rounding_of_a_packed_models_inputs_is_no_fault_but_a_wrong_product_is(instructions, monkeypatch):
    monkeypatch.setenv(library.VARIABLE, instructions)
    for _ in range(4):  # Weights of this size magnify the rounding past the probe's tolerance.
        model = TiDARForCausalLM.from_backbone(stock_model(initializer_range=0.15), weights="int8")
        assert fault_of(model) is None
    widened = PackedWeight.widened
    monkeypatch.setattr(PackedWeight, "widened", lambda weight: -widened(weight))
    assert fault_of(model) == "its layer 0"


def test_the_probe_leaves_the_model_as_it_was():
    model, prompt = variant("gpt_oss", sliding_window=9).bfloat16(), noise(1, 20)
    config, classes, before = model.backbone.config.to_dict(), list(map(type, model.modules())), model(prompt).logits
    assert fault_of(model) is None
    assert (model.backbone.config.to_dict(), list(map(type, model.modules()))) == (config, classes)
    assert torch.equal(model(prompt).logits, before)
