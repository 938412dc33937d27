"""Tiny vision-language models, and inputs for them that Transformers' own image processors have made."""

import inspect

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tiny import ROLLS_BACK, left_padded, stock_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

PLACEHOLDER = 23
BREAK = 22  # It ends each row of an image for Mistral 3.
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_SQUARE = _VISION | {"image_size": 16, "patch_size": 4}
_GEMMA4 = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 6, "global_head_dim": 16}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "use_bidirectional_attention": "vision"}
_GEMMA4 |= {"vocab_size_per_layer_input": 24, "hidden_size_per_layer_input": 8}
_QWEN = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
_QWEN |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_QWEN["rope_parameters"] = {
    "rope_type": "default",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.5,
    "mrope_section": [3, 3, 2],
    "mrope_interleaved": True,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_EXPERTS["shared_expert_intermediate_size"] = 32
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
_QWEN_VISION |= {"patch_size": 4, "num_position_embeddings": 16}
_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
_GRID = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
# The family and the settings of the language model, those of the tower and of the whole, and the image processor's.
KINDS = {
    "idefics3": ("llama", {}, _SQUARE, {"scale_factor": 2}, "Idefics3", _TILES),
    "smolvlm": ("llama", {}, _SQUARE, {"scale_factor": 2}, "SmolVLM", _TILES),
    "mistral3": (
        "mistral",
        {},
        _VISION | {"model_type": "pixtral", "image_size": 32, "patch_size": 4, "head_dim": 16},
        {},
        "Pixtral",
        {"size": {"longest_edge": 32}, "patch_size": 8},
    ),
    "gemma3": ("gemma3_text", {}, _SQUARE, {"mm_tokens_per_image": 4}, "Gemma3", {"size": {"height": 16, "width": 16}}),
    "gemma4": (
        "gemma4_text",
        _GEMMA4,
        _VISION | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 64, "patch_size": 2},
        {},
        "Gemma4",
        {"patch_size": 2, "max_soft_tokens": 70},
    ),
    "qwen3_5": ("qwen3_5_text", _QWEN, _QWEN_VISION, {}, "Qwen2VL", _GRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN | _EXPERTS, _QWEN_VISION, {}, "Qwen2VL", _GRID),
}
FIVE = ("idefics3", "mistral3", "gemma3", "gemma4", "qwen3_5")
_TOKEN_TYPES = {"gemma3": "token_type_ids"} | dict.fromkeys(("gemma4", "qwen3_5", "qwen3_5_moe"), "mm_token_type_ids")


def vision_model(kind="idefics3", **text_settings):
    """Returns a stock model that never writes the placeholder, which stock decoding could not read back."""
    family, settings, vision, more, *_ = KINDS[kind]
    if kind not in CONFIG_MAPPING or (kind.startswith("qwen") and not ROLLS_BACK):
        pytest.skip("needs a newer Transformers")
    settings = {"pad_token_id": 0, "max_position_embeddings": 400} | settings | text_settings
    text_config = stock_model(family, **settings).config.to_dict()
    name = "image_token_index" if kind in ("mistral3", "gemma3") else "image_token_id"
    config = CONFIG_MAPPING[kind](text_config=text_config, vision_config=vision, **more, **{name: PLACEHOLDER})
    whole = AutoModelForImageTextToText.from_config(config)
    for weight in whole.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    whole.generation_config.update(pad_token_id=0, eos_token_id=None, suppress_tokens=[PLACEHOLDER])
    return whole.eval()


def picture(width=24, height=16):
    pixels = torch.randint(256, (height, width, 3)).numpy().astype(np.uint8)
    return Image.fromarray(pixels)


def image_processor(kind):
    *_, name, settings = KINDS[kind]
    try:
        return getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    except ImportError:
        pytest.skip("in this Transformers, the image processor needs torchvision")


def _pixels(whole, pictures):
    """Takes a list of pictures for each text."""
    kind = whole.config.model_type
    is_nested = kind in ("idefics3", "smolvlm")
    given = pictures if is_nested else [one for group in pictures for one in group]
    found = image_processor(kind)(given, return_tensors="pt")
    taken = inspect.signature(whole.forward).parameters
    return {name: torch.as_tensor(value) for name, value in found.items() if name in taken}


@torch.no_grad()
def _placeholders(whole, one):
    """Returns the ids that stand for a picture. The stock tower says how many those are."""
    pixels = _pixels(whole, [[one]])
    features = whole.model.get_image_features(**pixels, return_dict=True).pooler_output
    count = sum(part.shape[:-1].numel() for part in features)
    if whole.config.model_type != "mistral3":
        return [PLACEHOLDER] * count
    rows = int(pixels["image_sizes"][0, 0]) // 8
    return ([PLACEHOLDER] * (count // rows) + [BREAK]) * rows


def inputs_for(whole, *texts):
    """Returns what a processor would for these texts, each of which is a list of ids and pictures."""
    rows = [
        [token for part in text for token in ([part] if isinstance(part, int) else _placeholders(whole, part))]
        for text in texts
    ]
    inputs = left_padded([torch.tensor(row) for row in rows])
    if name := _TOKEN_TYPES.get(whole.config.model_type):
        inputs[name] = (inputs["input_ids"] == PLACEHOLDER).long()
    return inputs | _pixels(whole, [[part for part in text if not isinstance(part, int)] for text in texts])


def idefics3_processor():
    """Returns a whole processor. Its ids are below 64, and `<image>` is `PLACEHOLDER`."""
    words = ["<pad>", "<end>", "?", ":", *"abcdefghijklmnopqrs", "<image>"]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", padding_side="left")
    template = (
        "{% for m in messages %}: {% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}<end> {% endfor %}"
        "{% if add_generation_prompt %}: {% endif %}"
    )
    return transformers.Idefics3Processor(
        image_processor("idefics3"), tokenizer, image_seq_len=4, chat_template=template
    )
