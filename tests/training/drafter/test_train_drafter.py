"""`tidar train-drafter`, on a tiny backbone, and the optimizer that it uses."""

import itertools
import json
import re
import shlex
import types
from unittest.mock import Mock

import pytest
import torch
from chat_formats import chat_tokenizer
from processes import run_on_two_processes
from tiny import convert, make_tokenizer, stock_model, text
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.cli import main, train_drafter
from modeling_tidar.model.outputs import loss_output
from modeling_tidar.training.drafter import mask_job, step_time
from modeling_tidar.training.drafter import plan as drafter_plan
from modeling_tidar.training.drafter.prompt_writer import PromptWriter
from modeling_tidar.training.muon import Muon


@pytest.fixture(autouse=True)
def folder(guesser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stock = guesser.to_backbone()
    stock.config.max_position_embeddings = 48
    stock.lm_head.weight.data /= 2  # Its greedy answers stay, and the prompts that it samples seldom repeat.
    stock.save_pretrained("stock")
    make_tokenizer().save_pretrained("stock")
    prompts = [make_tokenizer().decode(ids.clamp(min=4)) for ids in text(20, 5)]
    (tmp_path / "prompts.csv").write_text("\n".join(["prompt", *prompts]))
    return tmp_path


@pytest.fixture
def clock(monkeypatch):
    """Lets a row take half a second to write and half a second to train on, and nothing else any time."""
    now = [0.0]

    def taking(original, count):
        def timed(*args, **kwargs):
            now[0] += 0.5 * count(*args, **kwargs)
            return original(*args, **kwargs)

        return timed

    for module in (train_drafter, drafter_plan, mask_job, step_time):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(mask_job, "answer", taking(mask_job.answer, lambda model, prompts, *_: len(prompts)))
    monkeypatch.setattr(
        "modeling_tidar.modeling_tidar.loss_output", taking(loss_output, lambda scores, *_: len(scores.labelled))
    )
    return now


def answers_in(folder):
    return [json.loads(line) for line in (folder / "run/answers.jsonl").read_text().splitlines()]


def test_a_drafter_is_made_from_nothing_in_the_time_given(folder, clock, capsys):
    assert main(["train-drafter", "stock", "--minutes", "3"]) == 0
    assert 0.8 * 180 < clock[0] < 180
    out, model = capsys.readouterr().out, AutoModelForCausalLM.from_pretrained("stock-drafter")
    in_all, alone = re.search(r"held-out prompts?: ([\d.]+) tokens a forward, and ([\d.]+) from", out).groups()
    assert float(in_all) >= 1 and float(alone) > 1.5
    assert re.search(r"[\d.]+x the speed without guesses", out)
    for row in answers_in(folder / "stock-drafter")[:3]:
        expected = model.backbone.generate(torch.tensor([row["prompt_ids"]]), max_new_tokens=24)
        assert len(row["answer_ids"]) == 24
        assert row["prompt_ids"] + row["answer_ids"] == expected[0].tolist()
    assert main([*shlex.split(out.splitlines()[-1])[2:], "--max-new-tokens", "5"]) == 0
    assert not list(folder.glob("stock-drafter/**/model.safetensors"))
    assert main(["train-drafter", "stock", "--minutes", "3"]) == 1
    assert "finished drafter" in capsys.readouterr().err


def test_a_job_resumes_with_the_steps_that_it_had_planned(folder, clock, monkeypatch, capsys):
    command = ["train-drafter", "stock", "--minutes", "2", "--prompts", "prompts.csv", "--output"]
    assert main([*command, "whole"]) == 0
    lines = (folder / "prompts.csv").read_text().splitlines()[1:]
    given = {tuple(make_tokenizer()(f": {line} <end> :")["input_ids"]) for line in lines}
    trained = [tuple(row["prompt_ids"]) for row in answers_in(folder / "whole")]
    assert len(given - set(trained)) == len(given) // 5
    assert len(trained) > len(given)

    def stopping(owner, name, fatal):
        calls, original = itertools.count(1), getattr(owner, name)

        def call(*args, **kwargs):
            if next(calls) == fatal:
                raise KeyboardInterrupt
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, call)

    stopping(Trainer, "training_step", 20)
    assert main([*command, "stopped"]) == 130
    plan = (folder / "stopped/run/plan.json").read_text()
    assert main([*command, "stopped", "--minutes", "9"]) == 1
    assert "--minutes 2.0, not 9.0" in capsys.readouterr().err
    assert main([*command, "stopped"]) == 0
    assert (folder / "stopped/run/plan.json").read_text() == plan
    assert (folder / "stopped/drafter.safetensors").read_bytes() == (folder / "whole/drafter.safetensors").read_bytes()

    stopping(mask_job, "answer", 3)
    clock[0] = 0
    assert (main([*command, "early"]), main([*command, "early"])) == (130, 0)
    assert clock[0] < 120
    assert [tuple(row["prompt_ids"]) for row in answers_in(folder / "early")][:16] == trained[:16]


