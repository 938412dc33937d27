"""Each architecture through llama.cpp's own converter and quantizer, against the stock model that went in.

This needs llama.cpp's source in the folder LLAMA_CPP_SOURCE, and the packages `llama-cpp-python` and `sentencepiece`.
"""

import os
import shutil
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
from makers_tools import Tools
from releases import REAL_WIDTHS, RELEASES, save_release
from tiny_tokenizers import STYLES, VOCABULARY_SIZE
from transformers.utils.chat_template_utils import render_jinja_template

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.checkpoints.gguf.architectures import ARCHITECTURES, settings_in
from modeling_tidar.checkpoints.gguf.builtin_templates import BUILTIN_TEMPLATES
from modeling_tidar.checkpoints.gguf.file import GgufFile
from modeling_tidar.checkpoints.gguf.header import read_header
from modeling_tidar.checkpoints.gguf.placement import placements_in
from modeling_tidar.runners.native.families import FAMILIES
from modeling_tidar.runners.native.weights.gguf_weights import load_gguf
from modeling_tidar.runners.native.weights.packed import PackedWeight

IDS = torch.randint(VOCABULARY_SIZE, (1, 40), generator=torch.Generator().manual_seed(0))
TEXTS = ["The License shall mean", "a\n\n1 20245  it's WE'LL", "  naïve 日本語 🙂\t\n", ""]


class Converted(NamedTuple):
    release: Any
    stock: Any
    folder: Any
    convert: Any
    path: Any


@pytest.fixture(scope="module")
def tools():
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("needs LLAMA_CPP_SOURCE")
    tools = Tools(source)
    yield tools
    tools.close()


@pytest.fixture(scope="module", params=RELEASES)
def converted(request, tools, tmp_path_factory):
    folder, release = tmp_path_factory.mktemp("release"), RELEASES[request.param]
    stock = save_release(request.param, folder)

    def convert(name, *flags):
        tools.convert(folder, folder / f"{name}.gguf", STYLES[release.vocabulary].pre, *flags)
        return min(folder.glob(f"{name}*.gguf"))

    yield Converted(release, stock, folder, convert, convert("whole", "--outtype", "bf16"))
    shutil.rmtree(folder)


@torch.no_grad()
def logits_of(stock):
    """Returns the logits of a text, and of the same text spread over all positions, where their scaling shows."""
    stride = (stock.config.max_position_embeddings - 1) // IDS.shape[1]
    positions = torch.arange(IDS.shape[1])[None]
    inputs = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS), "use_cache": False}
    return [stock(**inputs, position_ids=positions * step).logits for step in (1, stride)]


def gap(found, expected):
    return float((found - expected).norm() / expected.norm())


def assert_is_the_model(path, stock):
    ours = load_gguf(GgufFile(path), torch.float32)
    with warnings.catch_warnings(action="ignore"):  # gpt-oss is packed in any file.
        near, far = map(gap, logits_of(ours), logits_of(stock))
    # A file holds the base of the positions in float32, and far positions magnify its last bit.
    assert near < 1e-5 and far < 2e-3, (near, far)
    assert getattr(ours.config, "sliding_window", None) == getattr(stock.config, "sliding_window", None)


def test_each_architecture_is_compared():
    assert {release.architecture for release in RELEASES.values()} == ARCHITECTURES.keys()
    native = {release.architecture for release in RELEASES.values() if release.model_type in FAMILIES}
    assert {RELEASES[name].architecture for name in REAL_WIDTHS} == native


def test_the_keys_of_real_models_are_all_read(tools):
    """llama.cpp's files of vocabularies also have the keys of their models."""
    paths = Path(os.environ["LLAMA_CPP_SOURCE"], "models").glob("*.gguf")
    headers = {path.stem.removeprefix("ggml-vocab-"): read_header(path) for path in paths}
    found = {
        name: settings_in(name, headers[name])["model_type"]
        for name in (
            "llama-spm",
            "llama-bpe",
            "deepseek-coder",
            "qwen2",
            "falcon",
            "gpt-2",
            "starcoder",
            "phi-3",
            "gemma-4",
        )
    }
    assert found["phi-3"] == "phi3" and found["gemma-4"] == "gemma4_text"


