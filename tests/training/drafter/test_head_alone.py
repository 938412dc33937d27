"""The previous-token head without masks: `tidar train-drafter --kind head`, its records, and what it needs."""

import copy
import functools
import itertools
import re
import shutil
import types
from unittest.mock import Mock

import pytest
import torch
from chat_formats import chat_tokenizer
from tiny import make_tokenizer, stock_model, text, trainer
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, default_data_collator

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.cli import main, train_drafter
from modeling_tidar.training.drafter import head_job, step_time
from modeling_tidar.training.drafter import needs as drafter_needs
from modeling_tidar.training.drafter import plan as drafter_plan
from modeling_tidar.training.drafter.head_loss import HeadLoss, Windows
from modeling_tidar.training.drafter.needs import needs_of
from modeling_tidar.training.drafter.records import Records, _Answer
from modeling_tidar.training.drafter.rows import DrafterRows
from modeling_tidar.training.recipe import DataSettings

ALONE = {"freeze_backbone": True, "block_size": 1, "drafter_rank": 0, "head_reach": 3, "head_width": 40}
COMMAND = ["train-drafter", "stock", "--kind", "head", "--minutes", "3", "--output"]
# The end token wins as soon as the text has 24 tokens, so a prompt's length sets its answer's.
ENDING = {"eos_token_id": 6, "min_length": 24, "sequence_bias": [[[6], 1000.0]]}
CPU, GB = torch.device("cpu"), 10**9


@pytest.fixture
def clock(guesser, tmp_path, monkeypatch):
    """Saves a stock model. A recorded token then takes 20 ms, a token in training 5 ms, and nothing else any time."""
    monkeypatch.chdir(tmp_path)
    stock, now = guesser.to_backbone(), [0.0]
    stock.config.max_position_embeddings = 48
    stock.save_pretrained("stock")
    make_tokenizer().save_pretrained("stock")

    def taking(owner, name, seconds):
        original = getattr(owner, name)

        @functools.wraps(original)
        def timed(*args, **kwargs):
            now[0] += seconds(**kwargs)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, timed)

    taking(_Answer, "add", lambda: 0.02)
    taking(HeadLoss, "forward", lambda tokens, **_: 0.005 * 16 * len(tokens))
    for module in (train_drafter, drafter_plan, head_job, step_time):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    return now


@pytest.fixture
def recorded(guesser, tmp_path):
    """A model with an untrained head, its prompts, and their answers and records."""
    model = TiDARForCausalLM.from_backbone(guesser.backbone, **ALONE)
    model.generation_config.update(**ENDING)
    prompts = [text(1, length)[0].tolist() for length in (12, 3, 22)]
    answers = Records(tmp_path).write(model, prompts, 20, lambda _: True)
    return model, prompts, answers, Records(tmp_path)


@pytest.mark.usefixtures("each_runner")
def test_records_hold_what_the_stock_model_computes(recorded):
    model, prompts, answers, records = recorded
    (file,), start = records.files, 0
    assert list(map(len, answers)) == [13, 20, 3]
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = model.backbone.generate(torch.tensor([prompt]), max_new_tokens=20, **ENDING)
        output = model.backbone(ids[:, :-1], output_hidden_states=True)
        logits, states = output.logits[0, -len(answer) :], output.hidden_states[-1][0, -len(answer) :]
        lines = slice(start, start + len(answer))
        start = lines.stop
        assert file["tokens"][lines].tolist() == answer == ids[0, len(prompt) :].tolist()
        assert file["goes_on"][lines].tolist() == [True] * (len(answer) - 1) + [False]
        assert file["likely"][lines, :3].tolist() == logits.topk(3).indices.tolist()
        torch.testing.assert_close(file["states"][lines].float(), states, atol=0.01, rtol=0.01)
    assert start == records.tokens


def test_the_loss_is_that_of_each_line_of_guesses_taken_by_itself(recorded):
    model, _, answers, records = recorded
    torch.nn.init.normal_(model.drafter.head.out, std=0.2)
    windows, (file,) = Windows(records, 3), records.files
    batch = default_data_collator(list(map(windows.__getitem__, range(len(windows)))))
    ids, sums = torch.cat([batch["tokens"].flatten(), batch["likely"].flatten()]).unique().tolist(), torch.zeros(2)
    for answer, states in zip(answers, file["states"].float().split(list(map(len, answers))), strict=True):
        for root, state in enumerate(states):
            for level, at in enumerate(range(root + 1, min(root + 4, len(answer)))):
                embedding = model.get_input_embeddings().weight[answer[at - 1]]
                state = model.drafter.head(torch.zeros_like(state), state, embedding)
                logits, teacher = (model.get_output_embeddings()(hidden)[ids] for hidden in (state, states[at]))
                label = torch.tensor(ids.index(answer[at]))
                loss = 0.6 * cross_entropy(logits, teacher.softmax(0)) + 0.4 * cross_entropy(logits, label)
                loss += 5 * (state - states[at]).square().mean() / batch["states"].float().var((0, 1)).mean()
                sums += 0.7**level * torch.tensor([loss.item(), 1])
    assert HeadLoss(model, torch.float32)(**batch)["loss"].item() == pytest.approx((sums[0] / sums[1]).item(), rel=1e-4)


