"""The native operators, against PyTorch's."""

import pytest
import torch
from processes import run_python
from torch import nn

from modeling_tidar.compiled.kernel import Arena, kernel_is_supported, load_kernel
from modeling_tidar.compiled.projections import NativeProjection
from modeling_tidar.drafter.weights import LowRank

pytestmark = pytest.mark.skipif(not kernel_is_supported(), reason="needs Linux on a CPU with AVX2")


@pytest.fixture(params=[1, 3])
def threads(request):
    load_kernel()
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("rows", [0, 1, 5, 14, 15, 47])
@pytest.mark.parametrize(("inputs", "outputs", "rank"), [(1, [1], 0), (33, [7, 50], 3), (576, [192, 64], 40)])
def test_products_of_any_size_equal_f_linear(rows, inputs, outputs, rank):
    layers = [nn.Linear(inputs, size, bias=size % 2 == 1).bfloat16() for size in outputs]
    hidden, is_mask = torch.randn(1, rows, inputs).bfloat16(), torch.rand(rows) < 0.5
    expected = torch.cat([layer(hidden).float() for layer in layers], dim=-1)
    update = None
    if rank:
        down, up = torch.randn(rank, inputs) * inputs**-0.5, torch.randn(sum(outputs), rank) * rank**-0.5
        update = LowRank(down.bfloat16(), up.bfloat16(), outputs)
        expected += hidden.float() @ update.down.float().T @ update.up.float().T * is_mask[:, None]
    found = torch.cat(NativeProjection(layers, update, Arena())(hidden, is_mask), dim=-1)
    torch.testing.assert_close(found.float(), expected, atol=0.02, rtol=0.01)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(("heads", "shared", "width"), [(9, 3, 64), (2, 2, 32), (20, 1, 96)])
@pytest.mark.parametrize(("rows", "slots", "entries"), [(1, 1, 0), (1, 2, 7), (3, 5, 130), (1, 37, 0), (2, 17, 8)])
def test_attention_equals_a_masked_softmax(heads, shared, width, rows, slots, entries):
    query = 2 * torch.randn(rows * slots, heads, width).bfloat16().transpose(0, 1)
    key, value = torch.randn(2, shared, rows * slots, width).bfloat16()
    store = torch.randn(4, rows, shared, 140, width).bfloat16()
    seen = torch.rand(rows, 1, slots, entries + slots) < 0.5
    seen[..., entries:] |= torch.eye(slots, dtype=torch.bool)
    found = torch.ops.tidar_native.attention(query, key, value, store, seen.mT.contiguous(), 1, 0.2)
    for row in range(rows):
        own = slice(row * slots, (row + 1) * slots)
        keys, values = (
            torch.cat([store[i, row, :, :entries], fresh[:, own]], 1).float().repeat_interleave(heads // shared, 0)
            for i, fresh in ((2, key), (3, value))
        )
        scores = (query[:, own].float() @ keys.mT * 0.2).masked_fill(~seen[row], -torch.inf)
        expected = (scores.softmax(-1) @ values).transpose(0, 1)
        torch.testing.assert_close(found[own].float(), expected, atol=0.02, rtol=0.01)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the tests above have run on AVX2")
def test_the_kernel_for_avx2_passes_these_tests_too(tmp_path):
    arguments = ["-m", "pytest", "-p", "no:cacheprovider", __file__]
    assert " passed, 1 skipped" in run_python(*arguments, folder=tmp_path, ATEN_CPU_CAPABILITY="avx2")
