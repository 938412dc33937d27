"""What a name means: a file, a model in parts, or a repository with or without a tag."""

import threading

import pytest
import torch
from hub_server import Hub
from huggingface_hub import constants
from scripted import END
from tiny import stock_model
from written import TOKENIZER, Type, first_logits, rounded, write, write_tensors

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.checkpoints.gguf.file import GgufFile
from modeling_tidar.checkpoints.gguf.names import find_gguf
from modeling_tidar.cli import main


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def file(tmp_path):
    write(path := tmp_path / "tiny-q8_0.gguf", stored=rounded(Type.Q8_0))
    return path


@pytest.fixture
def parts(tmp_path):
    """The same model as `file`."""
    (folder := tmp_path / "parts").mkdir()
    torch.manual_seed(0)
    write(folder / "tiny-Q8_0.gguf", stored=rounded(Type.Q8_0), tensors_in_a_part=8)
    return sorted(folder.iterdir())


def downloaded(tmp_path):
    return sorted(path.name for path in (tmp_path / "hub").glob("*/snapshots/**/*.gguf"))


BESIDE = [
    "dflash-m-Q4_K_M.gguf",
    "imatrix.gguf",
    "mmproj-m-F16.gguf",
    "mtp-m-Q4_K_M.gguf",
    "training_args.bin",
    "config.json",
]


@pytest.mark.parametrize(
    ("tag", "names", "expected"),
    [
        (":q4_k_m", ["m-Q4_K_M.gguf", "m-Q8_0.gguf"], "m-Q4_K_M.gguf"),
        (":F16", ["m-BF16.gguf", "m.f16.gguf"], "m.f16.gguf"),
        (":Q8_0", ["m-Q8_0-edited.gguf", "m-Q8_0.gguf"], "m-Q8_0.gguf"),
        (":UD-Q4_K_XL", ["m-Q4_K_M.gguf", "more/m-UD-Q4_K_XL.gguf"], "m-UD-Q4_K_XL.gguf"),
        ("", ["m-F16.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf"], "m-Q4_K_M.gguf"),
        ("", ["m-F16.gguf", "m-Q8_0.gguf"], "m-Q8_0.gguf"),
        ("", ["m-mxfp4.gguf"], "m-mxfp4.gguf"),
    ],
)
def test_a_repositorys_file_is_chosen_as_in_llama_cpp(tag, names, expected, hub, file, tmp_path):
    hub.repos["me/m"] = dict.fromkeys(BESIDE + names, file.read_bytes())
    path = find_gguf(f"me/m{tag}", {})
    assert path.endswith(expected) and downloaded(tmp_path) == [expected]
    hub.refused["me/m"] = 503
    assert find_gguf(f"me/m{tag}", {}) == find_gguf(f"me/m{tag}", {"local_files_only": True}) == path


def test_a_repository_with_other_weights_means_those(hub, file):
    hub.repos["me/m"] = dict.fromkeys(["m-Q8_0.gguf", "model.safetensors"], file.read_bytes())
    assert find_gguf("me/m", {}) is None
    assert find_gguf("me/m:Q8_0", {}).endswith("m-Q8_0.gguf")
    assert find_gguf("me/m", {}) is None
    assert find_gguf("me/m", {"local_files_only": True}) is None
    with pytest.raises(FileNotFoundError, match=r"no model in Q2_K. It has m-Q8_0.gguf"):
        find_gguf("me/m:Q2_K", {})


def test_a_model_that_is_not_read_is_refused_before_its_download(hub, tmp_path):
    write_tensors(path := tmp_path / "a.gguf", "deepseek2", {}, {"token_embd.weight": torch.zeros(4, 64)})
    hub.repos["me/m"] = {"m-Q8_0.gguf": path.read_bytes()}
    with pytest.raises(ValueError, match="architecture 'deepseek2'"):
        TiDARForCausalLM.from_backbone("me/m")
    assert downloaded(tmp_path) == []


def test_a_model_in_parts_is_the_whole_one(hub, file, parts):
    hub.repos["me/m"] = {f"Q8_0/{path.name}": path.read_bytes() for path in parts}
    expected = first_logits(TiDARForCausalLM.from_backbone(file))
    assert len(parts) == 3
    named = {"gguf_file": f"Q8_0/{parts[0].name}"}
    for name, options in (("me/m", named), ("me/m:Q8_0", {}), ("me/m", {}), (parts[0], {}), (parts[2], {})):
        assert first_logits(TiDARForCausalLM.from_pretrained(name, **options)).equal(expected)


