"""`tidar train` on two processes, against one, and after being killed."""

import inspect
import json
import signal

import pytest
import torch
from processes import run_on_two_processes, run_python
from tiny import convert, make_tokenizer, rows, stock_model, text, trainer
from transformers import Trainer

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.cli import main

COMMON = ["data.source=rows.jsonl", "data.streaming=false", "data.max_length=40", "model.loss_chunk_size=8"]
COMMON += [f"training.{setting}" for setting in ("max_steps=4", "save_steps=2", "use_cpu=true", "bf16=false")]
COMMON += ["training.warmup_steps=0", "training.learning_rate=0.01", "training.adam_epsilon=0.001"]
# Each case's recipe and settings. The GPT-2 backbone is left out: its grid shifts at random, by process.
CASES = {
    "ddp": ["qwen2.5-1.5b", "model.backbone=tied"],
    "ddp-frozen": ["qwen2.5-1.5b", "model.backbone=tied", "model.freeze_backbone=true"],
    "fsdp-tied": ["qwen3-8b-fsdp", "model.backbone=tied"],
    "fsdp-untied": ["qwen3-8b-fsdp", "model.backbone=untied", "model.drafter_rank=4"],
    "fsdp-frozen": [
        "qwen3-8b-fsdp",
        "model.backbone=tied",
        "model.freeze_backbone=true",
        "training.gradient_checkpointing=false",
    ],
}
RUN_ALL = """
import json, os, shutil, sys, torch
from processes import choose_fsdp_on_a_cpu
from modeling_tidar.cli import main
from transformers import AutoModel, DataCollatorForSeq2Seq, AutoTokenizer, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

if os.path.exists("on-load.json"):
    model = AutoModel.from_pretrained("start", distributed_config=DistributedConfig(fsdp_size=2))
    assert all(hasattr(weight, "to_local") for weight in model.parameters())
    settings, data = json.load(open("on-load.json"))
    args = TrainingArguments("on-load", per_device_train_batch_size=4, **settings)
    trainer = Trainer(model, args, DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained("tied")), data)
    trainer.train()
    trainer.save_model()

choose_fsdp_on_a_cpu()
for command in json.loads(sys.argv[1]):
    if "resumed" in command[-1]:
        if os.environ["RANK"] == "0":
            shutil.copytree("fsdp-tied", "resumed", ignore=shutil.ignore_patterns("checkpoint-4", "train_results.json"))
        torch.distributed.barrier()
    main(["--traceback", *command])
    torch.distributed.barrier()
"""
# In Transformers 5.17, Trainer wraps any model that was sharded as it loaded in DDP, and fails.
TRAINS_ON_LOAD = "is_distributed_loading_by_transformers" in inspect.getsource(Trainer.__init__)
ON_LOAD = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "use_cpu": True, "save_strategy": "no"}
DIE_IN_MID_SAVE = """
import os, signal, sys, torch
from modeling_tidar.cli import main
save = torch.save
def die(value, path):
    save(value, path)
    if str(path).endswith(os.path.join("checkpoint-4", "optimizer.pt")):
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = die
main(sys.argv[1:])
"""


def command(case, size, accumulation, output):
    batch = [f"training.per_device_train_batch_size={size}", f"training.gradient_accumulation_steps={accumulation}"]
    return ["train", *CASES[case], *COMMON, "model.block_size=4", *batch, f"training.output_dir={output}"]


def weights(folder):
    return dict(TiDARForCausalLM.from_pretrained(folder).named_parameters())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    torch.manual_seed(0)
    for name in ("tied", "untied"):
        stock_model(tie_word_embeddings=name == "tied").save_pretrained(folder / name)
        make_tokenizer().save_pretrained(folder / name)
    texts = [make_tokenizer().decode(text(1, length)[0].clamp(min=4)) for length in (5, 30, 2, 12, 3, 20, 8, 1)]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": "a", "completion": t}) + "\n" for t in texts))
    convert(drafter_rank=4).save_pretrained(folder / "start")
    if TRAINS_ON_LOAD:
        (folder / "on-load.json").write_text(json.dumps([ON_LOAD, rows()]))
    commands = [command(case, 2, 2, case) for case in CASES] + [command("fsdp-tied", 2, 2, "resumed")]
    (folder / "run_all.py").write_text(RUN_ALL)
    run_on_two_processes("run_all.py", json.dumps(commands), folder=folder)
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.mark.parametrize("case", CASES)
def test_two_processes_make_the_update_of_one(folder, case):
    assert main([*command(case, 8, 1, f"one-{case}"), "training.fsdp=false"]) == 0
    torch.testing.assert_close(weights(folder / case), weights(folder / f"one-{case}"))
    halfway = weights(folder / case / "checkpoint-2")
    assert not torch.equal(*(state["drafter.mask_embeddings.weight"] for state in (halfway, weights(folder / case))))
    config = json.loads((folder / case / "config.json").read_text())
    assert config["architectures"] == ["TiDARForCausalLM"]
    assert (folder / case / "modeling_tidar_standalone.py").exists()
    assert (folder / case / "checkpoint-2/pytorch_model_fsdp.bin").exists() == case.startswith("fsdp")


@pytest.mark.skipif(not TRAINS_ON_LOAD, reason="this Trainer cannot train a model that was sharded as it loaded")
def test_a_model_sharded_as_it_loads_makes_the_update_of_one_process(folder):
    model = TiDARForCausalLM.from_pretrained("start")
    settings, data = json.loads((folder / "on-load.json").read_text())
    trainer(model, "one-on-load", data, **settings).train()
    torch.testing.assert_close(TiDARForCausalLM.from_pretrained("on-load").state_dict(), model.state_dict())


def test_a_sharded_run_resumes_to_the_same_weights(folder):
    torch.testing.assert_close(weights(folder / "resumed"), weights(folder / "fsdp-tied"))


def test_a_run_killed_in_mid_save_resumes_from_its_last_whole_checkpoint(folder):
    run_python("-c", DIE_IN_MID_SAVE, *command("ddp", 3, 1, "killed"), folder=folder, status=-signal.SIGKILL)
    assert (folder / "killed/checkpoint-4/optimizer.pt").stat().st_size == 100
    for output in ("killed", "whole"):
        assert main(command("ddp", 3, 1, output)) == 0
    torch.testing.assert_close(weights(folder / "killed"), weights(folder / "whole"), rtol=0, atol=0)
