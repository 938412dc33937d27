"""The `tidar` command, on a tiny backbone and files made here."""

import json
import re

import pytest
import torch
from tiny import make_tokenizer, stock_model
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, Trainer

from modeling_tidar.cli import main
from modeling_tidar.training import answers
from modeling_tidar.training.recipe import read_recipe, shipped_recipes

PROMPTS = ["a b c", "d e", "f g h i", "j", "k l m", "n o"]
QUICK = ["training.max_steps=4", "training.save_steps=2", "training.logging_steps=2", "training.use_cpu=true"]


@pytest.fixture(autouse=True)
def folder(guesser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in (("stock", guesser.to_backbone()), ("tidar", guesser)):
        model.save_pretrained(name)
        make_tokenizer().save_pretrained(name)
    rows = [{"prompt": prompt, "category": "xy"[i % 2]} for i, prompt in enumerate(PROMPTS)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path


def train_drafter(*overrides):
    settings = ["model.backbone=stock", "model.dtype=float32", "data.source=prompts.jsonl", "data.max_length=40"]
    settings += ["data.max_new_tokens=12", "data.answer_batch_size=2", "training.output_dir=run"]
    return main(["train", "smollm2-drafter", *settings, *QUICK, *overrides])


def test_a_drafter_trains_on_the_backbones_own_answers(guesser, folder, capsys):
    assert train_drafter("data.eval_rows=1") == 0
    log = json.loads((folder / "run/trainer_state.json").read_text())["log_history"]
    assert log[0]["loss"] == pytest.approx((log[0]["ar_loss"] + log[0]["diffusion_loss"]) / 2, rel=0.05)
    assert log[-1]["eval_loss"] == pytest.approx((log[-1]["eval_ar_loss"] + log[-1]["eval_diffusion_loss"]) / 2)
    assert "diffusion_loss" in capsys.readouterr().out
    for row in map(json.loads, (folder / "run/answers.jsonl").read_text().splitlines()):
        expected = guesser.backbone.generate(torch.tensor([row["prompt_ids"]]), max_new_tokens=12)
        assert row["prompt_ids"] + row["answer_ids"] == expected[0].tolist()
    torch.testing.assert_close(AutoModel.from_pretrained("run").backbone.state_dict(), guesser.backbone.state_dict())
    assert AutoTokenizer.from_pretrained("run")("a b")["input_ids"] == [4, 5]
    assert main(["export", "run", "drafter", "--drafter", "--int8"]) == 0
    assert main(["generate", "a b", "--model", "stock", "--drafter", "drafter", "--max-new-tokens", "5"]) == 0

    saved = (folder / "run/model.safetensors").read_bytes()
    assert train_drafter() == 1
    assert "finished run" in capsys.readouterr().err
    assert (folder / "run/model.safetensors").read_bytes() == saved


def test_interrupted_answers_and_training_resume_to_the_same_weights(folder, monkeypatch, capsys):
    assert train_drafter("training.output_dir=whole") == 0
    calls = {"answer": 0, "training_step": 0}
    for owner, name, fatal in ((answers, "answer", 2), (Trainer, "training_step", 4)):

        def interrupting(*args, name=name, fatal=fatal, original=getattr(owner, name), **kwargs):  # noqa: B008
            calls[name] += 1
            if calls[name] == fatal:
                raise KeyboardInterrupt
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, interrupting)
    assert train_drafter() == 130
    with (folder / "run/answers.jsonl").open("a") as file:
        file.write('{"prompt_ids": [3,')
    assert train_drafter() == 130
    (folder / "run/checkpoint-3").mkdir()  # As a kill in mid-save leaves it.
    assert train_drafter("model.alpha=2") == 1
    assert "model.alpha=None, not 2" in capsys.readouterr().err
    (folder / "other").mkdir()
    (folder / "other/prompts.jsonl").write_text('{"prompt": "a"}')
    assert train_drafter("data.source=other/prompts.jsonl") == 1
    assert "data.source" in capsys.readouterr().err
    (folder / "prompts.jsonl").rename(folder / "moved.jsonl")
    assert train_drafter("data.source=moved.jsonl") == 0
    assert calls == {"answer": 3 + 1, "training_step": 4 + 2}
    torch.testing.assert_close(*(AutoModel.from_pretrained(name).state_dict() for name in ("run", "whole")))


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_the_small_model_trains_from_scratch_on_a_text_file(folder, streaming):
    (folder / "corpus.txt").write_text("a b c d e f g h\n" * 40)
    settings = ["model.tokenizer=stock", "model.d_model=16", "data.source=corpus.txt", "data.max_length=32"]
    assert main(["train", "small", *settings, f"data.streaming={streaming}", *QUICK]) == 0
    config = AutoModel.from_pretrained("runs/small").config
    assert (config.hidden_size, config.vocab_size, config.text_config.eos_token_id) == (16, 24, 1)


def test_the_papers_recipe_runs_on_a_tiny_backbone(folder):
    (folder / "corpus.jsonl").write_text('{"text": "a b c d e f g h"}\n' * 40)
    settings = ["model.backbone=stock", "data.source=corpus.jsonl", "data.max_length=32"]
    assert main(["train", "qwen2.5-1.5b", *settings, "training.gradient_accumulation_steps=2", *QUICK]) == 0
    assert AutoModel.from_pretrained("runs/qwen2.5-1.5b").config.block_size == 16


@pytest.mark.parametrize("name", shipped_recipes())
def test_overrides_are_typed(name):
    recipe = read_recipe(name, ["data.source=2024", "training.learning_rate=1e-5", "training.save_strategy=no"])
    assert (recipe.data.source, recipe.training["learning_rate"], recipe.training["save_strategy"]) == (
        "2024",
        1e-5,
        "no",
    )


@pytest.mark.parametrize("flags", [[], ["--show-drafts"]])
def test_generate_prints_the_stock_answer_and_its_speed(guesser, capsys, flags):
    assert main(["generate", "a b c", "--raw", "--model", "tidar", "--max-new-tokens", "20", *flags]) == 0
    out, err = capsys.readouterr()
    expected = guesser.backbone.generate(torch.tensor([[4, 5, 6]]), max_new_tokens=20, eos_token_id=1)[0]
    whole = make_tokenizer().decode(expected, skip_special_tokens=True)
    assert "a b c" + re.sub(r"\033\[\d+m", "", out).splitlines()[0] == whole
    assert re.search(
        rf"{len(expected) - 3} tokens, [\d.]+ tokens a forward, [\d.]+ tokens a second, native runner\n$", err
    )
    assert "Not using" not in err


def test_generate_takes_quantized_weights(capsys):
    assert main(["generate", "a b c", "--raw", "--model", "tidar", "--max-new-tokens", "20", "--weights", "int4"]) == 0
    model = AutoModel.from_pretrained("tidar").optimize_for_generation(weights="int4")
    expected = model.generate(torch.tensor([[4, 5, 6]]), max_new_tokens=20, eos_token_id=1)[0]
    assert "a b c" + capsys.readouterr().out == make_tokenizer().decode(expected, skip_special_tokens=True) + "\n"


def test_generate_says_why_its_runner_is_not_native(capsys):
    stock_model("opt").save_pretrained("opt")
    make_tokenizer().save_pretrained("opt")
    command = ["generate", "a b c", "--model", "opt", "--max-new-tokens", "3", "--drafting", "off"]
    assert main(command) == 0
    err = capsys.readouterr().err
    assert err.count("Not using the native runner: ") == 1
    assert err.endswith(", plain runner\n")
    assert main([*command, "--weights", "int8"]) == 1


def test_export_writes_the_stock_model(guesser):
    assert main(["export", "tidar", "exported"]) == 0
    stock = AutoModelForCausalLM.from_pretrained("exported")
    assert type(stock) is type(guesser.backbone)
    torch.testing.assert_close(stock.state_dict(), guesser.backbone.state_dict())
    assert AutoTokenizer.from_pretrained("exported").chat_template


def test_export_for_vllm_splits_a_fine_tuned_checkpoint_into_a_stock_model_and_its_drafter(guesser):
    assert main(["export", "tidar", "exported", "--vllm"]) == 0
    assert type(AutoModelForCausalLM.from_pretrained("exported")) is type(guesser.backbone)
    torch.testing.assert_close(AutoModel.from_pretrained("exported/drafter").state_dict(), guesser.state_dict())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.block_size=300", "block_size .* got 300"),
        ("model.alpha=.nan", "alpha .* got nan"),
        ("training.learning_rat=1", "Unknown recipe key training.learning_rat. Did you mean training.learning_rate"),
        ("training.learning_rate=fast", "training.learning_rate .* 'fast'"),
        ("model.num_hidden_layers=1", "num_hidden_layers=1 was given beside a backbone"),
        ("model.drafter_rank=1000000", "drafter_rank .* got 1000000"),
        ("model.backbone=.", r"has no config\.json"),
        ("model.dtype=bf16", "model.dtype .* 'bf16'"),
        ("training.gradient_accumulation_steps=0", "gradient_accumulation_steps .* got 0"),
        ("training.output_dir=~/stock", "not from `tidar train`"),
        ("steps=1", "An override looks like"),
        ("data.source=missing.csv", "No such file: missing.csv"),
        ("data.prompt_column=question", r"no column 'question'. Its columns are \['prompt', 'category'\]"),
        ("data.max_length=500", "500 is longer than the model's 160 positions"),
        ("training.output_dir=stock", "not from `tidar train`"),
    ],
)
def test_bad_training_input_gets_a_message_before_any_work(folder, capsys, override, message, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    assert train_drafter(override) == 1
    assert re.search(message, capsys.readouterr().err)
    assert not (folder / "run").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["generate", "a", "--beta", "2"], r"beta .* got 2\.0"),
        (["generate", "a", "--draft-slots", "0"], "draft_slots .* got 0"),
        (["generate", " "], "empty"),
        (["generate", "a " * 200], "203 tokens is longer than the model's 160 positions"),
        (["generate", "a", "--model", "./missing"], "No such folder"),
        (["generate", "a", "--model", "."], r"has no config\.json.* stock, tidar"),
    ],
)
def test_bad_input_gets_a_message(capsys, command, message):
    assert main([command[0], "--model", "tidar", *command[1:]]) == 1
    assert re.search(message, capsys.readouterr().err)