@pytest.mark.parametrize("name", BUILTIN_TEMPLATES)
def test_a_template_that_a_file_names_is_llama_cpps(name, tools):
    turns = {"system": "Be brief.", "user": " Hi ", "assistant": " Hello\n"}
    chat = [{"role": role, "content": turns[role]} for role in (*turns, "user")]
    for turns in (chat, chat[1:2]):
        found = render_jinja_template([turns], chat_template=BUILTIN_TEMPLATES[name], add_generation_prompt=True)[0]
        assert found == [tools.apply_template(name, turns)]


def test_a_converted_file_gives_the_stock_logits(converted):
    file = GgufFile(converted.path)
    assert file.metadata["general.architecture"] == converted.release.architecture
    assert load_gguf(file).dtype == torch.bfloat16
    assert_is_the_model(converted.path, converted.stock)


def test_so_does_one_with_fused_tensors_and_in_parts(converted):
    flags = ["--outtype", "f32", "--fuse-qkv", "--split-max-tensors", "15"]
    if converted.release.architecture in ("gemma4", "qwen35moe"):  # The converter cannot fuse the experts of others.
        flags.append("--fuse-gate-up-exps")
    assert_is_the_model(converted.convert("fused", *flags), converted.stock)


def test_tokens_and_end_tokens_are_llama_cpps(converted, tools):
    texts = [*TEXTS, " a ".join(STYLES[converted.release.vocabulary].controls.split())]
    expected, ends = tools.tokenize(converted.path, texts)
    file = GgufFile(converted.path)
    assert file.tokenizer()(texts)["input_ids"] == expected
    assert file.generation_config().eos_token_id == ends


def test_a_quantized_file_runs_with_the_values_that_llama_cpp_reads(converted, tools):
    quantized, widened = converted.folder / "Q4_K_M.gguf", converted.folder / "widened.gguf"
    tools.quantize(converted.path, quantized, "MOSTLY_Q4_K_M")
    tools.quantize(quantized, widened, "ALL_F32")
    reference = load_gguf(GgufFile(widened), torch.float32)
    is_native = converted.stock.config.model_type in FAMILIES
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = TiDARForCausalLM.from_backbone(quantized, dtype=torch.float32)
    assert any("widened" in str(warning.message) for warning in caught) != is_native
    for name, weight in model.to_backbone().state_dict().items():
        # A scale is rounded to float16. The gate of a shared expert gets 8 bits, since it joins a packed product.
        assert gap(weight, reference.state_dict()[name]) < (0.01 if "shared_expert_gate" in name else 2e-3), name

    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(IDS, runner="native" if is_native else "plain", **options).logits[0]
    # Inputs are rounded to 8 bits, which may also change the choice of an expert.
    assert gap(found, logits_of(reference)[0][:, -1]) < 0.1


def bytes_of(weight):
    return sum(part.nbytes for part in weight.arrays()) if isinstance(weight, PackedWeight) else weight.nbytes


@pytest.mark.parametrize("name", REAL_WIDTHS)
def test_weights_at_real_widths_stay_near_their_size_in_the_file(name, tools, tmp_path):
    """The model has few layers, experts and tokens. So this holds for each large weight, and then for any mixture."""
    save_release(name, tmp_path, **REAL_WIDTHS[name])
    tools.convert(tmp_path, tmp_path / "whole.gguf", STYLES[RELEASES[name].vocabulary].pre, "--outtype", "bf16")
    tools.quantize(tmp_path / "whole.gguf", tmp_path / "Q4_K_M.gguf", "MOSTLY_Q4_K_M")
    file = GgufFile(tmp_path / "Q4_K_M.gguf")
    model = TiDARForCausalLM.from_backbone(file.path)
    model.generate(IDS[:, :4], max_new_tokens=2, runner="native")
    placements, held, stored = placements_in(file, model.backbone), 0, set()
    for weight_name, weight in model.backbone.named_parameters():
        tensors = {piece.tensor for piece in placements[weight_name].pieces}
        size = bytes_of(weight)
        assert size < 100_000 or size <= 1.25 * sum(tensor.size for tensor in tensors), weight_name
        held += size
        stored |= tensors
    ratio = held / sum(tensor.size for tensor in stored)
    print(f"{name}: {ratio:.2f} times the file")
    assert ratio <= 1.25
    shutil.rmtree(tmp_path)
