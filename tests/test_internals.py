"""Each private name of another library that we rely on. A test here fails when that library moves it."""

import inspect
import types
from pathlib import Path

import pytest
import torch
from accelerate import cpu_offload
from pictured import PLACEHOLDER, picture
from pictured_chats import processor_for
from processes import run_python
from safetensors.torch import load_file, save_file
from tiny import convert, noise, stock_model
from torch import nn
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    CompileConfig,
    DynamicCache,
    GenerationConfig,
    GenerationMixin,
    PrefixConstrainedLogitsProcessor,
    PreTrainedModel,
    StaticCache,
)

from modeling_tidar import TiDARForCausalLM, internals


def seen_by_stock_generate(model, **settings):
    """Returns the generation config and the other arguments, as they reach the decoding loop."""

    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **inputs):
        return generation_config, inputs

    return model.generate(noise(1, 3), max_new_tokens=2, custom_generate=loop, **settings)


@pytest.mark.parametrize(
    "name", ["_option_values", "_check_prompts", "_check_mode", "_decode", "_initialize", "_renames"]
)
def test_transformers_calls_each_override(tmp_path, monkeypatch, name):
    calls, method = [], getattr(TiDARForCausalLM, name)
    monkeypatch.setattr(TiDARForCausalLM, name, lambda *args, **kwargs: calls.append(1) or method(*args, **kwargs))
    convert().save_pretrained(tmp_path)
    TiDARForCausalLM.from_pretrained(tmp_path).generate(noise(1, 3), max_new_tokens=2, drafting="off")
    assert calls


@pytest.mark.filterwarnings("error")
def test_what_we_override_exists():
    internals.warn_of_lost_overrides()
    for name in ("_supports_sdpa", "_supports_flex_attn", "_auto_class"):
        assert hasattr(PreTrainedModel, name)
    ours, stock = (
        list(inspect.signature(method).parameters) for method in (TiDARForCausalLM._decode, GenerationMixin._sample)
    )
    assert ours[:-1] == stock[:-1]


def test_a_lost_override_is_reported_on_import(tmp_path):
    code = "import pytest, transformers\ndel transformers.GenerationMixin._sample\n"
    code += "with pytest.warns(UserWarning) as seen:\n    import modeling_tidar\nprint(*(w.message for w in seen))"
    assert "has no _sample, so TiDAR may not draft" in run_python("-c", code, folder=tmp_path)


def test_the_cache_goes_by_this_name():
    assert stock_model()(noise(1, 3), use_cache=True)[internals.CACHE].get_seq_length() == 3


def test_the_attention_function_is_read_and_set():
    model, calls = stock_model(attention="eager"), []
    assert internals.attention_of(model.config) == "eager"
    sdpa = AttentionInterface()["sdpa"]
    AttentionInterface.register("counting", lambda *args, **kwargs: calls.append(1) or sdpa(*args, **kwargs))
    internals.set_attention(model.config, "counting")
    model(noise(1, 3))
    assert len(calls) == 2


def test_the_function_for_experts_is_set(monkeypatch):
    model, calls, linear = stock_model("mixtral"), [], nn.functional.linear
    internals.set_experts(model.config, "eager")
    monkeypatch.setattr(nn.functional, "linear", lambda x, w, *rest: calls.append(w.data_ptr()) or linear(x, w, *rest))
    model(noise(1, 20))
    assert {expert.data_ptr() for expert in model.model.layers[0].mlp.experts.down_proj} & set(calls)


