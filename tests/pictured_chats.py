"""Tiny models that read images, saved with whole processors, and files of images as people have them."""

import base64
import io

import pytest
import torch
import transformers
from pictured import KINDS, PLACEHOLDER, image_processor, picture, vision_model
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
# The placeholder, what a template writes for an image, and the other special tokens by their names.
_TOKENS = {
    "idefics3": (
        "<image>",
        "<image>",
        {},
        ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES],
    ),
    "mistral3": ("[IMG]", "[IMG]", {}, ["[IMG_BREAK]", "[IMG_END]"]),
    "gemma3": ("<soft>", "<boi>", {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}, []),
    "gemma4": (
        "<|image|>",
        "<|image|>",
        {"image_token": "<|image|>"} | {f"{name}_token": f"<{name}>" for name in ("boi", "eoi", "boa", "eoa", "audio")},
        ["<|video|>"],
    ),
    "qwen3_5": (
        "<|image_pad|>",
        "<|vision_start|><|image_pad|><|vision_end|>",
        {},
        ["<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    ),
}
VOCABULARY = 288


def template_for(image):
    """As Idefics3's, it shows content only if that is a list of parts."""
    return (
        "<s>{% for m in messages %}<turn>{{ m.role }}:{% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
        "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}"
    )


def _tokenizer(kind):
    """It has a token for each byte, and for two and three line ends, which merge with those around Gemma 3's images."""
    placeholder, _, named, others = _TOKENS[kind]
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    words.insert(PLACEHOLDER, placeholder)
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([placeholder, "<s>", "<turn>", "<end>", *named.values(), *others])
    special = {"bos_token": "<s>", "eos_token": "<end>", "pad_token": "<end>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named or None, **special)


def processor_for(kind):
    parts = {"tokenizer": _tokenizer(kind), "chat_template": template_for(_TOKENS[kind][1])}
    parts["image_processor"] = image_processor(kind)
    if kind == "idefics3":
        return transformers.Idefics3Processor(**parts, image_seq_len=4)
    if kind == "gemma3":
        return transformers.Gemma3Processor(**parts, image_seq_length=4)
    if kind == "qwen3_5" and "video_processor" not in transformers.Qwen3VLProcessor.get_attributes():
        return transformers.Qwen3VLProcessor(**parts)
    pytest.importorskip("torchvision")
    if kind == "mistral3":
        return transformers.PixtralProcessor(**parts, patch_size=4, spatial_merge_size=2)
    if kind == "qwen3_5":
        return transformers.Qwen3VLProcessor(**parts, video_processor=transformers.Qwen3VLVideoProcessor())
    others = {"feature_extractor": transformers.Gemma4AudioFeatureExtractor()}
    return transformers.Gemma4Processor(**parts, **others, video_processor=transformers.Gemma4VideoProcessor())


def save_pictured(folder, kind="idefics3"):
    """Returns the stock model, and its processor as a user loads it."""
    processor = processor_for(kind)
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 600}
    if "vocab_size_per_layer_input" in KINDS[kind][1]:
        sizes["vocab_size_per_layer_input"] = VOCABULARY
    stock = vision_model(kind, **sizes)
    stock.save_pretrained(folder)
    processor.save_pretrained(folder)
    return stock, transformers.AutoProcessor.from_pretrained(folder)


def file_of(image=None, format="PNG", **options):
    buffer = io.BytesIO()
    (image or picture()).save(buffer, format, **options)
    return buffer.getvalue()


def in_base64(data):
    return base64.b64encode(data).decode()


def url_of(data):
    return f"data:image/png;base64,{in_base64(data)}"


def stock_inputs(processor, *turns):
    """Each turn is a role, and then texts and the bytes of files."""

    def part(given):
        if isinstance(given, str):
            return {"type": "text", "text": given}
        return {"type": "image", "image": transformers.image_utils.load_image(Image.open(io.BytesIO(given)))}

    messages = [{"role": role, "content": list(map(part, parts))} for role, *parts in turns]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(messages, **options)


def messages_of(*turns):
    """Returns the same turns as the chat endpoint takes them."""

    def part(given):
        if isinstance(given, str):
            return {"type": "text", "text": given}
        return {"type": "image_url", "image_url": {"url": url_of(given), "detail": "auto"}}

    return [{"role": role, "content": list(map(part, parts))} for role, *parts in turns]


@torch.no_grad()
def stock_logprobs(stock, inputs, tokens):
    """Returns the log-probability of each of these tokens after the prompt."""
    inputs, more = dict(inputs), torch.tensor([tokens[:-1]], dtype=torch.long)
    following = {"input_ids": more, "attention_mask": torch.ones_like(more)}
    following |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), torch.zeros_like(more))
    for name in following.keys() & inputs.keys():
        inputs[name] = torch.cat([inputs[name], following[name]], dim=1)
    logits = stock(**inputs).logits[0, -len(tokens) :]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()
