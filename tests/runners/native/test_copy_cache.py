"""Quantized weights that are read from disk give the bits of those made afresh, whatever has happened to the file."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from tiny import text

from modeling_tidar.drafting.costs import Costs
from modeling_tidar.runners.native import copy_cache, library, quantizer
from modeling_tidar.runners.native.copy_cache import CopyCache, cache_folder


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a copy of a model as a new process would. Returns its logits, and the first word that it said."""
    prompt = text(1, 9)

    def run(model, weights="int4", folder=tmp_path):
        model, said = copy.deepcopy(model), []
        if folder:
            model._runners.keep_copies_in(CopyCache(folder, said.append))
        model.optimize_for_generation(weights=weights)
        output = model.generate(prompt, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
        return torch.cat(output.logits).tolist(), " ".join(line.split()[0] for line in said)

    monkeypatch.setattr("modeling_tidar.generation.runners.measure_costs", lambda *_: Costs([1, 2], [1.0, 2.0]))
    return run


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_second_start_reads_the_copy_and_quantizes_nothing(guesser, start, monkeypatch, weights):
    expected, _ = start(guesser, weights, folder=None)
    assert start(guesser, weights) == (expected, "Saved")
    monkeypatch.setattr(quantizer, "Balance", Mock(side_effect=AssertionError))
    assert start(guesser, weights) == (expected, "Read")


def test_a_stale_copy_is_replaced(guesser, start, tmp_path, monkeypatch):
    before, edited = start(guesser)[0], copy.deepcopy(guesser)
    edited.backbone.model.layers[1].mlp.down_proj.weight.data[5, 7] += 1
    assert start(edited) == (start(edited, folder=None)[0], "Saved") and start(edited)[0] != before
    monkeypatch.setattr(copy_cache, "_build", lambda: "another")
    assert start(edited)[1] == "Saved" and len(list(tmp_path.glob("*.zip"))) == 1
    monkeypatch.setenv(library.VARIABLE, "portable")
    assert start(edited) == (start(edited, folder=None)[0], "Saved")


def test_a_damaged_copy_is_made_again(guesser, start, tmp_path):
    expected, (path,) = start(guesser)[0], tmp_path.glob("*.zip")
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes(byte ^ 4 for byte in whole[at : at + 300]) + whole[at + 300 :] for at in (0, 9000)]
    for damaged in (b"", whole[: len(whole) // 2], whole[:-400] + bytes(300) + whole[-100:], *flipped):
        path.write_bytes(damaged)
        assert [start(guesser), start(guesser)] == [(expected, "Saved"), (expected, "Read")]


def test_of_two_starts_at_once_one_makes_the_copy(guesser, start):
    with ThreadPoolExecutor() as pool:
        (one, first), (other, second) = pool.map(start, [guesser] * 2)
    assert one == other and {first, second} == {"Saved", "Read"}


def test_a_save_that_fails_stops_nothing_and_leaves_nothing(guesser, start, tmp_path, monkeypatch):
    expected, _ = start(guesser, folder=None)
    (tmp_path / "file").touch()
    assert start(guesser, folder=tmp_path / "file/below") == (expected, "Cannot")
    monkeypatch.setattr("zipfile.ZipFile.open", Mock(side_effect=OSError("No space left on device")))
    assert start(guesser) == (expected, "Cannot")
    assert {path.suffix for path in tmp_path.iterdir()} <= {"", ".lock"}


def test_the_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "shared"))
    monkeypatch.setenv("TIDAR_CACHE", "~/own")
    for name, expected in (("TIDAR_CACHE", "own"), ("XDG_CACHE_HOME", "shared/tidar"), ("HOME", ".cache/tidar")):
        assert cache_folder() == tmp_path / expected
        monkeypatch.delenv(name)
