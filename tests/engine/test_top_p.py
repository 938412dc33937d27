"""The short cut for top-p gives the bits of Transformers' own processors."""

import pytest
import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from modeling_tidar.engine.top_p import process


@pytest.mark.parametrize("top_k", [1, 50, 3000, 10_000])
@pytest.mark.parametrize(("top_p", "kept"), [(0.0, 1), (0.5, 1), (0.95, 1), (0.3, 60), (1.0, 1)])
def test_scores_with_many_ties_come_out_the_same(top_k, top_p, kept):
    warpers = [TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p, min_tokens_to_keep=kept)]
    processors, ids = LogitsProcessorList(warpers), torch.zeros(1, 1, dtype=torch.long)
    rows = [(torch.randn(1, 5003) * scale).bfloat16().float() for scale in (0.0, 0.1, 1.0, 4.0, 30.0)]
    rows += [torch.randn(1, 5003) * scale for scale in (0.1, 1.0, 4.0)]
    rows += [rows[2].index_fill(1, torch.tensor([7]), odd) for odd in (torch.nan, torch.inf, -torch.inf)]
    for scores in (*rows, torch.full((1, 9), -torch.inf)):
        torch.testing.assert_close(
            process(processors, ids, scores), processors(ids, scores), atol=0, rtol=0, equal_nan=True
        )
