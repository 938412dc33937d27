"""The compiled runner's operators keep the promises that they make to the compiler."""

import pytest
import torch
from tiny import DEVICES
from torch import nn
from torch.library import opcheck

from modeling_tidar.model.drafter import LoRA
from modeling_tidar.namespace import NAMESPACE
from modeling_tidar.runners.compiled.attention import paged_attention
from modeling_tidar.runners.compiled.native_products import NativeProjection, native_product
from modeling_tidar.runners.compiled.projections import lora_product

IS_MASK = [torch.tensor([False, True, True]), torch.empty(0, dtype=torch.bool)]


def test_these_are_all_of_them():
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith(f"{NAMESPACE}::")}
    assert names == {f"{NAMESPACE}::{name}" for name in ("paged_attention", "lora_product", "native_product")}


@pytest.mark.parametrize("device", DEVICES)
def test_attention(device):
    written, table = torch.tensor([4, 5, 7, 1]), torch.tensor([[2, 3, 4, 5], [6, 0, 7, 0]])
    tensors = torch.randn(4, 6, 8), torch.randn(4, 2, 2, 8), torch.randn(9, 2, 2, 8), written, table
    opcheck(paged_attention, (*(tensor.to(device) for tensor in (*tensors, torch.randn(2, 1, 2, 4))), 0.3))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_mask", IS_MASK)
def test_the_product_with_a_lora(device, is_mask):
    hidden, first, second, down, up = (
        torch.randn(n, m, device=device) for n, m in ((3, 8), (5, 8), (2, 8), (4, 8), (7, 4))
    )
    opcheck(lora_product, (hidden, [first, second], down, up, is_mask.to(device)))


@pytest.mark.parametrize("is_mask", [*IS_MASK, None])
def test_the_native_product(is_mask):
    projection = NativeProjection([nn.Linear(8, 5)], LoRA(torch.randn(8, 8), torch.randn(5, 8), [5]))
    projection.load()
    opcheck(native_product, (torch.randn(3, 8), is_mask, projection.number, 5))
