"""A run ends with what was asked for, or with a message and a failing status. It resumes whatever a crash left."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock, call

import datasets
import pytest
import torch
from huggingface_hub import HfApi
from tiny import make_tokenizer, text
from transformers import AutoModel, AutoTokenizer, PreTrainedModel, Trainer

from modeling_tidar.checkpoints import publishing
from modeling_tidar.cli import main

RECIPE = """
model: {backbone: stock, block_size: 4, freeze_backbone: true, drafter_rank: 2, num_anchors: 3}
data: {source: rows.jsonl, max_length: 40, max_new_tokens: 6}
training:
  output_dir: run
  per_device_train_batch_size: 2
  train_sampling_strategy: group_by_length
  max_steps: 9
  save_steps: 1
  learning_rate: 0.01
  use_cpu: true
"""


@pytest.fixture(autouse=True)
def folder(guesser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guesser.to_backbone().save_pretrained("stock")
    make_tokenizer().save_pretrained("stock")
    texts = [make_tokenizer().decode(text(1, 6)[0].clamp(min=4)) for _ in range(8)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"prompt": t, "completion": t}) + "\n" for t in texts))
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return tmp_path


def train(*overrides):
    return main(["train", "recipe.yaml", *overrides])


def stopped_after(step, folder):
    """Trains to the end in "whole", and leaves in "run" what a kill after this step would have."""
    assert train("training.output_dir=whole") == 0
    (folder / "run").mkdir()
    shutil.copy("whole/recipe.json", "run")
    for kept in range(max(1, step - 1), step + 1):
        shutil.copytree(f"whole/checkpoint-{kept}", f"run/checkpoint-{kept}")


def assert_resumes():
    assert train() == 0
    weights = (AutoModel.from_pretrained(name).state_dict() for name in ("run", "whole"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("step", [2, 4, 6, 9])
def test_a_run_resumes_in_any_epoch_to_the_same_weights(folder, step):
    stopped_after(step, folder)
    assert_resumes()
    assert json.loads((folder / "run/trainer_state.json").read_text())["global_step"] == 9


def test_a_run_resumes_from_just_before_an_evaluation(folder):
    (folder / "recipe.yaml").write_text(RECIPE.replace("data: {", "data: {eval_rows: 2, ") + "  eval_strategy: epoch")
    stopped_after(3, folder)
    assert_resumes()


@pytest.mark.parametrize(
    ("name", "is_cut"),
    [("model.safetensors", True), ("optimizer.pt", True), ("trainer_state.json", True), ("scheduler.pt", False)],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(folder, capsys, name, is_cut):
    stopped_after(6, folder)
    path = folder / "run/checkpoint-6" / name
    path.write_bytes(path.read_bytes()[:-30]) if is_cut else path.unlink()
    assert_resumes()
    err = capsys.readouterr().err
    assert f"Passing over run/checkpoint-6: {name} is " in err
    assert "Resuming from run/checkpoint-5" in err


def test_half_written_records_do_not_block_a_run(folder, capsys):
    stopped_after(6, folder)
    for name in ("recipe.json", "train_results.json"):
        (folder / "run" / name).write_text('{"model.backbone": ')
    assert_resumes()
    assert "recipe.json is damaged" in capsys.readouterr().err
    assert (folder / "run/recipe.json").read_text() == (folder / "whole/recipe.json").read_text()


def test_a_run_from_before_a_key_existed_resumes(folder, capsys):
    stopped_after(6, folder)
    record = json.loads((folder / "run/recipe.json").read_text())
    del record["data.answers"], record["digest"]
    (folder / "run/recipe.json").write_text(json.dumps(record))
    assert train("data.answers=own") == 1
    assert "data.answers='logged', not 'own'" in capsys.readouterr().err
    assert_resumes()


@pytest.mark.parametrize("streaming", ["false", "true"])
@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_a_run_resumes_only_on_the_rows_that_it_began_with(folder, capsys, ending, streaming):
    def save(split, rows):
        (dataset.select(rows).to_json if ending == "jsonl" else dataset.select(rows).to_parquet)(
            f"data/{split}.{ending}"
        )

    dataset = datasets.Dataset.from_json("rows.jsonl")
    settings = ["data.source=data", f"data.streaming={streaming}", "data.eval_rows=1", "training.max_steps=2"]
    settings.append("training.train_sampling_strategy=random")
    save("train", [0, 1, 2, 3, 4])
    assert train(*settings) == 0
    (folder / "run/train_results.json").unlink()
    elsewhere = ["training.output_dir=other", "training.resume_from_checkpoint=run/checkpoint-1"]
    for rows, more in (([0, 1, 2, 4, 3], []), ([7, 1, 2, 3, 4], elsewhere)):
        save("train", rows)
        assert train(*settings, *more) == 1
        assert "run holds a run whose data has changed" in capsys.readouterr().err
    assert train(*settings, *elsewhere, "training.ignore_data_skip=true") == 0
    save("train", [0, 1, 2, 3, 4])
    save("test", [5])
    assert train(*settings) == 0


def test_a_folder_that_was_recorded_without_a_digest_resumes(folder):
    (folder / "data").mkdir()
    shutil.move("rows.jsonl", "data")
    (folder / "recipe.yaml").write_text(RECIPE.replace("rows.jsonl", "data"))
    stopped_after(8, folder)
    record = json.loads((folder / "run/recipe.json").read_text())
    assert record.pop("digest")
    (folder / "run/recipe.json").write_text(json.dumps(record))
    assert_resumes()


@pytest.fixture
def uploads(monkeypatch):
    """The files of each upload, by name. Nothing leaves the process."""
    uploads = []

    def upload_folder(api, *, repo_id, folder_path, commit_message, revision, **_):
        assert (repo_id, revision, api.token) == ("me/run", "trial", "secret-token")
        uploads.append({path.name: path.read_bytes() for path in Path(folder_path).rglob("*") if path.is_file()})

    monkeypatch.setattr(HfApi, "create_repo", Mock(return_value=Mock(repo_id="me/run")))
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr(HfApi, "create_branch", Mock())
    monkeypatch.setattr(publishing, "find_file", Mock(return_value=None))
    return uploads


PUSH = [f"training.{setting}" for setting in ("push_to_hub=true", "hub_revision=trial", "hub_token=secret-token")]


@pytest.mark.parametrize("strategy", ["end", "every_save", "checkpoint", "all_checkpoints"])
def test_a_push_holds_the_model_its_tokenizer_and_its_card_and_nothing_else(folder, uploads, strategy):
    (folder / "patients.jsonl").write_text('{"prompt": "a b"}\n{"prompt": "c d"}')
    paths = [f"data.source={folder}/patients.jsonl", f"model.backbone={folder}/stock"]
    settings = [f"hub_strategy={strategy}", "hub_always_push=true", "hub_private_repo=true", "max_steps=2"]
    assert train(*paths, *PUSH, *(f"training.{setting}" for setting in settings)) == 0
    assert HfApi.create_repo.call_args_list[0] == call("run", private=True, exist_ok=True)
    assert len(uploads) == (1 if strategy == "end" else 3)
    model = {"config.json", "generation_config.json", "model.safetensors", "README.md"}
    tokenizer = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    for files in uploads:
        assert {name for name in files if not name.endswith(".py")} == model | tokenizer
        assert not [
            name for name in files for word in (folder.name, "patients", "secret-token") if word.encode() in files[name]
        ]
    (folder / "hub").mkdir()
    for name, content in uploads[-1].items():
        (folder / "hub" / name).write_bytes(content)
    torch.testing.assert_close(*(AutoModel.from_pretrained(name).state_dict() for name in ("run", "hub")))
    assert AutoTokenizer.from_pretrained("hub")("a")["input_ids"] == [4]
    assert uploads[-1]["modeling_tidar_standalone.py"] == (folder / "run/modeling_tidar_standalone.py").read_bytes()
    assert "TiDAR" in uploads[-1]["README.md"].decode()


def test_the_same_command_tries_a_failed_push_again(folder, uploads, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(HfApi, "upload_folder", Mock(side_effect=ConnectionError("The Hub is down.")))
        assert train(*PUSH, "training.max_steps=1") == 1
    trained = (folder / "run/model.safetensors").read_bytes()
    assert train(*PUSH, "training.max_steps=1") == 0
    assert uploads[-1]["model.safetensors"] == trained


def test_a_kill_while_the_model_is_saved_leaves_no_part_of_it(folder, monkeypatch):
    def save_and_die(model, place, *args, original=PreTrainedModel.save_pretrained, **kwargs):
        original(model, place, *args, **kwargs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(PreTrainedModel, "save_pretrained", save_and_die)
        assert train("training.save_strategy=no") == 130
    assert {path.name for path in (folder / "run").iterdir()} == {"recipe.json", "trainer_state.json"}
    assert train("training.save_strategy=no") == 0
    assert all(path.is_file() for path in (folder / "run").iterdir())


@pytest.mark.parametrize("settings", [["training.max_steps=1"], ["training.save_strategy=no"], []])
def test_a_diverged_run_fails_and_saves_nothing(folder, capsys, settings):
    assert train("model.freeze_backbone=false", "training.learning_rate=1e30", *settings) == 1
    assert " is not finite at step " in capsys.readouterr().err
    assert not list((folder / "run").rglob("*.safetensors"))


def test_a_diverged_run_keeps_its_last_good_checkpoint(folder, capsys, monkeypatch):
    def spoiling(trainer, model, *args, original=Trainer.training_step):
        loss = original(trainer, model, *args)
        if trainer.state.global_step == 3:
            model.drafter.head.out.grad.fill_(torch.nan)
        return loss

    monkeypatch.setattr(Trainer, "training_step", spoiling)
    assert train("training.save_total_limit=1") == 1
    assert "not finite at step 4, so the run has stopped. The last good checkpoint is run/checkpoint-3" in (
        capsys.readouterr().err
    )
    assert all(weight.isfinite().all() for weight in AutoModel.from_pretrained("run/checkpoint-3").parameters())
    assert not (folder / "run/model.safetensors").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["training.max_steps=0"], "max_steps=0 asks for no steps"),
        (["training.max_steps=-1", "training.num_train_epochs=-1"], "num_train_epochs=-1 asks for no steps"),
        (["training.max_steps=-1", "training.num_train_epochs=0"], "num_train_epochs=0 asks for no steps"),
        (["training.dataloader_drop_last=true", "training.per_device_train_batch_size=9"], "drop_last asks for 9"),
        (["data.streaming=true", "data.eval_rows=8"], "gives 8 rows, and data.eval_rows holds out 8"),
        (["data.streaming=true", "data.max_length=4"], "longer than data.max_length=4: 8"),
    ],
)
def test_a_run_of_no_steps_is_refused(folder, capsys, settings, message):
    assert train(*settings) == 1
    assert message in capsys.readouterr().err
    assert not (folder / "run").exists()


@pytest.mark.parametrize("again", ["data: {max_length: 9}", "  max_steps: 1"])
def test_a_key_given_twice_is_refused(folder, capsys, again):
    (folder / "recipe.yaml").write_text(RECIPE + again)
    assert train() == 1
    assert "is given twice, on lines" in capsys.readouterr().err


def test_no_is_a_strategy(folder):
    (folder / "recipe.yaml").write_text(RECIPE + "  save_strategy: no\n  eval_strategy: No\n  bf16: no")
    assert train() == 0
    assert not list((folder / "run").glob("checkpoint-*"))


@pytest.mark.parametrize("answers", ["logged", "own"])
def test_the_backbone_answers_open_questions_and_may_rewrite_the_rest(guesser, folder, capsys, monkeypatch, answers):
    turns = [{"role": role, "content": text} for role, text in [("user", "a"), ("assistant", "t t"), ("user", "b")]]
    (folder / "rows.jsonl").write_text(json.dumps({"messages": turns}))
    trained = []
    monkeypatch.setattr(
        Trainer,
        "train",
        lambda self, fit=Trainer.train, **kwargs: trained.extend(self.train_dataset) or fit(self, **kwargs),
    )
    assert train(f"data.answers={answers}", "training.max_steps=1") == 0
    first, second = [3, 4, 1, 3], [3, 4, 1, 3, 23, 23, 1, 3, 5, 1, 3]
    stock = [guesser.backbone.generate(torch.tensor([ids]), max_new_tokens=6)[0].tolist() for ids in (first, second)]
    assert [row["input_ids"] for row in trained] == (stock if answers == "own" else stock[1:])
    assert trained[-1]["labels"][4:] == ([-100] * 3 if answers == "own" else [23, 23, 1]) + [-100] * 4 + stock[1][11:]
    assert ("data.answers=own" in capsys.readouterr().err) == (answers == "logged")
