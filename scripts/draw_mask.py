"""Draws docs/mask.png with the code that builds the real masks."""

from pathlib import Path
from typing import Any

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from modeling_tidar import TiDARConfig
from modeling_tidar.layout import Layout, tree_layout
from modeling_tidar.model.blocks import hang_blocks

BLOCK_SIZE = 3


def draw(axes: Any, title: str, layout: Layout, tokens: str, cached: str = "") -> None:
    seen = layout.slots().table(torch.ones(1, len(cached), dtype=torch.bool))[0].long()
    seen[len(tokens) :] *= 2
    masks = [f"m{position}" for position in layout.mask_positions.flatten().tolist()]
    axes.pcolormesh(seen, cmap=ListedColormap(["#edf2f7", "#2b6cb0", "#dd6b20"]), edgecolors="white", linewidth=1)
    axes.set_xticks(torch.arange(seen.shape[1]) + 0.5, [*cached, *tokens, *masks], fontsize=7)
    axes.set_yticks(torch.arange(seen.shape[0]) + 0.5, [*tokens, *masks], fontsize=7)
    axes.set(title=title, aspect="equal", frame_on=False, xlabel="is seen", ylabel="sees")
    axes.tick_params(length=0)
    axes.invert_yaxis()


def main() -> None:
    figure, cpu = Figure(figsize=(12.5, 4.7), layout="constrained"), torch.device("cpu")
    training, quadratic, tree = figure.subplots(1, 3)
    layout, _ = hang_blocks(TiDARConfig(block_size=BLOCK_SIZE), torch.ones(1, 6, dtype=torch.long), None, None, False)
    draw(training, "training on A to F", layout, "ABCDEF")
    layout = tree_layout([([-1, 0, 1], [0, 1, 2], 2)], BLOCK_SIZE, 100, cpu)
    draw(quadratic, "quadratic: root C, guesses d e", layout, "Cde", "AB")
    layout = tree_layout([([-1, 0, 1, 1, 0], [0, 2], 2)], BLOCK_SIZE, 100, cpu)
    draw(tree, "tree: root C, guesses d e, d x and y", layout, "Cdexy", "AB")
    figure.savefig(Path(__file__).parents[1] / "docs" / "mask.png", dpi=100)


if __name__ == "__main__":
    main()
