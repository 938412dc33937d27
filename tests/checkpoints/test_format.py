"""Format 2 names each update after its layers, and the files of format 1 open on every route."""

import copy
import inspect
import json
import shutil

import pytest
import torch
from checkpoints.format_1.make import FSDP_RUNS, HERE, build, loss_of, train, with_lora
from processes import run_on_two_processes
from safetensors.torch import load_file, save_file
from tiny import convert, noise
from transformers import AutoModel

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.checkpoints.drafter_files import find_drafter
from modeling_tidar.cli import main
from modeling_tidar.model.drafter import layers_of

# The diffusion loss that each model had under the release that saved it, and each run after its last step.
LOSSES = {name: pytest.approx(loss, rel=1e-4) for name, loss in json.loads((HERE / "losses.json").read_text()).items()}


def untrained():
    """Returns the saved backbone with a new drafter."""
    return TiDARForCausalLM.from_backbone(
        AutoModel.from_pretrained(HERE / "llama").backbone, block_size=4, freeze_backbone=True, drafter_rank=2
    )


@pytest.mark.parametrize("original_format", [False, True])
@pytest.mark.parametrize("name", ["llama", "opt"])
def test_a_checkpoint_loads_whole_and_saves_in_the_present_format(tmp_path, name, original_format):
    model, info = AutoModel.from_pretrained(HERE / name, output_loading_info=True)
    assert not any(info.values())
    assert loss_of(model) == LOSSES[name]
    model.save_pretrained(tmp_path, save_original_format=original_format)
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == 5
    assert "drafter.updates.0.down" not in load_file(tmp_path / "model.safetensors")
    assert loss_of(AutoModel.from_pretrained(tmp_path)) == LOSSES[name]


def test_format_2_loads_as_it_was(tmp_path):
    model = AutoModel.from_pretrained(HERE / "llama")
    model.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text()) | {"format_version": 2}
    older = {
        key: value for key, value in settings.items() if key not in ("head_reach", "loss_vocabulary", "backbone_source")
    }
    (tmp_path / "config.json").write_text(json.dumps(older))
    assert loss_of(AutoModel.from_pretrained(tmp_path)) == LOSSES["llama"]


def test_a_checkpoint_loads_with_its_drafter_offloaded(tmp_path):
    model = AutoModel.from_pretrained(
        HERE / "llama", device_map={"backbone": "cpu", "drafter": "disk"}, offload_folder=tmp_path
    )
    with torch.no_grad():
        assert loss_of(model) == LOSSES["llama"]


@pytest.mark.parametrize("name", ["drafter", "drafter-int8", "llama", "opt"])
def test_a_drafter_loads_onto_its_backbone(name):
    backbone = AutoModel.from_pretrained(HERE / ("opt" if name == "opt" else "llama")).backbone
    assert loss_of(TiDARForCausalLM.from_backbone(backbone, drafter=HERE / name)) == LOSSES[name]


def test_an_adapter_that_holds_the_drafter_loads_through_peft():
    peft = pytest.importorskip("peft")
    assert loss_of(peft.PeftModel.from_pretrained(untrained(), HERE / "adapter")) == LOSSES["adapter"]
    wrapped = with_lora(untrained())
    peft.set_peft_model_state_dict(wrapped, load_file(HERE / "adapter/adapter_model.safetensors"))
    assert loss_of(wrapped) == LOSSES["adapter"]


@pytest.mark.skipif(
    "adapter_state_dict_load_map" not in inspect.getsource(TiDARForCausalLM.load_adapter),
    reason="this load_adapter loads no modules_to_save, for any model",
)
def test_an_adapter_that_holds_the_drafter_loads_through_transformers():
    pytest.importorskip("peft")
    model = untrained()
    model.load_adapter(str(HERE / "adapter"))
    assert loss_of(model) == LOSSES["adapter"]


def test_a_run_resumes_with_its_optimizer_state(tmp_path):
    for model in (untrained(), AutoModel.from_pretrained(HERE / "run")):
        assert loss_of(train(model, tmp_path, HERE / "run")) == LOSSES["run"]


def test_a_lora_run_resumes_with_its_optimizer_state(tmp_path):
    pytest.importorskip("peft")
    assert loss_of(train(with_lora(untrained()), tmp_path, HERE / "run-lora")) == LOSSES["run-lora"]


RESUME_SHARDED = """
import pytest, sys
from checkpoints.format_1.make import *
from transformers import AutoModel
choose_fsdp_on_a_cpu()
def resume(checkpoint, kind):
    model = AutoModel.from_pretrained(HERE / "llama")
    model.drafter.updates.reset_parameters()
    return loss_of(train(model, "out", checkpoint, kind))
losses = [resume(name, kind) for name, kind in FSDP_RUNS.items()]
with pytest.raises(KeyError, match="drafter.updates"):
    resume(HERE / "run-fsdp", FSDP_RUNS["run-fsdp"])
Path(f"losses-{os.environ['RANK']}.json").write_text(json.dumps(losses))
"""