def test_a_job_does_not_resume_on_a_folder_of_other_prompts(folder, clock, monkeypatch, capsys):
    (folder / "data").mkdir()
    prompts = (folder / "prompts.csv").rename(folder / "data/prompts.csv")
    command = ["train-drafter", "stock", "--minutes", "1", "--prompts", "data"]
    monkeypatch.setattr(mask_job, "answer", Mock(side_effect=KeyboardInterrupt))
    assert (main(command), main(command)) == (130, 130)
    prompts.write_text("prompt\na b")
    assert main(command) == 1
    assert "holds a job with prompts whose hash is" in capsys.readouterr().err


@pytest.mark.parametrize("names", [["relative", "--drafter", "earlier"], ["earlier"]])
def test_a_job_goes_on_from_a_drafter(folder, clock, names):
    earlier = TiDARForCausalLM.from_backbone("stock", freeze_backbone=True, block_size=3, drafter_rank=2)
    earlier.drafter.mask_embeddings.weight.data += 5
    earlier.save_drafter("earlier")
    stock_model(max_position_embeddings=48).save_pretrained("relative")
    make_tokenizer().save_pretrained("relative")
    assert main(["train-drafter", *names, "--minutes", "1", "--output", "later", "--int8"]) == 0
    later = AutoModelForCausalLM.from_pretrained("later")
    assert (later.config.block_size, later.config.drafter_rank, later.config.head_reach) == (3, 2, 2)
    assert later.backbone.name_or_path == str(folder / ("relative" if len(names) > 1 else "stock"))
    assert 0 < (later.drafter.mask_embeddings.weight - earlier.drafter.mask_embeddings.weight).abs().max() < 1


def test_a_job_that_goes_on_from_another_gets_new_rows(folder, clock):
    assert main(["train-drafter", "stock", "--minutes", "1", "--output", "first"]) == 0
    assert main(["train-drafter", "first", "--minutes", "1", "--output", "second"]) == 0
    first, second = ({tuple(row["prompt_ids"]) for row in answers_in(folder / name)} for name in ("first", "second"))
    assert len(first & second) < len(second) * 0.7  # A model this small repeats some prompts whatever the seed.


def test_two_processes_share_a_job(folder):
    out = run_on_two_processes("-m", "modeling_tidar", "train-drafter", "stock", "--minutes", "0.15", folder=folder)
    assert out.count("Next: tidar generate") == 1
    prompts = [tuple(row["prompt_ids"]) for row in answers_in(folder / "stock-drafter")]
    assert len(set(prompts)) == len(prompts) > 8
    assert AutoModelForCausalLM.from_pretrained("stock-drafter").drafter.head.out.any()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["stock", "--minutes", "0"], "--minutes must be"),
        (["./missing"], "No such folder"),
        (["stock", "--prompts", "missing.csv"], "No such file"),
        (["stock", "--prompts", "long.txt"], "gives no prompts"),
        (["stock", "--output", "stock"], "not from `tidar train-drafter`"),
        (["stock", "--drafter", "bundled"], "made for another backbone"),
        (["stock", "--drafter-revision", "v1"], "drafter_revision needs"),
        (["whole"], "is a TiDAR checkpoint"),
    ],
)
def test_bad_input_gets_a_message_before_any_work(folder, capsys, flags, message):
    convert().save_pretrained("whole")
    (folder / "long.txt").write_text("a " * 40)
    assert main(["train-drafter", *flags]) == 1
    assert message in capsys.readouterr().err
    assert not list(folder.glob("*-drafter"))


@pytest.mark.parametrize("family", [None, "mistral", "qwen3"])
def test_a_model_writes_different_prompts_that_end_with_the_users_turn(family):
    tokenizer = chat_tokenizer(family)
    writer = PromptWriter(TiDARForCausalLM.from_backbone(stock_model(vocab_size=len(tokenizer))), tokenizer, 30)
    prompts = writer.write(12, seed=1)
    assert len(set(prompts)) == 12
    assert writer.write(12, seed=1) == prompts != writer.write(12, seed=2)
    assert (
        tokenizer.convert_ids_to_tokens(sorted(writer.stops))
        == {None: ["</s>"], "mistral": ["</s>", "<body>"], "qwen3": ["</s>", "<eot>"]}[family]
    )


def test_muon_moves_weights_as_pytorchs_optimizers_do(folder):
    models = [TiDARForCausalLM.from_backbone("stock", freeze_backbone=True) for _ in range(2)]
    models[1].load_state_dict(before := {name: weight.clone() for name, weight in models[0].state_dict().items()})
    table, *matrices = models[1].drafter.parameters()
    optimizers = [
        Muon(models[0], TrainingArguments("run", learning_rate=0.01, weight_decay=0.1, use_cpu=True)),
        torch.optim.Muon(matrices, 0.01, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([table], 0.01, weight_decay=0),
    ]
    for _ in range(3):
        for ours, theirs in zip(*(model.drafter.parameters() for model in models), strict=True):
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for name, ours in models[0].drafter.state_dict().items():
        theirs = models[1].drafter.state_dict()[name]
        assert (ours - theirs).norm() < 0.05 * (theirs - before[f"drafter.{name}"]).norm()
