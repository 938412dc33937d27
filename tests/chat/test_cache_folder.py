"""`--cache-dir`: prefixes that outlast a process. Each new `Service` and folder stand for a restart."""

import os
import random
import stat

import pytest
import torch
from restarts import Restarts
from runners.native.variants import variant
from tiny import VOCAB, noise, stock_model

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.chat.answer import Answer
from modeling_tidar.chat.sampling import Sampling
from modeling_tidar.cli import main
from modeling_tidar.engine.prefix_cache.privacy import Privacy


@pytest.fixture
def restarts(tmp_path):
    return Restarts(TiDARForCausalLM.from_backbone(stock_model(max_position_embeddings=2000)), tmp_path / "prefixes")


def words(length):
    return noise(1, length)[0].tolist()


def other(token):
    return (token + 1) % VOCAB


def test_a_prefix_outlasts_a_restart_and_each_turn_saves_only_its_new_pages(restarts):
    system = words(700)
    first = restarts.answer([*system, 1])
    size = restarts.size
    assert first.cached == 0
    assert restarts.answer([*system, 2, *words(20)]).cached == 700
    turn = restarts.answer([*first.prompt, *first.tokens, *words(50)])
    assert turn.cached >= 700 + len(first.tokens) and restarts.size < 1.5 * size
    assert restarts.answer([*turn.prompt, *turn.tokens, 3]).cached >= len(turn.prompt + turn.tokens) - 1
    files = restarts.files
    assert restarts.answer(turn.prompt).cached == len(turn.prompt) - 1 and restarts.files == files


def test_files_are_private_hold_no_key_and_serve_only_their_owner(restarts):
    prompt, key = words(100), "a-secret-key"
    usual = os.umask(0)
    try:
        restarts.answer(prompt, Privacy((key, None)))
    finally:
        os.umask(usual)
    (file,) = restarts.files
    assert key.encode() not in file.read_bytes() and key not in file.name
    if os.name == "posix":
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert restarts.answer(prompt, Privacy(("another", None))).cached == 0
    assert restarts.answer(prompt, Privacy((key, None))).cached == 99


def test_without_a_secret_only_whole_messages_match_on_disk_too(restarts):
    prompt, privacy = words(200), Privacy(has_secret=False, message_edges={70})
    restarts.answer(prompt, privacy)
    assert restarts.answer([*prompt[:150], other(prompt[150]), 0], privacy).cached == 70
    assert restarts.answer([*prompt[:69], other(prompt[69]), 0], privacy).cached == 0


@pytest.mark.parametrize("known", [300, 301])
def test_a_prompt_that_was_cancelled_in_its_prefill_does_not_show_how_far_it_matches_another(restarts, known):
    secret, privacy = words(500), Privacy(has_secret=False)
    restarts.answer(secret, privacy)
    guess = [*secret[:known], other(secret[known]), *words(100)]
    answer = Answer(restarts.service.rules, guess, Sampling(1, 0), streams=False, privacy=privacy)
    restarts.service.submit([answer])
    restarts.service.step()
    answer.is_cancelled = True
    restarts.service.step()
    restarts.folder.wait()
    assert restarts.answer(guess, privacy).cached == 240  # Its own first chunk.


def test_a_hybrids_saved_state_does_not_show_how_far_a_prompt_matches_another(tmp_path):
    restarts, secret = Restarts(variant("qwen3_5_text"), tmp_path), words(60)
    restarts.answer(secret, Privacy(has_secret=False, message_edges=set()))
    for known in (50, 51):
        start = [*secret[:known], other(secret[known]), *words(3)]
        privacy = Privacy(has_secret=False, message_edges={32, len(start)})
        counts = [restarts.answer([*start, token, *words(30)], privacy).cached for token in range(2)]
        assert counts[1] == 32


@pytest.mark.parametrize("change", ["a weight", "the precision", "the kernels"])
def test_files_of_other_weights_or_kernels_are_ignored(restarts, change, monkeypatch):
    prompt = words(100)
    restarts.answer(prompt)
    if change == "a weight":  # Of a token that the prompt lacks, and in the last layer: few outputs would show it.
        restarts.model.backbone.model.layers[1].mlp.up_proj.weight.data[5, 7] += 1e-6
    elif change == "the precision":
        restarts.model.optimize_for_generation("int8")
    else:
        monkeypatch.setattr("modeling_tidar.runners.native.weights.copy_cache._build", lambda: "another")
    assert restarts.answer(prompt).cached == 0


def test_a_damaged_file_is_ignored_and_its_text_saved_again(restarts):
    prompt, rng = words(200), random.Random(0)
    restarts.answer(prompt)
    for trial in range(12):
        (file,) = [file for file in restarts.files if file.read_bytes().startswith(b"TiDAR prefix")]
        data = bytearray(file.read_bytes())
        place = [0, 16, 30, 100][trial // 2] if trial < 8 else rng.randrange(len(data))
        if trial % 2:
            del data[place:]
        else:
            data[place] ^= 0x40
        file.write_bytes(data)
        assert restarts.answer(prompt).cached == 0
        assert restarts.answer(prompt).cached == 199


def test_past_its_size_the_oldest_files_go_and_never_one_that_is_not_ours(restarts):
    prompts = [[token, *words(200)] for token in range(4)]
    restarts.answer(prompts[0])
    (ours,), size = restarts.files, restarts.size
    strangers = [ours.with_name("notes.txt"), ours.with_name("0" * 32 + "-" + "0" * 16 + ".prefix")]
    for stranger in strangers:
        stranger.write_text("mine" * 100_000)
        os.utime(stranger, (0, 0))
    restarts.max_bytes = 2.5 * size
    counts = [restarts.answer(prompts[index]).cached for index in (1, 0, 2, 0, 1)]
    assert counts == [0, 200, 0, 200, 0]
    assert all(stranger.read_text() == "mine" * 100_000 for stranger in strangers)
    assert sum(file.stat().st_size for file in restarts.files if file not in strangers) <= restarts.max_bytes


def test_a_prefix_that_cannot_be_saved_is_told_once_and_fails_no_answer(restarts):
    restarts.max_bytes = 10
    restarts.restart()
    restarts.write([words(50), words(60)])
    restarts.folder.wait()
    assert len(restarts.said) == 1 and "Cannot save a prefix" in restarts.said[0] and not restarts.files


def test_the_commands_mention_the_folder_after_a_long_prefill_and_use_it(chat_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("modeling_tidar.chat.service._LONG_PREFILL", 20)

    def generate(question, *options):
        system = ["--system", "be brief, and never write a call. " * 2]
        with torch.random.fork_rng([]):
            main(["generate", question, "--model", str(chat_folder), "--max-new-tokens", "9", *system, *options])
        return capsys.readouterr()

    cold = generate("why?")
    assert cold.err.count("--cache-dir") == 1
    folder = "--cache-dir", str(tmp_path / "prefixes")
    first, second = generate("count", *folder), generate("why?", *folder)
    assert ", 0 of the prompt's" in first.err and "--cache-dir" not in first.err
    assert ", 0 of the prompt's" not in second.err and " cached" in second.err and second.out == cold.out