def test_a_renamed_weight_is_saved_under_its_new_name(tmp_path):
    stock_model().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["head.weight"] = tensors.pop("lm_head.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, key_mapping={"^head": "lm_head"})
    internals.forget_renaming(model)
    model.save_pretrained(tmp_path / "again", save_original_format=True)
    assert "lm_head.weight" in load_file(tmp_path / "again/model.safetensors")


def test_a_marked_module_keeps_its_weights():
    model = stock_model()
    model.marked, model.new = nn.Linear(4, 4), nn.Linear(4, 4)
    internals.mark_initialized(model.marked)
    model._is_hf_initialized = False
    model.initialize_weights()
    assert model.marked.bias.any() and not model.new.bias.any()


def test_recording_hooks_are_installed_once():
    decoder = stock_model().model
    internals.install_recording_hooks(decoder)
    assert len(decoder.layers[0]._forward_hooks) == 1
    decoder(noise(1, 3), output_hidden_states=True)
    assert len(decoder.layers[0]._forward_hooks) == 1


def test_a_generation_config_keeps_our_entries(tmp_path):
    config = stock_model().generation_config
    assert config._from_model_config
    config.drafting = "off"
    internals.keep_custom_options(config)
    config.save_pretrained(tmp_path)
    assert GenerationConfig.from_pretrained(tmp_path).drafting == "off"


def test_an_empty_cache_of_the_users_is_told_from_one_that_generate_made():
    for settings in ({}, {internals.CACHE: DynamicCache()}):
        _, inputs = seen_by_stock_generate(stock_model(), **settings)
        assert internals.is_users_cache(inputs[internals.CACHE]) == bool(settings)


def test_the_pad_token_falls_back_to_the_end_of_text():
    assert internals.pad_token_of(seen_by_stock_generate(stock_model())[0]) is None
    assert internals.pad_token_of(seen_by_stock_generate(stock_model(), eos_token_id=[7, 8])[0]) == 7


def test_processors_are_built_from_a_config():
    config = GenerationConfig(min_new_tokens=2, eos_token_id=5)
    (processor,) = internals.processors_for(stock_model(), config, noise(1, 3))
    assert [processor(noise(1, n), torch.zeros(1, 24))[0, 5] for n in (4, 5)] == [-torch.inf, 0]


def test_stock_generate_would_compile_on_a_cpu():
    model = stock_model()
    inputs = {internals.CACHE: StaticCache(model.config, 8)}
    config = GenerationConfig(compile_config=internals.compile_on_any_device(CompileConfig()))
    assert model._valid_auto_compile_criteria(inputs, config)


@pytest.mark.parametrize("state", ["plain", "offloaded", "compiled"])
def test_a_shallow_copy_runs_its_own_children(state):
    module, ones = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    if state == "offloaded":
        cpu_offload(module, "cpu")
    if state == "compiled":
        module.compile(backend="eager")
    twin = internals.shallow_copy(module)
    internals.children_of(twin)["0"] = nn.Identity()
    assert torch.equal(twin(ones), ones)
    assert not torch.equal(module(ones), ones)


def test_edits_are_counted():
    tensor = torch.zeros(2)
    assert internals.edits_of(tensor) + 1 == internals.edits_of(tensor.add_(1))


@pytest.mark.parametrize(("mark", "dims", "size"), [(internals.mark_dynamic, 0, 9), (internals.mark_unbacked, [0], 1)])
def test_a_marked_size_does_not_compile_again(mark, dims, size):
    torch.compiler.reset()
    double, first = torch.compile(lambda x: 2 * x, backend="eager"), torch.ones(4)
    mark(first, dims)
    double(first)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert double(torch.ones(size)).tolist() == [2] * size


def test_hooks_and_a_replaced_forward_are_seen_but_not_those_that_record_outputs():
    model = stock_model()
    layer = model.model.layers[0]
    model(noise(1, 3), output_hidden_states=True)
    assert layer._forward_hooks and not internals.is_hooked(layer) and not internals.has_global_hooks()
    for register in (layer.register_forward_hook, layer.register_forward_pre_hook):
        with register(print):
            assert internals.is_hooked(layer)
    for register in (
        nn.modules.module.register_module_forward_hook,
        nn.modules.module.register_module_forward_pre_hook,
    ):
        with register(print):
            assert internals.has_global_hooks()
    layer.forward = layer.forward
    assert not internals.is_hooked(layer)
    assert internals.is_hooked(cpu_offload(nn.Linear(2, 2), "cpu"))


def test_a_prefix_processor_takes_another_function():
    processor = PrefixConstrainedLogitsProcessor(lambda row, ids: [1], 1)
    twin, _ = internals.with_allowed_tokens(processor, lambda allowed: lambda row, ids: [allowed(row, ids)[0] + 1])
    assert [int(either(noise(1, 2), torch.zeros(1, 4)).argmax()) for either in (processor, twin)] == [1, 2]


def test_freezing_is_switched_on_for_a_while():
    with internals.frozen_weights(True):
        assert torch._inductor.config.freezing
    assert not torch._inductor.config.freezing


PEFT_PATCH = """
import peft, pytest, sys
from safetensors.torch import load_file
from transformers import AutoModel
import modeling_tidar

stock_function, tensors = peft.set_peft_model_state_dict, load_file(f"{sys.argv[1]}/adapter/adapter_model.safetensors")
lora = peft.LoraConfig(r=2, target_modules=["down_proj"], modules_to_save=["drafter"])
model = peft.get_peft_model(AutoModel.from_pretrained(f"{sys.argv[1]}/llama"), lora)
with pytest.raises(KeyError, match="drafter.updates"):  # Once PEFT takes these names, delete `_rename_in_adapters`.
    stock_function(model, tensors)
model.load_adapter(f"{sys.argv[1]}/adapter", "default")
saved = tensors["base_model.model.drafter.updates.0.up"]
assert saved.any() and model.drafter.updates()[0].up.equal(saved)
"""


def test_peft_takes_an_older_adapter_through_our_wrapper_and_not_without_it(tmp_path):
    pytest.importorskip("peft")
    run_python("-c", PEFT_PATCH, Path(__file__).parent / "checkpoints/format_1", folder=tmp_path)


def test_a_shallow_copy_runs_a_forward_that_was_bound_to_the_original_on_its_own_children():
    module = nn.Sequential(nn.Identity())
    module.forward = types.MethodType(lambda self, x: self[0](x) + 1, module)
    twin = internals.shallow_copy(module)
    internals.children_of(twin)["0"] = nn.ReLU()
    assert (module(torch.tensor(-3)), twin(torch.tensor(-3))) == (-2, 1)


def test_torch_declares_the_function_that_drops_cublas_workspaces():
    (name,) = (name for name in internals.drop_cublas_workspaces.__code__.co_names if "Cublas" in name)
    assert f"def {name}() -> None" in (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_dropping_cublas_workspaces_frees_their_memory():
    matrix = torch.ones(8, 8, device="cuda")
    torch.mm(matrix, matrix)
    before = torch.cuda.memory_allocated()
    internals.drop_cublas_workspaces()
    assert torch.cuda.memory_allocated() < before


def test_torch_declares_the_functions_that_abandon_a_graph_pool():
    ending, releasing = (name for name in internals.abandon_graph_pool.__code__.co_names if "Pool" in name)
    declared = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()
    assert all(f"def {name}(device: _int, mempool_id: tuple[_int, _int])" in declared for name in (ending, releasing))


def test_untied_layers_are_saved_and_loaded_apart(tmp_path):
    model = stock_model(tie_word_embeddings=True)
    model.lm_head.weight = nn.Parameter(torch.ones_like(model.lm_head.weight))
    internals.untie(model)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_a_tensor_without_storage_sees_casts_and_can_be_replaced_in_arguments():
    class Ones(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
            casts.append(internals.is_cast(operation))
            return operation(*internals.map_tensors(cls, lambda own: torch.ones(own.shape), args), **kwargs or {})

    ones, casts = internals.without_storage(Ones, (2, 3), torch.float32), []
    assert torch.cat([ones, ones]).sum() == 12 and ones.to(torch.float64).sum() == 6
    assert casts == [False, True]


def test_a_processor_says_how_many_tokens_an_image_takes():
    processor = processor_for("idefics3")
    ids = processor(text="<image>", images=[picture(32, 16)])["input_ids"][0]
    assert 12 == ids.count(PLACEHOLDER) <= internals.count_image_tokens(processor, 32, 16) <= len(ids)
