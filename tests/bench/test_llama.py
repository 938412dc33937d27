"""llama.cpp on the files that the benchmark writes. These tests skip without llama-cpp-python and gguf."""

import functools

import pytest
import torch
from tiny import stock_model, text

from modeling_tidar.bench.gguf_files import write_gguf_files
from modeling_tidar.bench.llama import Llama, LlamaProcess

pytest.importorskip("gguf")
pytest.importorskip("llama_cpp")


@pytest.fixture(scope="module")
def process():
    with LlamaProcess() as process:
        yield process


@pytest.fixture
def files(guesser, process, tmp_path):
    return process.load(write_gguf_files(guesser.backbone, ["BF16", "Q8_0", "Q4_0"], tmp_path))


def test_each_file_gives_the_stock_logits_to_its_precision(guesser, process, files):
    ids = text(1, 20)
    expected = guesser.backbone(ids).logits[0, 7:-1].detach()
    assert list(files) == ["BF16", "Q8_0", "Q4_0"]
    for path, tolerance in zip(files.values(), (0.02, 0.04, 0.3), strict=True):
        llama = Llama(path, 20, frozenset(), 0, True)
        found = torch.from_numpy(process.call(llama.logits, ids[0, :8].tolist(), ids[0, 8:].tolist()))
        assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("flash_attention", [True, False])
def test_it_starts_each_prompt_afresh_and_stops_at_our_end_tokens(guesser, process, files, flash_attention):
    prompt = [4, 5, 6]
    expected = guesser.backbone.generate(torch.tensor([prompt]), max_new_tokens=4)[0, 3:].tolist()
    llama = Llama(files["BF16"], 16, frozenset([0, expected[-1]]), 0, flash_attention)
    engine = functools.partial(process.call, llama.answer)
    engine([[9, 11, 2, 17]], 8)
    assert engine([prompt], 12).tokens == [expected]
    assert engine([prompt], 2).tokens == [expected[:2]]


def test_another_family_is_sent_to_the_official_converter(tmp_path):
    with pytest.raises(ValueError, match="convert_hf_to_gguf"):
        write_gguf_files(stock_model("qwen2"), ["BF16"], tmp_path)
