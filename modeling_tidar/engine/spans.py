"""Spans: stretches of a prompt, such as images, that come as embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..drafting.plan import Embedded


@dataclass(frozen=True)
class Span:
    """A run of a prompt's tokens that are only placeholders. Their ids need not be in the vocabulary.

    Attributes:
        start: The index of the first in `Prompt.tokens`.
        length: Their number.
        key: A cryptographic digest that stands for the embeddings. Without one, the span matches no other.
        embed: Returns the (length, width) embeddings, as the decoder takes them for `inputs_embeds`. It is called when
            a step first prefills some of the span, and again after a preemption. An error fails that request alone.
        sees_itself: Whether its tokens see each other both ways, in the layers where the backbone allows that. A token
            must follow such a span.
    """

    start: int
    length: int
    key: bytes | None
    embed: Callable[[], Tensor]
    sees_itself: bool = False

    @property
    def end(self) -> int:
        """The index just past its last token."""
        return self.start + self.length

    def embedded(self, width: int | None) -> Embedded:
        """Computes its embeddings. Raises `ValueError` unless there is one of this `width` for each token."""
        embeds = self.embed()
        if embeds.ndim != 2 or embeds.shape != (self.length, width or embeds.shape[1]):
            raise ValueError(
                f"A span of {self.length} placeholders got embeddings of the shape {tuple(embeds.shape)}, "
                f"and the model's are {width} wide."
            )
        return Embedded(self.start, embeds, self.sees_itself)


def check_spans(spans: Sequence[Span], length: int) -> None:
    """Raises `ValueError` unless the spans lie one after the other within a prompt of `length` tokens."""
    end = 0
    for span in spans:
        if not end <= span.start < span.end <= length:
            raise ValueError("The spans of a prompt must not be empty, and must lie within it one after the other.")
        end = span.end
    if end == length and spans[-1].sees_itself:
        raise ValueError("The prompt ends within an image whose tokens see each other. A token must follow it.")


def outside_spans(tokens: list[int], spans: Sequence[Span]) -> list[int]:
    """Returns the tokens that are no placeholders."""
    text: list[int] = []
    end = 0
    for span in spans:
        text += tokens[end : span.start]
        end = span.end
    return text + tokens[end:]
