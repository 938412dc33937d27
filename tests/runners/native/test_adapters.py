"""PEFT's adapters on the native runner, against PEFT's own layers."""

import copy
import warnings

import pytest
import torch
from tiny import fit, left_padded, stock_model, text
from variants import variant

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.runners.native import preparation

peft = pytest.importorskip("peft")
OPTIONS = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True, "drafting": "tree"}


def lora(**settings):
    defaults = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "r": 8, "lora_alpha": 4}
    return peft.LoraConfig(**defaults | {"init_lora_weights": False} | settings)


def adapted(model, **settings):
    return peft.get_peft_model(copy.deepcopy(model), lora(**settings)).eval()


def stats_of(model, tolerance=1e-4, **options):
    """Generates, and checks each token's logits against the forward of the model's own modules."""
    output = model.generate(text(1, 7), **OPTIONS | options)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*widened")
        expected = model(output.sequences[:, :-1]).logits[0, 6:].float()
    assert (torch.cat(output.logits) - expected).norm() <= tolerance * expected.norm()
    return output.draft_stats


def native_of(model):
    return model.runtime.runner("native").model


@pytest.fixture
def calls(monkeypatch):
    """The names of the costly parts of preparation, as they run."""
    found = []
    for name in ("Probe", "describe", "quantized_copies"):

        def noted(*args, name=name, function=getattr(preparation, name)):  # noqa: B008
            found.append(name)
            return function(*args)

        monkeypatch.setattr(preparation, name, noted)
    return found


KINDS = {
    "all layers": {},
    "some layers, odd ranks": {"target_modules": ["q_proj", "v_proj"], "r": 3, "rank_pattern": {"v_proj": 37}},
    "rsLoRA": {"use_rslora": True},
    "dropout in eval mode": {"lora_dropout": 0.5},
    "the head": {"target_modules": ["lm_head"]},
    "copies of modules": {"target_modules": ["up_proj"], "modules_to_save": ["drafter", "lm_head", "embed_tokens"]},
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_lora_runs_natively_and_follows_training(guesser, kind):
    model = adapted(guesser, **KINDS[kind])
    assert stats_of(model).runner == "native"
    ids = text(1, 7)
    assert not torch.allclose(model(ids).logits, guesser(ids).logits, atol=1e-3)
    fit(model, lambda: text(4, 12).flip(1), 2, 0.02)
    assert stats_of(model.eval()).runner == "native"
    with model.disable_adapter():
        assert stats_of(model).runner == "native"


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "name", ["llama odd widths", "gpt2", "phi3", "gemma4_text small", "qwen2_moe", "lfm2", "qwen3_5_text", "bamba"]
)
def test_other_families(name):
    assert stats_of(adapted(variant(name)), drafting="auto").runner == "native"


def test_a_lora_on_a_router_gets_the_plain_runner():
    stats = stats_of(adapted(variant("gemma4_text experts")))
    assert stats.runner == "plain" and "adds no LoRA to backbone.model.layers.0.router.proj" in stats.reason


def test_guesses_change_no_bit_of_the_logits(guesser):
    model, prompt = adapted(copy.deepcopy(guesser).bfloat16()), text(1, 7)
    off, tree = (model.generate(prompt, **OPTIONS | {"drafting": way}) for way in ("off", "tree"))
    assert tree.draft_stats.runner == "native" and torch.equal(torch.cat(off.logits), torch.cat(tree.logits))


def test_a_stock_models_adapter_gives_its_tokens_by_either_way_of_loading(guesser, tmp_path):
    stock = adapted(guesser.to_backbone())
    stock.save_pretrained(tmp_path)
    loaded = copy.deepcopy(guesser)
    assert stats_of(loaded).runner == "native"
    loaded.load_adapter(tmp_path)
    inputs = left_padded([text(1, length)[0] for length in (9, 4, 6)]) | {"pad_token_id": 0, "max_new_tokens": 12}
    expected = stock.generate(**inputs)
    for model in (loaded, peft.PeftModel.from_pretrained(copy.deepcopy(guesser), tmp_path)):
        assert torch.equal(model.generate(**inputs, runner="native"), expected)
    loaded.disable_adapters()
    assert torch.equal(loaded.generate(**inputs, runner="native"), guesser.backbone.generate(**inputs))


