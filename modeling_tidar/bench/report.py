"""Shows a benchmark's result as tables, or as a plot."""

from typing import Any

# The heading and the format of each figure. A table has the columns that any of its rows has a value for.
_COLUMNS = {
    "tokens_per_second": ("tokens/s", "{:.1f}"),
    "speedup": ("over stock", "{:.2f}x"),
    "over_one_at_a_time": ("over one at a time", "{:.2f}x"),
    "over_off": ("over off", "{:.2f}x"),
    "decoding_over_off": ("without prefill", "{:.2f}x"),
    "over_llama_cpp": ("over llama.cpp", "{:.2f}x"),
    "tokens_per_forward": ("tokens/forward", "{:.2f}"),
    "equal_answers": ("equal to stock", "{:.0%}"),
    "equal_to_off": ("equal to off", "{:.0%}"),
    "first_token_ms": ("first token, ms", "{:.0f}"),
    "step_ms": ("step, ms", "{:.1f}"),
    "mean_kl": ("mean", "{:.2e}"),
    "kl_99th_percentile": ("99th percentile", "{:.2e}"),
    "same_top_token": ("same top token", "{:.1%}"),
    "tokens": ("tokens", "{}"),
}
_TITLES = {"engines": "", "kl": "KL divergence from float32", "requests": "Several requests at once"}


def _table(title: str, table: dict[str, Any]) -> str:
    """Returns a line for each engine, and below it one for each category if there are several."""
    keys = [key for key in _COLUMNS if any(figures.get(key) is not None for figures in table.values())]
    rows = [[title, *(_COLUMNS[key][0] for key in keys)]]
    for engine in table.values():
        categories = {"  " + " ".join(name.split()): part for name, part in engine.get("categories", {}).items()}
        for label, figures in [(engine["description"], engine), *(categories.items() if len(categories) > 1 else ())]:
            cells = ["-" if figures[key] is None else _COLUMNS[key][1].format(figures[key]) for key in keys]
            rows.append([label, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def as_text(result: dict[str, Any]) -> str:
    settings, notes = result["settings"], []
    for name, figures in result.get("engines", {}).items():
        if (count := figures["prompts"]) < settings["prompts"]:
            notes.append(f"{figures['description']}: its figures and ratios cover only {count} of the prompts")
        if len(ratios := figures["speedup_by_repeat"]) > 1 and name != "stock":
            notes.append(f"{figures['description']}: {min(ratios):.2f}x to {max(ratios):.2f}x stock in the repeats")
    header = ", ".join(f"{name}={value}" for name, value in settings.items())
    tables = [_table(title, result[name]) for name, title in _TITLES.items() if name in result]
    return "\n\n".join([header, *tables, *notes])


def draw(result: dict[str, Any], path: str) -> None:
    """Draws a bar of tokens a second for each engine."""
    from matplotlib.figure import Figure

    engines, settings = list(result["engines"].values())[::-1], result["settings"]
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(engines)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row["description"] for row in engines], [row["tokens_per_second"] for row in engines])
    axes.bar_label(bars, fmt="%.1f", padding=4)
    axes.set(xlabel="tokens a second", xmargin=0.1)
    figure.suptitle(f"{settings['model']}\n{settings['cpu'] if settings['device'] == 'cpu' else 'GPU'}")
    figure.savefig(path)
