"""Turns what a processor returns for texts with images into prompts with spans."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..backbone.adapter import Backbone
from ..checks import check_no_audio_or_video
from ..engine.row import Prompt
from ..engine.spans import Span
from ..runners.image_probe import why_images_differ
from ..vision.families import FAMILY_NAMES, Image
from ..vision.inputs import image_inputs_in, images_in, positions_of, runs_of, sees_itself, unknown_input
from ..vision.tower import Tower

NOT_CACHED = object()  # As a `cache_scope`, it keeps the images out of the cache.


def why_no_images(model: Any) -> str | None:
    """Returns why a model reads no images, or None if it reads them. The first call runs the probe."""
    tower: Tower | None = model.tower
    if tower is None:
        return (
            f"it has no vision tower. Only those of {FAMILY_NAMES} are kept, and not from a GGUF file. "
            "A checkpoint from before format 5 has none either, so convert its stock model again"
        )
    verdicts = model.runtime.image_verdicts
    if tower not in verdicts:
        verdicts[tower] = tower.why_unfit(model.parts.backbone) or why_images_differ(tower, model.parts)
    return verdicts[tower]


def check_reads_images(model: Any, pixels: Mapping[str, Any]) -> None:
    """Raises `ValueError` unless the model can take these inputs."""
    if reason := why_no_images(model):
        raise ValueError(f"This model reads only text, and was given {max(pixels)}: {reason}.")


def image_prompt(model: Any, inputs: Mapping[str, Any], cache_scope: Hashable = None) -> Prompt:
    """Returns the prompt for what the processor has made of one text. The tower runs when a span's `embed` is called.

    Embeddings are shared only between calls with an equal `cache_scope`. Raises `ValueError` for unfit inputs.
    """
    check_no_audio_or_video(inputs)
    ids = torch.as_tensor(inputs["input_ids"])
    ids = ids.reshape(-1, ids.shape[-1])
    if len(ids) != 1:
        raise ValueError(f"A prompt is one text, got {len(ids)}.")
    prompt = Prompt(ids[0].tolist(), ids[0].tolist())
    pixels = image_inputs_in(inputs)
    if not pixels:
        return prompt
    check_reads_images(model, pixels)
    if obstacle := obstacle_in_images(model, ids, inputs):
        raise ValueError(f"A prompt cannot have {obstacle}.")
    return with_images(model, [prompt], inputs, cache_scope)[0]


def obstacle_in_images(model: Any, ids: Tensor, inputs: Mapping[str, Any]) -> str | None:
    """Returns what only the stock model can honour in the processor's `inputs` for these (rows, length) `ids`."""
    tower: Tower = model.tower
    if name := unknown_input(tower, image_inputs_in(inputs)):
        return name
    if (name := tower.family.token_types) is None:
        return None
    if inputs.get(name) is None:
        return f"images without {name}"
    types = torch.as_tensor(inputs[name], device=ids.device).long()
    if not torch.equal(types.flatten(), (ids == placeholder_of(model)).long().flatten()):
        return f"{name} of your own"
    return None


def placeholder_of(model: Any) -> int:
    """Returns the id that stands for each token of an image, in a model with a tower."""
    return model.tower.config(Backbone(model.backbone)).image_token_id


def has_placeholders(model: Any, ids: Tensor | None) -> bool:
    return bool(model.tower and ids is not None and (ids == placeholder_of(model)).any())


def with_images(model: Any, prompts: list[Prompt], inputs: Mapping[str, Any], cache_scope: Hashable) -> list[Prompt]:
    """Returns the `prompts` of all the processor's texts, with their spans and positions."""
    tower: Tower = model.tower
    backbone = model.parts.backbone
    images = images_in(tower, backbone, image_inputs_in(inputs))
    texts = [torch.tensor(prompt.text, dtype=torch.long) for prompt in prompts]
    placeholder = placeholder_of(model)
    marks = [text == placeholder for text in texts]
    if sum(prompt.tokens.count(placeholder) for prompt in prompts) == sum(image.num_tokens for image in images):
        for prompt, mark in zip(prompts, marks, strict=True):
            mark[: -len(prompt.tokens)] = False  # The images that a given cache holds need not come again.
    version = tower.version(backbone)
    is_two_way = sees_itself(tower, backbone)
    embedders = {image.digest: _embedder(model, image, version, cache_scope) for image in images}

    results = []
    for prompt, text, runs in zip(prompts, texts, runs_of(marks, images), strict=True):
        own, images = images[: len(runs)], images[len(runs) :]
        if tower.family.token_types and not _are_apart(runs):
            raise ValueError("This model needs a token between two images, and none within one.")
        cached = len(prompt.text) - len(prompt.tokens)
        spans = []
        for image, stretches in zip(own, runs, strict=True):
            spans += _spans_of(stretches, cached, version + image.digest, embedders[image.digest], is_two_way)
        positions = None
        if own and backbone.position_axes > 1:
            grids = [image.inputs["image_grid_thw"] for image in own]
            positions = positions_of(tower, backbone, text, grids)[:, cached:]
        results.append(dataclasses.replace(prompt, spans=tuple(spans), positions=positions))
    return results


def _spans_of(
    stretches: list[range], cached: int, identity: bytes, embed: Callable[[], Tensor], is_two_way: bool
) -> list[Span]:
    """Returns the spans of an image that fills these `stretches` of a text, as far as they are not `cached`."""
    spans = []
    offset = 0
    for stretch in stretches:
        if is_two_way and stretch.start < cached < stretch.stop:
            raise ValueError("The given cache ends within an image whose tokens see each other.")
        start = max(stretch.start, cached)
        rows = slice(offset + start - stretch.start, offset + len(stretch))
        offset += len(stretch)
        if start < stretch.stop:
            key = hashlib.sha256(identity + repr(rows).encode()).digest()
            spans.append(
                Span(start - cached, stretch.stop - start, key, functools.partial(_part_of, embed, rows), is_two_way)
            )
    return spans


def _are_apart(runs: list[list[range]]) -> bool:
    """Whether each image is one stretch, which touches no other. The stock model tells its images apart by that."""
    are_whole = all(len(stretches) == 1 for stretches in runs)
    return are_whole and all(first[0].stop < second[0].start for first, second in itertools.pairwise(runs))


def _part_of(embed: Callable[[], Tensor], rows: slice) -> Tensor:
    return embed()[rows]


def _embedder(model: Any, image: Image, version: bytes, cache_scope: Hashable) -> Callable[[], Tensor]:
    """Returns a function that gives an image's embeddings, and runs the tower at most once."""
    tower, backbone, cache = model.tower, model.parts.backbone, model.runtime.image_cache
    key = cache_scope, version, image.digest

    @functools.cache
    def embed() -> Tensor:
        if cache_scope is NOT_CACHED:
            return tower.embed(backbone, image)
        embeds = cache.get(key)
        if embeds is None:
            embeds = tower.embed(backbone, image)
            cache.put(key, embeds, embeds.nbytes)
        return embeds

    return embed