@pytest.mark.parametrize(("weights", "tolerance"), [(None, 1e-4), ("int8", 0.03)])
def test_each_change_of_adapters_is_seen_and_prepares_nothing_again(guesser, calls, weights, tolerance):
    base, seen = copy.deepcopy(guesser).optimize_for_generation(weights), []
    calls.clear()

    def check(count):
        assert stats_of(model, tolerance).runner == "native"
        assert all(native_of(model) is not earlier for earlier in seen)
        seen.append(native_of(model))
        assert len(seen[-1].adapters) == count

    model = peft.get_peft_model(base, lora()).eval()
    check(14)
    model.add_adapter("other", lora(target_modules=["k_proj", "down_proj"], lora_alpha=16))
    assert native_of(model) is seen[-1]
    model.set_adapter("other")
    check(4)
    assert seen[-1].adapters[0] == ("backbone.model.layers.0.self_attn.k_proj", "other", 2.0)
    model.base_model.set_adapter(["default", "other"])
    check(18)
    base.backbone.model.layers[1].mlp.down_proj.set_scale("other", -1)
    check(18)
    with model.disable_adapter():
        check(0)
    check(18)
    assert not calls
    model.merge_adapter()
    check(0)
    model.unmerge_adapter()
    check(18)
    model.merge_adapter()
    with model.disable_adapter():  # PEFT then takes the adapter out of the weights again.
        check(0)
    model = model.merge_and_unload()
    check(0)
    assert "Probe" not in calls


def test_a_scale_that_is_a_tensor_is_seen_when_it_changes_in_place(guesser):
    model = adapted(guesser)
    scaling = model.backbone.model.layers[0].mlp.up_proj.scaling
    scaling["default"] = torch.tensor(0.5)
    assert stats_of(model).runner == "native"
    scaling["default"].fill_(4)
    assert stats_of(model).runner == "native"


def test_training_a_lora_prepares_nothing_again(guesser, calls):
    model = adapted(guesser)
    native = native_of(model)
    calls.clear()
    model.enable_input_require_grads()
    fit(model, lambda: text(4, 12), 2, 0.02)
    assert stats_of(model.train()).runner == "native"
    assert native_of(model) is native and native_of(model.eval()) is native and not calls


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_lora_over_a_model_that_has_only_quantized_weights(tmp_path, weights):
    tolerance = 0.03  # Both sides have the same weights, and only the native runner rounds their inputs.
    stock_model().save_pretrained(tmp_path)
    base = TiDARForCausalLM.from_backbone(tmp_path, weights=weights)
    model = adapted(base)
    assert stats_of(model, tolerance).runner == "native"
    ids = text(1, 5)
    with_lora, without = (one.generate(ids, **OPTIONS).logits[0] for one in (model, base))
    assert (with_lora - without).norm() > 3 * tolerance * without.norm()
    model.save_pretrained(tmp_path / "adapter")
    base.load_adapter(tmp_path / "adapter")
    assert torch.equal(base.generate(ids, **OPTIONS).logits[0], with_lora)
    with pytest.raises(ValueError, match="needs the original weights"):
        model.merge_adapter()


@pytest.mark.parametrize("is_cast", [False, True])
def test_bfloat16(guesser, is_cast):
    model = adapted(copy.deepcopy(guesser).bfloat16())
    assert stats_of(model.bfloat16() if is_cast else model, 0.03).runner == "native"


def test_the_four_bit_copy_guesses_with_the_adapter(tmp_path):
    stock_model().save_pretrained(tmp_path)
    model = peft.get_peft_model(TiDARForCausalLM.from_backbone(tmp_path, drafter="self"), lora()).eval()
    assert stats_of(model).runner == "native"
    (runners,) = model.runtime._draft_runners.values()
    assert runners.native._adapted.native.adapters == native_of(model).adapters != ()


OTHERS = {
    "Dora": lambda: lora(use_dora=True),
    "has a bias": lambda: lora(lora_bias=True),
    "embeddings": lambda: lora(target_modules=["embed_tokens"]),
    "ia3": lambda: peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False),
    "TrainableTokens": lambda: lora(trainable_token_indices=[3]),
}


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("reason", OTHERS)
def test_other_adapters_get_the_plain_runner_with_the_reason(guesser, reason):
    stats = stats_of(peft.get_peft_model(copy.deepcopy(guesser), OTHERS[reason]()).eval())
    assert stats.runner == "plain" and reason in stats.reason


def test_a_merged_dora_runs_natively(guesser):
    model = adapted(guesser, use_dora=True)
    model.merge_adapter()
    assert stats_of(model).runner == "native"


def test_a_batch_with_an_adapter_for_each_row_is_decoded_as_stock_decodes_it(guesser):
    ids, found = text(2, 6), []
    for base in (guesser, guesser.to_backbone()):
        torch.manual_seed(0)
        model = adapted(base)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            found.append(model.generate(ids, adapter_names=["__base__", "default"], max_new_tokens=8))
        assert any("a hook on" in str(one.message) for one in said) == (base is guesser)
    assert torch.equal(*found)


def test_a_loras_dropout_counts_in_train_mode_while_the_lora_acts(guesser):
    model = adapted(guesser, lora_dropout=0.1).train()
    with pytest.warns(UserWarning, match=r"lora_dropout.default is in train mode, with dropout=0.1"):
        assert model.generate(text(1, 5), **OPTIONS).draft_stats.runner == "plain"
    with model.disable_adapter():
        assert stats_of(model).runner == "native"
