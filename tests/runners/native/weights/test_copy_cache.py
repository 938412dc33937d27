"""Quantized weights that are read from disk give the bits of those made afresh, whatever has happened to the file."""

import copy
import os
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from tiny import make_tokenizer, stock_model, text

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.cli import main
from modeling_tidar.drafting.costs import Costs
from modeling_tidar.runners.native import library
from modeling_tidar.runners.native.weights import copy_cache, quantize
from modeling_tidar.runners.native.weights.copy_cache import CopyCache, cache_folder
from modeling_tidar.runners.native.weights.copy_files import lock_of

has_modes = pytest.mark.skipif(os.name != "posix", reason="needs the modes of POSIX")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a copy of a model as a new process would. Returns its logits, and the first word that it said."""
    prompt = text(1, 9)

    def run(model, weights="int4", folder=tmp_path, name="", **limit):
        model, said = copy.deepcopy(model), []
        model.backbone.name_or_path = name
        if folder:
            model.runtime.keep_copies_in(CopyCache(folder, said.append, **limit))
        model.optimize_for_generation(weights=weights)
        output = model.generate(prompt, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
        return torch.cat(output.logits).tolist(), " ".join(line.split()[0] for line in said)

    monkeypatch.setattr("modeling_tidar.generation.runtime.measure_costs", lambda *_: Costs([1, 2], [1.0, 2.0]))
    return run


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_second_start_reads_the_copy_and_quantizes_nothing(guesser, start, monkeypatch, weights):
    expected, _ = start(guesser, weights, folder=None)
    assert start(guesser, weights) == (expected, "Saved")
    monkeypatch.setattr(quantize, "Balance", Mock(side_effect=AssertionError))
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


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@has_modes
def test_only_the_owner_can_read_a_copy_or_an_older_one(guesser, start, tmp_path, monkeypatch):
    def are_private():
        return (mode_of(folder), *set(map(mode_of, folder.iterdir()))) == (0o700, 0o600)

    def open_to_all():
        for path in (folder, *folder.iterdir()):
            path.chmod(0o755 if path.is_dir() else 0o644)

    folder, umask = tmp_path / "new", os.umask(0)
    try:
        start(guesser, folder=folder, name="old")
    finally:
        os.umask(umask)
    assert are_private()
    (old,) = folder.glob("*.zip")
    old.with_suffix(".unfinished").write_bytes(old.read_bytes()[:3000])
    open_to_all()
    assert start(guesser, folder=folder, name="another")[1] == "Saved" and are_private()
    open_to_all()
    monkeypatch.setenv("TIDAR_CACHE", str(folder))
    CopyCache.from_environment(print)
    assert are_private()


@has_modes
def test_the_users_other_files_stay_as_they_are(guesser, start, tmp_path):
    start(guesser, name="old")
    (old,) = tmp_path.glob("*.zip")
    (tmp_path / "backup.zip").write_bytes(old.read_bytes())
    (tmp_path / "link-01234567-int4-avx2.zip").symlink_to("backup.zip")
    (tmp_path / "notes-01234567-int4-avx2.lock").write_text("mine")
    with zipfile.ZipFile(tmp_path / "photos-01234567-int4-avx2.zip", "w") as archive:
        archive.writestr("a.jpg", bytes(10**6))
    others = [path for path in tmp_path.iterdir() if not path.name.startswith("old")]
    for path in others:
        path.chmod(0o644)
        os.utime(path, (0, 0))
    tmp_path.chmod(0o755)
    before = [(path.read_bytes(), mode_of(path)) for path in others]
    assert start(guesser, name="new", most_bytes=1.5 * old.stat().st_size)[1] == "Deleted Saved" and not old.exists()
    assert [(path.read_bytes(), mode_of(path)) for path in others] == before and mode_of(tmp_path) == 0o755


def test_the_copy_that_was_used_longest_ago_goes(guesser, start, tmp_path):
    def copies():
        return {path.name[0]: path for path in tmp_path.glob("*.zip")}

    for age, name in enumerate("ab"):
        start(guesser, name=name)
        os.utime(copies()[name], (age, age))
    two = {"most_bytes": 2.5 * copies()["a"].stat().st_size}
    assert start(guesser, name="a", **two)[1] == "Read"
    assert start(guesser, name="c", **two)[1] == "Deleted Saved" and copies().keys() == {"a", "c"}
    os.utime(copies()["a"], (0, 0))
    with lock_of(copies()["a"]):
        start(guesser, name="d", **two)
    assert copies().keys() == {"a", "d"}
    assert start(guesser, name="e", most_bytes=1000)[1] == "Not" and copies().keys() == {"a", "d"}


def test_the_size_follows_the_environment(monkeypatch):
    monkeypatch.delenv("TIDAR_CACHE_GB", raising=False)
    assert CopyCache.from_environment(print).most_bytes == 20e9
    monkeypatch.setenv("TIDAR_CACHE_GB", "0.5")
    assert CopyCache.from_environment(print).most_bytes == 5e8
    for bad in ("20GB", "-1", "nan"):
        monkeypatch.setenv("TIDAR_CACHE_GB", bad)
        with pytest.raises(ValueError, match="TIDAR_CACHE_GB must be a number"):
            CopyCache.from_environment(print)


@pytest.mark.usefixtures("start")
def test_a_model_its_adapters_and_its_checkpoints_each_keep_a_copy(tmp_path, capsys):
    peft = pytest.importorskip("peft")
    stock_model().save_pretrained(tmp_path / "base")
    for name in ("one", "two"):
        lora = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
        base = type(stock_model()).from_pretrained(tmp_path / "base")
        peft.get_peft_model(base, lora).save_pretrained(tmp_path / name)
        TiDARForCausalLM.from_backbone(tmp_path / name).save_pretrained(tmp_path / f"checkpoint-{name}")
    folders = list(tmp_path.iterdir())
    for folder in folders:
        make_tokenizer().save_pretrained(folder)
    for expected in ("Saved the int4", "Read the int4"):
        for folder in folders:
            assert main(["generate", "a", "--model", str(folder), "--weights", "int4", "--max-new-tokens", "1"]) == 0
            assert expected in capsys.readouterr().err
