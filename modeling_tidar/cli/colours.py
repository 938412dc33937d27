"""Shows where each token of an answer came from."""

import itertools

from transformers import PreTrainedTokenizerBase

_COLOURS = {"model": "\033[0m", "mask": "\033[32m", "lookup": "\033[36m"}


def _agree_until(start: str, text: str, index: int) -> int:
    """Returns the first place from `index` on where `start` differs from `text`, or ends."""
    while index < min(len(start), len(text)) and start[index] == text[index]:
        index += 1
    return index


def coloured(tokenizer: PreTrainedTokenizerBase, tokens: list[int], sources: list[str]) -> str:
    """Returns the text of `tokens`, with terminal colours for their `sources`, and a legend.

    A character that spans several tokens takes the colour of the one that completes it.
    """
    text = str(tokenizer.decode(tokens, skip_special_tokens=True))
    parts, shown, count = [], 0, 0
    for source, run in itertools.groupby(sources):
        count += len(list(run))
        # Tokens that stop within a character can garble those before it too. A character has at most four bytes.
        starts = [tokens[:length] for length in range(max(1, count - 3), count + 1)]
        end = max(_agree_until(start, text, shown) for start in tokenizer.decode(starts, skip_special_tokens=True))
        parts.append(_COLOURS[source] + text[shown:end])
        shown = end
    legend = "  ".join(colour + source for source, colour in _COLOURS.items())
    return f"{''.join(parts)}\n\n{legend}{_COLOURS['model']}"
