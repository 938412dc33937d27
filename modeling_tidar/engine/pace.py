"""Sizes the chunks of a prefill by time, so that it holds up the rows that decode only for a moment."""

# A prefill's first chunk beside such rows, and its least. Smaller ones would spend most of their time reading weights.
_LEAST_CHUNK = 16
# Chunks are multiples of this, which fills the tiles of the products.
_GRAIN = 4
_SMOOTHING = 0.2  # The weight of the latest step in the usual time.


class Pace:
    """Learns from the clock what a step takes without prompt tokens, and how many of those fit into `steps` of them.

    A token costs more the later it comes in a text, and a busy machine slows all. So each chunk follows from the last.
    """

    def __init__(self, steps: float) -> None:
        self._steps = steps
        self._usual_seconds: float | None = None
        self._chunk = float(_LEAST_CHUNK)

    @property
    def chunk(self) -> int:
        """The prompt tokens for the next step. There are none until a step without any has been timed."""
        return 0 if self._usual_seconds is None else int(self._chunk) // _GRAIN * _GRAIN

    def note_step(self, decoding_rows: int, prompt_tokens: int, seconds: float) -> None:
        usual = self._usual_seconds
        if not prompt_tokens:
            # One slow step, as when a draft model reads its prompt, must not license long pauses.
            self._usual_seconds = seconds if usual is None else usual + _SMOOTHING * (min(seconds, 2 * usual) - usual)
        if prompt_tokens and decoding_rows and usual is not None:
            self._chunk = max(_LEAST_CHUNK, prompt_tokens * self._steps * usual / seconds)
        else:
            self._chunk = _LEAST_CHUNK
