"""Where the commands run a model on a machine with a GPU."""

import argparse

import pytest
import torch
from tiny import convert

from modeling_tidar.cli import models


@pytest.mark.parametrize(
    ("family", "flags", "small", "expected"),
    [
        ("llama", {}, 10**9, "cpu"),
        ("llama", {}, 1000, "cuda"),
        ("opt", {}, 10**9, "cuda"),
        ("llama", {"tune": True}, 10**9, "cuda"),
        ("llama", {"device": "cuda"}, 10**9, "cuda"),
        ("llama", {"weights": "int4"}, 1000, "cpu"),
    ],
)
def test_a_small_model_stays_with_the_native_runner(family, flags, small, expected, monkeypatch):
    model, args = convert(family), argparse.Namespace(**{"device": None, "weights": None, "tune": False} | flags)
    model.runtime.why_not_native()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(models, "_SMALL_MODEL_BYTES", small)
    assert models._device(model, args) == expected
