"""`tidar export`."""

import argparse
from pathlib import Path

from ..configuration_tidar import TiDARConfig
from ..modeling_tidar import TiDARForCausalLM
from .models import Commands, load_tokenizer, read_config


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "export",
        help="write a checkpoint's stock model, or its drafter alone",
        description="Writes the AR side of a checkpoint as a stock model, with its tokenizer, for other engines.",
        epilog="example: tidar export runs/small exported",
    )
    parser.add_argument("model", help="a folder or Hub id that holds a TiDAR checkpoint")
    parser.add_argument("folder", help="a new or empty folder")
    parser.add_argument("--drafter", action="store_true", help="write the drafter of a frozen backbone instead")
    parser.add_argument("--int8", action="store_true", help="with --drafter: store it in 8 bits")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    folder = Path(args.folder)
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty.")
    if args.int8 and not args.drafter:
        raise ValueError("--int8 goes with --drafter.")
    if not isinstance(read_config(args.model), TiDARConfig):
        raise ValueError(f"{args.model} is not a TiDAR checkpoint.")
    model = TiDARForCausalLM.from_pretrained(args.model)
    if args.drafter:
        model.save_drafter(folder, int8=args.int8)
    else:
        load_tokenizer(args).save_pretrained(folder)
        model.to_backbone().save_pretrained(folder)
    print(f"Saved the {'drafter' if args.drafter else 'stock model and its tokenizer'} in {folder}")
