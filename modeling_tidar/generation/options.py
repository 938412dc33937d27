"""The arguments that TiDAR adds to `generate` and `generate_batch`."""

import warnings
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from ..checks import check_choice
from ..drafting.options import Options

_DRAFTING_NAMES = ("drafting", "draft_lookup", "draft_slots", "beta")
OPTION_NAMES = (*_DRAFTING_NAMES, "runner", "prefix_cache", "cache_salt")
RUNNERS = ("auto", "plain", "native", "compiled")


def option_values(given: Mapping[str, Any], *configs: GenerationConfig | None) -> dict[str, Any]:
    """Returns each option as `given`, or else from the first of `configs` that has it, or else None."""
    values = {name: [given.get(name), *(getattr(config, name, None) for config in configs)] for name in OPTION_NAMES}
    return {name: next((value for value in found if value is not None), None) for name, found in values.items()}


def read_options(config: GenerationConfig, block_size: int) -> tuple[Options, str]:
    """Returns the checked drafting options of a generation config, and the runner that it asks for."""
    values = option_values({}, config)
    runner = "auto" if values["runner"] is None else values["runner"]
    check_choice("runner", runner, RUNNERS)
    return Options.checked(block_size, *(values[name] for name in _DRAFTING_NAMES)), runner


def decline(options: Options, runner: str, obstacle: str, is_hidden: bool = False) -> None:
    """Says that `obstacle` leaves the call to stock decoding: under `auto`, only if it `is_hidden` from the caller."""
    if options.beta < 1:
        raise ValueError(f"beta={options.beta} cannot go with {obstacle}.")
    if runner != "auto":
        raise ValueError(f"runner={runner!r} cannot go with {obstacle}, which only stock decoding can honour.")
    if options.layout not in ("auto", "off") or (options.layout == "auto" and is_hidden):
        warnings.warn(f"drafting={options.layout!r} cannot go with {obstacle}: not drafting.", stacklevel=2)