def test_a_run_under_fsdp_resumes_after_an_upgrade(tmp_path, capsys):
    for name in FSDP_RUNS:
        command = ["upgrade", str(shutil.copytree(HERE / name, tmp_path / name))]
        if "sharded" in name:
            assert main(command) == 1
            assert "--backbone" in capsys.readouterr().err
            command += ["--backbone", str(HERE / "llama")]
        for said in ("Upgraded optimizer", "needs no upgrade"):
            assert main(command) == 0
            assert said in capsys.readouterr().out
    (tmp_path / "resume.py").write_text(RESUME_SHARDED)
    run_on_two_processes("resume.py", folder=tmp_path)
    assert json.loads((tmp_path / "losses-0.json").read_text()) == [LOSSES["run"]] * 2


def test_tensors_are_named_after_their_layers(tmp_path):
    convert(freeze_backbone=True, drafter_rank=3).save_drafter(tmp_path)
    shapes = {name: tuple(tensor.shape) for name, tensor in load_file(tmp_path / "drafter.safetensors").items()}
    assert shapes["updates.layers-1-self_attn-q_proj,k_proj,v_proj-up"] == (64 + 32 + 32, 3)
    assert shapes["updates.layers-0-mlp-down_proj-down"] == (3, 96)


def test_another_order_of_modules_does_not_scramble_the_updates(tmp_path, monkeypatch):
    model = build("llama")
    model.save_pretrained(tmp_path / "whole")
    model.save_drafter(tmp_path / "alone")
    for module in (model.backbone.model.layers[0], *model.backbone.model.layers[0].children()):

        def reversed_init(self, *args, init=type(module).__init__, **kwargs):  # noqa: B008
            init(self, *args, **kwargs)
            self._modules = dict(reversed(self._modules.items()))

        monkeypatch.setattr(type(module), "__init__", reversed_init)
    loaded = AutoModel.from_pretrained(tmp_path / "whole")
    assert next(iter(loaded.backbone.model.layers[0].self_attn._modules)) == "o_proj"
    converted = TiDARForCausalLM.from_backbone(loaded.backbone, block_size=4, freeze_backbone=True, drafter_rank=2)
    converted.load_state_dict(model.state_dict())
    converted.save_drafter(tmp_path / "again")
    for other in (loaded, converted, TiDARForCausalLM.from_backbone(loaded.backbone, drafter=tmp_path / "alone")):
        assert loss_of(other) == pytest.approx(loss_of(model))
    torch.testing.assert_close(*(load_file(tmp_path / name / "drafter.safetensors") for name in ("again", "alone")))


@pytest.mark.parametrize("targets", [["down_proj"], ["q_proj", "up_proj"], r".*(q_proj|down_proj).*", "all-linear"])
def test_peft_finds_no_target_in_the_drafter(targets):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(convert(freeze_backbone=True), peft.LoraConfig(target_modules=targets))
    assert {name.split(".")[0] for name in model.targeted_module_names} == {"backbone"}


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("form", ["alone", "int8", "checkpoint"])
def test_a_drafter_that_is_not_finite_is_refused(tmp_path, form, value):
    model = convert(freeze_backbone=True)
    model.save_pretrained(tmp_path) if form == "checkpoint" else model.save_drafter(tmp_path, int8=form == "int8")
    (path,) = tmp_path.glob("*.safetensors")
    tensors = copy.deepcopy(load_file(path))
    next(tensor for name, tensor in tensors.items() if "head.out" in name and tensor.is_floating_point())[0, 0] = value
    save_file(tensors, path, metadata={"format": "pt"})
    with pytest.raises(ValueError, match=r"head\.out holds values that are not finite"):
        TiDARForCausalLM.from_backbone(model.backbone, drafter=tmp_path)
    if form == "checkpoint":
        # The backbone in it is still good, so it opens.
        with pytest.warns(UserWarning, match=r"cannot guess: head\.out"):
            loaded, prompt = AutoModel.from_pretrained(tmp_path), noise(1, 4)
        assert torch.equal(*(either.generate(prompt, max_new_tokens=9) for either in (loaded, model.backbone)))


def test_a_reader_without_a_backbone_gets_the_present_names():
    saved, model = find_drafter(HERE / "drafter").read(), untrained()
    whole = AutoModel.from_pretrained(HERE / "llama")
    torch.testing.assert_close(saved.named_weights(), dict(whole.drafter.state_dict()))
    assert [layers_of(name) for name, _ in model.drafter.updates.named_parameters()][::2] == [
        list(group) for group in model.drafter.updates.groups
    ]