def test_a_job_ends_in_time_with_a_head_that_guesses_on_any_runner(clock, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(head_job, "tqdm", functools.partial(head_job.tqdm, disable=True))  # As TQDM_DISABLE has it.
    assert main([*COMMAND, "out"]) == 0
    assert 0.8 * 180 < clock[0] < 1.1 * 180
    first = capsys.readouterr().err.splitlines()[0]
    assert re.fullmatch(
        r"Training the previous-token head alone: 2.8 minutes, about .* GB of memory, .* of disk.", first
    )
    assert sorted(path.name for path in (tmp_path / "out/run").iterdir()) == ["answers.jsonl", "plan.json"]
    model, prompt = AutoModelForCausalLM.from_pretrained("out"), text(1, 6)
    options = {"max_new_tokens": 30, "drafting": "tree", "draft_slots": 4, "draft_lookup": False}
    for runner in ("plain", "native"):
        output = model.generate(prompt, runner=runner, return_dict_in_generate=True, **options)
        assert torch.equal(output.sequences, model.backbone.generate(prompt, max_new_tokens=30))
        assert 1.3 < output.draft_stats.tokens_per_forward < 4
    assert main(["train-drafter", "out", "--kind", "masks"]) == 1
    assert "cannot go on from a drafter of the kind head" in capsys.readouterr().err
    assert main(["train-drafter", "out", "--minutes", "1", "--output", "later"]) == 0
    assert "head alone" in capsys.readouterr().err


def test_a_job_resumes_in_recording_and_in_training(clock, tmp_path, monkeypatch, capsys):
    def stopped_in(owner, name, fatal):
        calls, original = itertools.count(1), getattr(owner, name)
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *args: signal(next(calls) == fatal) or original(*args))
            return main([*COMMAND, "out"])

    def signal(is_due):
        if is_due:
            raise KeyboardInterrupt

    assert stopped_in(Records, "_save", 3) == 130
    kept, cut = sorted((tmp_path / "out/run/records").iterdir())
    whole = kept.read_bytes()
    cut.write_bytes(cut.read_bytes()[:-9])
    assert stopped_in(Trainer, "training_step", 1) == 130
    assert kept.read_bytes() == whole and f"Passing over out/run/records/{cut.name}" in capsys.readouterr().err
    shutil.copytree("out", "whole")
    assert (stopped_in(Trainer, "training_step", 25), main([*COMMAND, "out"]), main([*COMMAND, "whole"])) == (130, 0, 0)
    assert (tmp_path / "out/drafter.safetensors").read_bytes() == (tmp_path / "whole/drafter.safetensors").read_bytes()


def test_it_trains_with_the_stock_trainer_and_guesses_only_within_its_vocabulary(guesser, tmp_path):
    model = TiDARForCausalLM.from_backbone(guesser.backbone, draft_vocabulary=16, **ALONE)
    rows = [dict.fromkeys(("input_ids", "labels"), row) for row in text(64, 24).tolist()]
    trainer(model, tmp_path, rows, max_steps=40, optim="adamw_torch", learning_rate=0.02).train()
    model.save_pretrained(tmp_path / "saved")
    model, prompt, options = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "saved"),
        text(1, 6),
        {"draft_lookup": False},
    )
    for runner, samples in itertools.product(("plain", "native"), (False, True)):
        settings = {"max_new_tokens": 80, "do_sample": samples, "return_dict_in_generate": True}
        output = model.generate(prompt, runner=runner, drafting="tree", **settings, **options)
        pairs = zip(output.sequences[0, 6:].tolist(), output.draft_stats.sources[0], strict=True)
        guessed = [token for token, source in pairs if source == "mask"]
        assert len(guessed) > 15 and max(guessed) < 16 <= output.sequences.max()


def test_written_prompts_have_thinking_on_and_off(tmp_path):
    tokenizer = copy.deepcopy(chat_tokenizer(None))
    tokenizer.chat_template = "{{ messages[0].content }}{{ '!' if enable_thinking else '?' }}"
    model = TiDARForCausalLM.from_backbone(stock_model(vocab_size=len(tokenizer)))
    data, args = DataSettings("prompts", max_length=150, max_new_tokens=2), TrainingArguments(tmp_path, use_cpu=True)
    rows = DrafterRows(model, tokenizer, [], data, args, tmp_path / "answers", Mock())
    assert {tokenizer.decode(prompt[-1:]) for prompt in rows.unseen_prompts()} == {"!", "?"}


def shaped(width, layers):
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 50_000, "dtype": "bfloat16"}
    return LlamaConfig(hidden_size=width, intermediate_size=5 * width, num_hidden_layers=layers, **sizes)


def test_the_kind_follows_the_model_and_the_machine(tmp_path, monkeypatch):
    def kind(config, memory, device=CPU, asked=None):
        monkeypatch.setattr(drafter_needs, "free_memory", lambda _: memory)
        needs = needs_of(config, asked, device, tmp_path / "new/folder")
        assert needs.memory <= memory
        return needs.kind

    small, large = shaped(1024, 32), shaped(2048, 36)
    assert [kind(small, 12 * GB), kind(small, 2 * GB), kind(large, 64 * GB)] == ["masks", "head", "head"]
    assert (kind(large, 6 * GB), kind(large, 64 * GB, torch.device("meta"))) == ("head", "masks")
    with pytest.raises(ValueError, match=r"needs \d+\.\d GB of memory, and 6\.0 GB are free\. --kind head"):
        kind(large, 6 * GB, asked="masks")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=GB // 10))
    with pytest.raises(ValueError, match=r"GB of disk, and .* has 0\.1 GB free"):
        kind(large, 64 * GB)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(tmp_path, capsys):
    shaped(2**15, 200).save_pretrained(tmp_path / "huge")
    assert main(["train-drafter", str(tmp_path / "huge"), "--output", str(tmp_path / "out")]) == 1
    assert "GB of memory" in capsys.readouterr().err and not (tmp_path / "out").exists()
