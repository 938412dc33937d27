"""Shows a benchmark's result as a table or a plot."""

from typing import Any


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows]
    return "\n".join("  ".join(line) for line in lines)


def _cells(figures: dict[str, Any]) -> list[str]:
    per_forward = figures["tokens_per_forward"]
    return [
        f"{figures['tokens_per_second']:.1f}",
        f"{figures['speedup']:.2f}x",
        f"{per_forward:.2f}" if per_forward else "-",
        f"{figures['equal_answers']:.0%}",
        f"{figures['first_token_ms']:.0f}",
    ]


def as_text(result: dict[str, Any]) -> str:
    rows = [["", "tokens/s", "over stock", "tokens/forward", "equal answers", "first token, ms"]]
    notes = []
    for figures in result["engines"].values():
        rows.append([figures["description"], *_cells(figures)])
        if len(figures["categories"]) > 1:
            rows += [["  " + " ".join(name.split()), *_cells(own)] for name, own in figures["categories"].items()]
        if len(ratios := figures["speedup_by_repeat"]) > 1 and figures is not result["engines"]["stock"]:
            notes.append(
                f"{figures['description']}: {min(ratios):.2f}x to {max(ratios):.2f}x over {len(ratios)} repeats"
            )
    if (share := result.get("stock_equal_in_padded_batches")) is not None:
        notes.append(f"Stock generate in padded batches gives {share:.0%} of its own answers.")
    notes += [f"Peak memory, {way}: {peak:.0f} MB" for way, peak in result.get("peak_memory_mb", {}).items()]
    settings = ", ".join(f"{name}={value}" for name, value in result["settings"].items())
    return "\n\n".join(filter(None, [settings, _table(rows), "\n".join(notes)]))


def draw(result: dict[str, Any], path: str) -> None:
    """Draws each engine's speed over stock `generate`, with the range over repeats."""
    from matplotlib.figure import Figure

    engines = sorted(result["engines"].values(), key=lambda figures: figures["speedup"])
    names, ratios = [figures["description"] for figures in engines], [figures["speedup"] for figures in engines]
    figure = Figure(figsize=(8, 1 + 0.35 * len(engines)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(names, ratios, color=["#2b6cb0" if name.startswith("TiDAR") else "#a0aec0" for name in names])
    spreads = [figures["speedup_by_repeat"] for figures in engines]
    axes.hlines(names, list(map(min, spreads)), list(map(max, spreads)), color="black")
    axes.bar_label(bars, fmt="%.1fx", padding=4)
    axes.set_xlabel("tokens a second, over stock generate")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
