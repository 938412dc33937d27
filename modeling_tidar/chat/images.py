"""Turns a chat with images into a prompt. Each image goes through the processor alone, which never sees a user's text.

So a request has one image decoded at a time, and a later turn of its chat finds the earlier images ready.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..checkpoints.tower_files import load_processor
from ..data.chats import Turn
from ..data.images import ImageFile
from ..data.parts import image_mark, image_numbers
from ..data.rendering import Template
from ..data.text import special_tokens_around
from ..engine.row import Prompt
from ..engine.spans import Span
from ..generation.image_cache import ImageCache
from ..generation.images import NOT_CACHED, image_prompt, why_no_images
from ..internals import count_image_tokens
from ..modeling_tidar import TiDARForCausalLM

# The embeddings of the latest images. Those of a photo take between 1 and 100 MB.
_KEPT_BYTES = 512 * 1024**2


@dataclass(frozen=True)
class ChatPrompt:
    """A chat's tokens. `spans` and `positions` are as in the engine's `Prompt`.

    Attributes:
        images: For each image, the indices of the tokens that the processor has made of its one placeholder.
    """

    tokens: list[int]
    spans: tuple[Span, ...] = ()
    positions: Tensor | None = None
    images: tuple[range, ...] = ()


def positions_up_to(length: int, positions: Tensor) -> Tensor:
    """Adds those of the text that follows to (axes, tokens) rotary positions, until there are `length`."""
    first = int(positions.max()) + 1 if positions.numel() else 0
    following = torch.arange(first, first + length - positions.shape[1], device=positions.device)
    return torch.cat([positions, following.expand(len(positions), -1)], dim=1)


def _find(run: list[int], tokens: list[int], start: int) -> int:
    """Returns the first index from `start` on at which `tokens` has this run."""
    while tokens[(start := tokens.index(run[0], start)) : start + len(run)] != run:
        start += 1
    return start


def _constant(embeds: Tensor) -> Tensor:
    return embeds


class ImageReader:
    """One thread at a time may call it. Its methods raise `ValueError` for an image that cannot be read.

    A chat's `turns` hold image marks, whose numbers are indices of its `files`. Chats that differ in their `owner`
    share nothing of their images, since the time would tell.

    Attributes:
        refusal: A sentence on why the model reads no images, if it reads none. Then no method may be called.
    """

    def __init__(self, model: TiDARForCausalLM, template: Template) -> None:
        self._model = model
        self._template = template
        reason = why_no_images(model)
        self.refusal = reason and f"This model reads no images: {reason}."
        # Each image as a prompt of its own. The model's cache goes by pixels, so a hit there would still need decoding.
        self._kept = ImageCache[Prompt](_KEPT_BYTES)

    @functools.cached_property
    def _processor(self) -> Any:
        """It has a tokenizer of its own, and so is loaded only for the first image."""
        assert self._model.tower is not None
        return load_processor(self._model.tower.processor_sources)

    @property
    def image_token(self) -> str:
        """What the chat template writes for an image."""
        return str(self._processor.image_token)

    def least_tokens(self, files: Sequence[ImageFile]) -> int:
        """Returns how many tokens images take at least. It decodes none."""
        processor = self._processor
        count = 0
        for file in files:
            with _naming(file):
                count += count_image_tokens(processor, *file.size)
        return count

    def count_tokens(
        self, template: Template, turns: list[Turn], tools: list[Any] | None, files: Sequence[ImageFile]
    ) -> int:
        """Returns the length of `prompt`, without running the tower."""
        expansions = [self._processed(files[number])["input_ids"][0].tolist() for number in image_numbers(turns)]
        return len(self._tokens(template, turns, tools, expansions))

    def prompt(
        self,
        template: Template,
        turns: list[Turn],
        tools: list[Any] | None,
        files: Sequence[ImageFile],
        owner: Hashable = None,
    ) -> ChatPrompt:
        """Runs the tower on each new image, so that no step of the engine has to wait for it."""
        if self._mismatch:
            raise ValueError(self._mismatch)
        alone = [self._embedded(files[number], owner) for number in image_numbers(turns)]
        tokens = self._tokens(template, turns, tools, [image.tokens for image in alone])
        spans: list[Span] = []
        places: list[range] = []
        positions = None
        for image in alone:
            # The text at either end of an image's tokens may have merged with the text around it.
            controls = [index for index, token in enumerate(image.tokens) if template.encoder.is_control(token)]
            first, end = controls[0], controls[-1] + 1
            start = _find(image.tokens[first:end], tokens, places[-1].stop if places else 0)
            places.append(range(start, start + end - first))
            spans += [replace(span, start=span.start - first + start) for span in image.spans]
            if image.positions is not None:
                positions = positions_up_to(start + 1, image.positions[:, :0] if positions is None else positions)
                moved = image.positions[:, first:end] - first + positions[:, start:]
                positions = torch.cat([positions[:, :start], moved], dim=1)
        if positions is not None:
            positions = positions_up_to(len(tokens), positions)
        return ChatPrompt(tokens, tuple(spans), positions, tuple(places))

    def _tokens(
        self, template: Template, turns: list[Turn], tools: list[Any] | None, expansions: list[list[int]]
    ) -> list[int]:
        """Returns a chat's tokens, with each image's `expansions` in the place of its placeholder."""
        tokenizer = template.tokenizer
        text, *rest = template.render(turns, tools, opens=True).split(self.image_token)  # A user's is escaped.
        if len(rest) != len(expansions):
            raise ValueError(f"The chat template shows {len(rest)} images, and the chat has {len(expansions)}.")
        for expansion, following in zip(expansions, rest, strict=True):
            text += str(self._processor.tokenizer.decode(expansion, clean_up_tokenization_spaces=False)) + following
        has_start = tokenizer.bos_token and text.startswith(tokenizer.bos_token)
        return ([] if has_start else special_tokens_around(tokenizer)[0]) + template.encoder.encode(text)

    def _process(self, image: Image.Image) -> Any:
        return self._processor(text=[self.image_token], images=[[image]], add_special_tokens=False, return_tensors="pt")

    def _processed(self, file: ImageFile) -> Any:
        image = file.decode()
        with _naming(file):
            return self._process(image)

    def _embedded(self, file: ImageFile, owner: Hashable) -> Prompt:
        """Returns the prompt that is one image alone. Its spans hold their embeddings, and no pixels."""
        assert self._model.tower is not None
        key = owner, self._model.tower.version(self._model.parts.backbone), file.digest()
        if kept := self._kept.get(key):
            return kept
        prompt = image_prompt(self._model, self._processed(file), NOT_CACHED)
        embeds = [span.embed() for span in prompt.spans]
        spans = [
            replace(span, embed=functools.partial(_constant, its))
            for span, its in zip(prompt.spans, embeds, strict=True)
        ]
        prompt = replace(prompt, spans=tuple(spans))
        self._kept.put(key, prompt, sum(its.nbytes for its in embeds))
        return prompt

    @functools.cached_property
    def _mismatch(self) -> str | None:
        """Compares the tokens of a sample chat with those that the processor itself gives it."""
        wide, tall = Image.new("RGB", (448, 56)), Image.new("RGB", (56, 448))
        parts = [{"type": "image", "image": wide}, {"type": "text", "text": "a"}, {"type": "image", "image": tall}]
        stock = self._processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            chat_template=self._template.tokenizer.get_chat_template(),
            add_generation_prompt=True,
            tokenize=True,
            return_tensors="pt",
        )
        turns = [{"role": "user", "content": f"{image_mark(0)}a{image_mark(1)}"}]
        expansions = [self._process(image)["input_ids"][0].tolist() for image in (wide, tall)]
        if self._tokens(self._template, turns, None, expansions) == stock[0].tolist():
            return None
        return "This model's processor gives an image other tokens in a chat than alone, so only `generate` takes one."


@contextlib.contextmanager
def _naming(file: ImageFile) -> Iterator[None]:
    """Processors fail in many ways on an odd shape, such as a single line of pixels."""
    try:
        yield
    except (ArithmeticError, LookupError, RuntimeError, ValueError) as error:
        width, height = file.size
        raise ValueError(f"The processor refuses {file.name}, of {width:,} by {height:,} pixels: {error}") from error
