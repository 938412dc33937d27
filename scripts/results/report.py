"""Shows an experiment's result as a Markdown table and as a plot."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

Runs = list[dict[str, float]]


@dataclass(frozen=True)
class Table:
    """Each row holds the figures of its runs, one for each seed.

    Attributes:
        columns: The figures to show, each with its number format.
        plotted: The columns that get a panel in the plot.
        curves: For a further panel, each row's training runs as (x, diffusion loss) points. `curve_axis` names x.
    """

    title: str
    rows: dict[str, Runs]
    columns: dict[str, str]
    plotted: Sequence[str]
    curves: dict[str, list[list[tuple[float, float]]]] = field(default_factory=dict)
    curve_axis: str = "step"

    def values(self, row: str, column: str) -> list[float]:
        return [run[column] for run in self.rows[row] if column in run]


def _cell(values: list[float], style: str) -> str:
    if not values:
        return ""
    spread = f" ± {statistics.stdev(values):{style.lstrip('+')}}" if len(set(values)) > 1 else ""
    return f"{statistics.mean(values):{style}}{spread}".replace("% ±", " ±")


def as_markdown(table: Table) -> str:
    lines = [[table.title, *table.columns], ["---"] * (1 + len(table.columns))]
    for row in table.rows:
        lines.append([row, *(_cell(table.values(row, column), style) for column, style in table.columns.items())])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(table: Table, path: Path) -> None:
    """Draws a dot for each run."""
    panels = len(table.plotted) + bool(table.curves)
    figure = Figure(figsize=(3.4 * panels, 2.6), layout="constrained")
    all_axes = figure.subplots(1, panels, squeeze=False)[0]
    for axes, column in zip(all_axes, table.plotted, strict=False):
        for index, row in enumerate(table.rows):
            values = table.values(row, column)
            axes.plot(values, [index] * len(values), "o", color=f"C{index}", alpha=0.7)
        names = [row.replace("`", "") if axes is all_axes[0] else "" for row in table.rows]
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel=column, ylim=(len(names) - 0.5, -0.5))
    all_axes[0].set_ylabel(table.title.replace("`", ""))
    for row, curves in table.curves.items():
        for curve in curves:
            all_axes[-1].plot(*zip(*curve, strict=True), color=f"C{list(table.rows).index(row)}")
        all_axes[-1].set(xlabel=table.curve_axis, ylabel="diffusion loss in training")
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
