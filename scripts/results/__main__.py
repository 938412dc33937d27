"""Makes a table of docs/results.md, and its plot. After an interrupt, run the same command again."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

import torch

from . import small_tables
from .freezing import freezing
from .gsm8k import gsm8k
from .report import as_markdown, draw
from .study import SIZES, Size, Study

_INPUTS = {
    "corpus": "a folder of .txt files, one for each document",
    "train-prompts": "a file with the column prompt, to train on",
    "eval-prompts": "a file with the column prompt, to measure on",
    "gsm8k": "GSM8K's test split as JSON Lines",
}
# Each table, with the inputs that it needs.
_TABLES = {
    "ar-side": (small_tables.ar_side, ["corpus"]),
    "block-size": (small_tables.block_size, ["corpus"]),
    "alpha": (small_tables.alpha, ["corpus"]),
    "beta": (small_tables.beta, ["corpus"]),
    "layouts": (small_tables.layouts, ["corpus"]),
    "training-mask": (small_tables.training_mask, ["corpus"]),
    "freezing": (freezing, ["corpus", "train-prompts", "eval-prompts"]),
    "gsm8k": (gsm8k, ["gsm8k"]),
}


def _size(name: str) -> Size:
    return SIZES[name] if name in SIZES else Size(**json.loads(Path(name).read_bytes()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.results", description=__doc__)
    parser.add_argument("tables", nargs="+", choices=_TABLES)
    parser.add_argument("--size", default="cpu", help="cpu, gpu, or a JSON file with fields of Size in study.py")
    parser.add_argument("--folder", type=Path, default=Path("runs/results"), help="for models, figures and plots")
    for name, text in _INPUTS.items():
        parser.add_argument(f"--{name}", dest=name, type=Path, metavar="PATH", help=text)
    args = parser.parse_args()
    inputs = {name: vars(args)[name] for table in args.tables for name in _TABLES[table][1]}
    for name, path in inputs.items():
        if path is None or not path.exists():
            parser.error(f"--{name} must be {_INPUTS[name]}, got {path}")
    try:
        study = Study(args.folder, _size(args.size), inputs)
        study.check_folder()
    except (OSError, TypeError, ValueError) as error:
        parser.error(str(error))
    torch.set_flush_denormal(True)
    for name in args.tables:
        with contextlib.redirect_stdout(sys.stderr):
            table = _TABLES[name][0](study)
        draw(table, study.folder / f"{name}.png")
        print(as_markdown(table), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