def test_a_drafter_finds_the_very_file_that_it_was_made_over(hub, file, tmp_path):
    write(other := tmp_path / "other.gguf", stored=rounded(Type.Q8_0))
    hub.repos["me/m"] = {"a/m-Q8_0.gguf": other.read_bytes()}
    hub.repos["me/m@second"] = hub.repos["me/m"] | {"b/m-Q8_0.gguf": file.read_bytes()}
    model = TiDARForCausalLM.from_backbone("me/m", revision="second", subfolder="b")
    model.save_drafter(tmp_path / "drafter")
    assert first_logits(TiDARForCausalLM.from_pretrained(tmp_path / "drafter")).equal(first_logits(model))


def test_a_drafter_for_mistral_fits_its_file_which_calls_it_llama(file, tmp_path):
    original = stock_model("mistral", vocab_size=len(TOKENIZER))
    made = TiDARForCausalLM.from_backbone(original, freeze_backbone=True)
    made.save_drafter(tmp_path / "drafter")
    model = TiDARForCausalLM.from_backbone(file, drafter=tmp_path / "drafter")
    torch.testing.assert_close(model.drafter.state_dict(), made.drafter.state_dict())


def test_a_file_as_a_drafter_or_its_folder_as_a_model_is_refused_as_such(file):
    with pytest.raises(ValueError, match="is in GGUF, from which no drafter"):
        TiDARForCausalLM.from_backbone(file, drafter=file)
    with pytest.raises(FileNotFoundError, match=f"name its file: {file.name}"):
        TiDARForCausalLM.from_backbone(file.parent)


def test_a_missing_or_misplaced_part_is_named(parts, tmp_path):
    alone = tmp_path / "alone.gguf"
    alone.write_bytes(parts[0].read_bytes())
    with pytest.raises(ValueError, match="part 1 of 3"):
        GgufFile(alone)
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(ValueError, match=r"00002-of-00003.gguf is part 3 of 3"):
        GgufFile(parts[0])
    parts[1].unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks .*{parts[1].name}"):
        GgufFile(parts[0])


def test_the_commands_take_a_file_or_a_repositorys(hub, file, tmp_path, capsys):
    hub.repos["someone/tiny"] = {file.name: file.read_bytes()}
    model, answers = TiDARForCausalLM.from_backbone(file), []
    for name in (str(file), "someone/tiny:Q8_0", "someone/tiny"):
        assert main(["generate", "xy", "--model", name, "--max-new-tokens", "5"]) == 0
        answers.append(capsys.readouterr().out)
    ids = TOKENIZER.apply_chat_template(
        [{"role": "user", "content": "xy"}], add_generation_prompt=True, return_tensors="pt"
    )
    written = model.generate(ids["input_ids"], max_new_tokens=5)[0, ids["input_ids"].shape[1] :]
    assert answers == [TOKENIZER.decode(written, skip_special_tokens=True).strip() + "\n"] * 3
    assert main(["bench", "--model", str(file), "--limit", "1", "--max-new-tokens", "2"]) == 0
    assert "Leaving out stock generate" in capsys.readouterr().err
    assert model.generation_config.eos_token_id == sorted(TOKENIZER.convert_tokens_to_ids([END, "<|im_end|>"]))
    for flags, reason in (
        (["someone/tiny:Q2_K"], "no model in Q2_K"),
        ([str(file), "--weights", "int4"], "original weights"),
    ):
        assert main(["generate", "a", "--model", *flags]) == 1 and reason in capsys.readouterr().err


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])  # The second has heads of two widths.
def test_a_drafter_is_trained_for_a_repositorys_file_and_finds_it_again(family, hub, tmp_path, capsys):
    write(file := tmp_path / "tiny-q8_0.gguf", family, rounded(Type.Q8_0))
    hub.repos["someone/tiny"] = {file.name: file.read_bytes()}
    assert len(GgufFile(file).tokenizer()) == len(TOKENIZER)
    flags = ["--kind", "head", "--minutes", "0.02", "--output", str(tmp_path / "one")]
    assert main(["train-drafter", "someone/tiny:Q8_0", *flags]) == 0, capsys.readouterr().err
    model = TiDARForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, device_map="cpu", torch_dtype=torch.float32)
    model.save_drafter(tmp_path / "two")
    for name in ("one", "two"):
        assert first_logits(TiDARForCausalLM.from_pretrained(tmp_path / name)).equal(first_logits(model))
