"""`tidar bench`, and the scripts that are built on it, on a tiny model."""

import json
import re
import runpy
from pathlib import Path

import pytest
from tiny import make_tokenizer

from modeling_tidar.bench.report import as_text
from modeling_tidar.cli import main

PROMPTS = ["a b c", "d e", "f g h i", "j", "k l m", "n o"]
OPTIONS = ["--model", "tidar", "--prompts", "prompts.jsonl", "--max-new-tokens", "12"]


@pytest.fixture(autouse=True)
def folder(guesser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guesser.save_pretrained("tidar")
    make_tokenizer().save_pretrained("tidar")
    rows = [{"prompt": prompt, "category": "xy"[i % 2]} for i, prompt in enumerate(PROMPTS)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path


def bench(capsys, *flags):
    assert main(["bench", *OPTIONS, "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def test_every_way_gives_the_stock_answers(capsys):
    flags = ["--no-tune", "--repeats", "2", "--with", "off", "masks-32", "lookup", "prompt-lookup"]
    settings, engines = bench(capsys, *flags).values()
    assert (settings["runner"], settings["tuned"]) == ("plain", False)
    assert {figures["equal_answers"] for figures in engines.values()} == {1}
    assert engines["off"]["tokens_per_forward"] == 1 < engines["masks-32"]["tokens_per_forward"]
    ours = engines["tidar"]
    for ratio, baseline in (("speedup", "stock"), ("over_off", "off")):
        assert ours[ratio] == pytest.approx(ours["tokens_per_second"] / engines[baseline]["tokens_per_second"])
    assert (list(ours["categories"]), len(ours["speedup_by_repeat"])) == (["x", "y"], 2)


def test_batches_are_reported_as_a_table_and_a_plot(folder, capsys):
    pytest.importorskip("matplotlib")
    assert main(["bench", *OPTIONS, "--no-tune", "--batch-size", "2", "--plot", "speed.svg"]) == 0
    table = capsys.readouterr().out
    speed = re.search(r"\nstock generate +([\d.]+) +1.00x +- +100%\n  x .*\n  y .*\nTiDAR ", table)[1]
    assert f"<!-- {speed} -->" in (folder / "speed.svg").read_text()


def test_a_step_of_one_slot_has_no_room_for_guesses(capsys):
    reports = [bench(capsys, "--no-tune", "--drafting", "tree", "--draft-slots", slots) for slots in ("1", "16")]
    one, many = (report["engines"]["tidar"]["tokens_per_forward"] for report in reports)
    assert one == 1 < many


@pytest.mark.filterwarnings("ignore:The generation config has no eos_token_id")
def test_every_measure_is_taken_in_several_precisions(capsys):
    flags = ["--measure", "all", "--limit", "2", "--stock", "1", "--with", "off", "sampled", "--drafting", "tree"]
    result = bench(capsys, *flags, "--precisions", "int8", "int4")
    assert (result["settings"]["runner"], result["settings"]["tuned"]) == ("native", True)
    engines, kl, requests = result["engines"], result["kl"], result["requests"]
    assert list(engines) == ["stock", "tidar", "tidar:int8", "tidar:int4", "off", "off:int8", "off:int4", "sampled"]
    assert (engines["stock"]["prompts"], engines["tidar"]["prompts"], engines["tidar"]["equal_answers"]) == (2, 4, 1)
    assert engines["tidar:int4"]["equal_to_off"] == 1
    assert kl["tidar"]["mean_kl"] < 1e-9 < kl["tidar:int8"]["mean_kl"] < kl["tidar:int4"]["mean_kl"] < 0.1
    assert (kl["tidar"]["tokens"], kl["tidar"]["same_top_token"]) == (4 * 12, 1)
    assert requests["off"]["tokens_per_forward"] == 1 < requests["tidar"]["tokens_per_forward"]
    assert re.search(r"\nTiDAR, int8 +[\d.]+e-\d+ .* 48\n", as_text(result))
    assert "stock generate: its figures and ratios cover only 2 of the prompts" in as_text(result)


def test_each_precision_is_compared_with_its_llama_cpp(capsys):
    for module in ("llama_cpp", "gguf"):
        pytest.importorskip(module)
    flags = ["--limit", "1", "--stock", "0", "--with", "llama.cpp", "--weights", "int8", "--precisions", "float32"]
    result = bench(capsys, *flags, "--measure", "speed", "kl")
    speeds = {name: figures["tokens_per_second"] for name, figures in result["engines"].items()}
    assert list(speeds) == ["tidar", "tidar:float32", "llama.cpp", "llama.cpp:BF16"]
    for ours, peer in (("tidar", "llama.cpp"), ("tidar:float32", "llama.cpp:BF16")):
        assert result["engines"][ours]["over_llama_cpp"] == pytest.approx(speeds[ours] / speeds[peer])
    assert 0 < result["kl"]["llama.cpp:BF16"]["mean_kl"] < result["kl"]["llama.cpp"]["mean_kl"] < 0.01


def test_the_script_for_a_steps_limit_counts_the_steps_after_the_first_token(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["step_limit.py", *OPTIONS, "--drafting", "tree"])
    runpy.run_path(str(Path(__file__).parents[2] / "scripts/step_limit.py"), run_name="__main__")
    off, tidar = re.findall(r"gives ([\d.]+) tokens, and spends ([\d.]+)%", capsys.readouterr().out)
    assert float(off[0]) == 1 < float(tidar[0])
    assert 0 < float(off[1]) < 100


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompts", "missing.jsonl"], "No such file"),
        (["--repeats", "0"], "--repeats .* got 0"),
        (["--stock", "-1"], "--stock .* got -1"),
        (["--max-new-tokens", "500"], "prompt and answer .* 160 positions"),
        (["--no-tune", "--weights", "int8"], "int8 needs the native"),
        (["--beta", "0.5", "--with", "off"], "which off does not use"),
        (["--measure", "kl", "--plot", "speed.png"], "Add speed"),
        (["--plot", "missing/speed.png"], "a folder that exists"),
        (["--batch-size", "2", "--with", "prompt-lookup"], "prompt-lookup takes one prompt at a time"),
    ],
)
def test_bad_input_gets_a_message(capsys, flags, message):
    assert main(["bench", *OPTIONS, *flags]) == 1
    assert re.search(message, capsys.readouterr().err)
