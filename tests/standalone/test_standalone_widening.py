"""The standalone file reads quantized weights as the package's C++ does."""

import pytest
from carried import as_standalone, standalone
from safetensors.torch import load_file, save_file
from tiny import stock_model
from torch.testing import assert_close

from modeling_tidar import TiDARForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore:Without the package")


def quantized(folder, family="llama", weights="int4", **settings):
    stock_model(family, **settings).save_pretrained(folder / "stock")
    return TiDARForCausalLM.from_backbone(folder / "stock", weights=weights)


@pytest.mark.parametrize("weights", ["int4", "int8"])
@pytest.mark.parametrize(("family", "is_tied"), [("llama", False), ("llama", True), ("gpt2", True), ("mixtral", False)])
def test_weights_are_widened_to_the_packages_values_and_saved_so(tmp_path, family, is_tied, weights):
    model = quantized(tmp_path, family, weights, tie_word_embeddings=is_tied)
    with pytest.warns(UserWarning, match="quantized weights are widened"):
        alone = as_standalone(model, tmp_path / "small")
    assert_close(alone.backbone.state_dict(), model.to_backbone().state_dict())
    alone.save_pretrained(tmp_path / "wide")
    assert_close(TiDARForCausalLM.from_pretrained(tmp_path / "wide").state_dict(), alone.state_dict())


@pytest.mark.parametrize("part", ["int4", "numbers", "column_scales"])
def test_a_lost_part_of_a_weight_is_an_error(tmp_path, part):
    quantized(tmp_path).save_pretrained(folder := tmp_path / "small")
    tensors = load_file(folder / "model.safetensors")
    del tensors[f"backbone.model.layers.0.mlp.up_proj.weight.{part}"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks the tensor .*up_proj\.weight"):
        standalone.TiDARForCausalLM.from_pretrained(folder)
