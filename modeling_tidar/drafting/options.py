"""How one request drafts."""

from dataclasses import dataclass
from typing import Self

from ..checks import check_choice, check_number

LAYOUTS = ("auto", "quadratic", "linear", "tree", "off")
MAX_SLOTS = 4096


@dataclass(frozen=True)
class Options:
    """The checked drafting options of a request.

    Attributes:
        layout: One of `LAYOUTS`. Users pass it as `drafting`.
        lookup: Whether the sources that need no drafter offer guesses: n-gram lookup and recycling.
        slots: The most slots that a row's tree and blocks may take in a step.
        beta: Below 1, tokens are picked from a mix of the AR logits and a mask's.
    """

    layout: str
    lookup: bool
    slots: int
    beta: float

    @classmethod
    def checked(
        cls,
        block_size: int,
        drafting: str | None = None,
        draft_lookup: bool | None = None,
        draft_slots: int | None = None,
        beta: float | None = None,
    ) -> Self:
        """Takes the options as users name them, and fills in the defaults. Raises `ValueError` for a bad one."""
        layout = "auto" if drafting is None else drafting
        beta = 1.0 if beta is None else beta
        check_choice("drafting", layout, LAYOUTS)
        check_choice("draft_lookup", draft_lookup, (True, False, None))
        check_number("beta", beta, 0, 1)
        if draft_slots is not None:
            check_number("draft_slots", draft_slots, 1, MAX_SLOTS, whole=True)
        if beta < 1:
            if layout not in ("auto", "quadratic"):
                raise ValueError(f"beta={beta} needs a block on every token: use 'quadratic', not {layout!r}.")
            layout = "quadratic"
        needed = {"quadratic": block_size + block_size**2, "linear": 1 + block_size}.get(layout, 1)
        if needed > (draft_slots or MAX_SLOTS):
            raise ValueError(
                f"drafting={layout!r} needs {needed} slots at block_size={block_size}, over the limit of "
                f"{draft_slots or MAX_SLOTS}. Use drafting='auto' with beta=1."
            )
        slots = draft_slots or {"tree": max(32, 4 * block_size), "off": 16}.get(layout, MAX_SLOTS)
        return cls(layout, layout in ("auto", "tree") if draft_lookup is None else draft_lookup, slots, beta)


NO_GUESSES = Options("off", lookup=False, slots=1, beta=1.0)
