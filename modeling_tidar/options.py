"""The arguments that TiDAR adds to `generate`."""

import warnings
from dataclasses import dataclass
from typing import Self

from transformers import GenerationConfig

from .checks import check_choice, check_number

OPTION_NAMES = ("drafting", "draft_lookup", "draft_slots", "beta")
DRAFTING = ("auto", "quadratic", "linear", "tree", "off")
MAX_SLOTS = 4096


@dataclass(frozen=True)
class Options:
    """The checked options of one call. `slots` is the most that a step may hold."""

    drafting: str
    lookup: bool
    slots: int
    beta: float

    @classmethod
    def read(cls, config: GenerationConfig, block_size: int) -> Self:
        drafting, lookup, slots, beta = (getattr(config, name, None) for name in OPTION_NAMES)
        drafting = "auto" if drafting is None else drafting
        beta = 1.0 if beta is None else beta
        check_choice("drafting", drafting, DRAFTING)
        check_choice("draft_lookup", lookup, (True, False, None))
        check_number("beta", beta, 0, 1)
        if slots is not None:
            check_number("draft_slots", slots, 1, MAX_SLOTS, whole=True)
        if beta < 1:
            if drafting not in ("auto", "quadratic"):
                raise ValueError(f"beta={beta} needs a block on every token: use 'quadratic', not {drafting!r}.")
            drafting = "quadratic"
        needed = {"quadratic": block_size + block_size**2, "linear": 1 + block_size}.get(drafting, 1)
        if needed > (slots or MAX_SLOTS):
            raise ValueError(
                f"drafting={drafting!r} needs {needed} slots at block_size={block_size}, over the limit of "
                f"{slots or MAX_SLOTS}. Use drafting='auto' with beta=1."
            )
        slots = slots or {"tree": max(32, 4 * block_size), "off": 16}.get(drafting, MAX_SLOTS)
        return cls(drafting, drafting in ("auto", "tree") if lookup is None else lookup, slots, beta)

    def decline(self, obstacle: str) -> None:
        """Tells a caller who asked for more than `auto` that `obstacle` leaves the call to stock decoding."""
        if self.beta < 1:
            raise ValueError(f"beta={self.beta} cannot go with {obstacle}.")
        if self.drafting not in ("auto", "off") or (self.drafting == "auto" and obstacle == "use_cache=False"):
            warnings.warn(f"drafting={self.drafting!r} cannot go with {obstacle}: not drafting.", stacklevel=2)
