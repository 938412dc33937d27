"""Shows a benchmark's result as tables."""

from typing import Any

# The heading and the format of each figure. A table has the columns that any of its rows has a value for.
_COLUMNS = {
    "tokens_per_second": ("tokens/s", "{:.1f}"),
    "speedup": ("over stock", "{:.2f}x"),
    "over_llama_cpp": ("over llama.cpp", "{:.2f}x"),
    "tokens_per_forward": ("tokens/forward", "{:.2f}"),
    "equal_answers": ("equal answers", "{:.0%}"),
    "first_token_ms": ("first token, ms", "{:.0f}"),
    "mean_kl": ("mean", "{:.2e}"),
    "kl_99th_percentile": ("99th percentile", "{:.2e}"),
    "same_top_token": ("same top token", "{:.1%}"),
    "tokens": ("tokens", "{}"),
    "first_token_seconds": ("first token, s", "{:.2f}"),
    "over_one_at_a_time": ("over one at a time", "{:.2f}x"),
    "over_off": ("over off", "{:.2f}x"),
    "busy_tokens_per_second": ("when busy", "{:.1f}"),
    "slowdown": ("slower by", "{:.2f}x"),
    "weights_mb": ("weights, MB", "{:.0f}"),
    "read_ms": ("reading them, ms", "{:.2f}"),
    "step_ms": ("step, ms", "{:.2f}"),
    "step_over_read": ("step over reading", "{:.2f}x"),
    "python_share": ("Python's share", "{:.1%}"),
    "load_seconds": ("loading, s", "{:.2f}"),
    "wait_seconds": ("then to the first token, s", "{:.2f}"),
    "peak_mb": ("peak, MB", "{:.0f}"),
    "times_stock": ("times stock", "{:.2f}x"),
}
TITLES = {
    "kl": "KL divergence from float32",
    "long-prompt": "A long prompt",
    "requests": "Many requests at once",
    "busy": "Another process on one core",
    "step": "A step, and its limit",
    "start": "The start of a process",
    "memory": "Peak memory",
}


def _table(title: str, figures: list[dict[str, Any]]) -> str:
    keys = [key for key in figures[0] if key in _COLUMNS and any(own[key] is not None for own in figures)]
    rows = [[title, *(_COLUMNS[key][0] for key in keys)]]
    for own in figures:
        cells = ["-" if own[key] is None else _COLUMNS[key][1].format(own[key]) for key in keys]
        rows.append([own["description"], *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def _speed_rows(engines: dict[str, Any]) -> list[dict[str, Any]]:
    rows = []
    for figures in engines.values():
        rows.append(figures)
        if len(categories := figures["categories"]) > 1:
            rows += [own | {"description": "  " + " ".join(name.split())} for name, own in categories.items()]
    return rows


def _notes(result: dict[str, Any]) -> list[str]:
    engines, notes = result["engines"], []
    most = max(figures["prompts"] for figures in engines.values())
    if "stock" in engines and (count := engines["stock"]["prompts"]) < most:
        notes.append(f"Stock generate answered {count} of the {most} prompts. Comparisons with it cover only those.")
    if "sampled" in engines:
        share = engines["sampled"]["tokens_per_second"] / engines["tidar"]["tokens_per_second"]
        notes.append(f"{engines['sampled']['description']}: {share:.2f} of TiDAR's speed")
    for name, figures in engines.items():
        if len(ratios := figures["speedup_by_repeat"]) > 1 and name != "stock":
            notes.append(
                f"{figures['description']}: {min(ratios):.2f}x to {max(ratios):.2f}x over {len(ratios)} repeats"
            )
    if (equal := result.get("stock_equal_in_padded_batches")) is not None:
        notes.append(f"Stock generate in padded batches gives {equal:.0%} of its own answers.")
    return notes


def as_text(result: dict[str, Any]) -> str:
    parts = [", ".join(f"{name}={value}" for name, value in result["settings"].items())]
    if "engines" in result:
        parts += [_table("", _speed_rows(result["engines"])), "\n".join(_notes(result))]
    parts += [_table(title, list(result[name].values())) for name, title in TITLES.items() if name in result]
    return "\n\n".join(filter(None, parts))
