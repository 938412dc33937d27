"""Draws a benchmark's speeds: a group of bars for each precision."""

from pathlib import Path
from typing import Any

from .engines import DESCRIPTIONS

# From the top of a group down. Engines of other ways stand above these.
_COLOURS = {"llama.cpp": "#dd8a3c", "off": "#90b8e0", "tidar": "#2b6cb0"}
_GREY = "#a0aec0"


def groups_of(engines: dict[str, Any]) -> dict[str, list[str]]:
    """Returns the names of the engines by precision. Each group has its llama.cpp, which two groups may share."""
    groups: dict[str, list[str]] = {}
    for name, figures in engines.items():
        if not name.startswith("llama.cpp"):
            groups.setdefault(figures["precision"], []).extend(filter(None, [name, figures["peer"]]))
    drawn = {name for group in groups.values() for name in group}
    groups |= {figures["precision"]: [name] for name, figures in engines.items() if name not in drawn}
    ranks = {way: rank for rank, way in enumerate(_COLOURS)}
    return {
        precision: sorted(dict.fromkeys(group), key=lambda name: ranks.get(name.split(":")[0], -1))
        for precision, group in groups.items()
    }


def draw(result: dict[str, Any], path: str) -> None:
    """Draws tokens a second. TiDAR's bars also say how many times llama.cpp's speed that is."""
    from matplotlib.figure import Figure

    engines, settings = result["engines"], result["settings"]
    groups = groups_of(engines)
    sizes = [len(group) for group in groups.values()]
    figure = Figure(figsize=(8, 1 + 0.3 * sum(sizes) + 0.2 * len(sizes)), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=sizes)[:, 0]
    for axes, (precision, names) in zip(panels, groups.items(), strict=True):
        for place, name in enumerate(names):
            way, figures = name.split(":")[0], engines[name]
            bar = axes.barh(-place, figures["tokens_per_second"], color=_COLOURS.get(way, _GREY))
            ratio = figures["over_llama_cpp"] if way == "tidar" else None
            label = f"{figures['tokens_per_second']:.1f}" + (f"  ({ratio:.1f}x llama.cpp)" if ratio else "")
            if figures["prompts"] < settings["prompts"]:
                label += f"  (on {figures['prompts']} of {settings['prompts']} prompts)"
            axes.bar_label(bar, [label], padding=4)
        labels = [
            engines[name]["description"] if name.startswith("llama.cpp") else DESCRIPTIONS[name.split(":")[0]]
            for name in names
        ]
        axes.set_yticks([-place for place in range(len(names))], labels)
        axes.set_ylabel(precision, fontweight="bold", rotation=0, ha="right", va="center")
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[-1].set_xlim(0, 1.5 * max(figures["tokens_per_second"] for figures in engines.values()))
    panels[-1].set_xticks([])
    machine = f"{settings['cpu']}, {settings['threads']} threads" if settings["device"] == "cpu" else "GPU"
    figure.suptitle(f"Tokens a second: {Path(settings['model']).name}\n{machine}")
    figure.align_ylabels()
    figure.savefig(path, dpi=110)
