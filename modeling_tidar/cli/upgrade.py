"""`tidar upgrade`."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from ..backbone.adapter import Backbone
from ..configuration_tidar import TiDARConfig
from ..model.drafter import Drafter
from ..training.upgrade import upgrade_checkpoint
from .models import AddCommand, find_model, read_config


def add_to(add_command: AddCommand) -> None:
    parser = add_command(
        "upgrade",
        description="Renames the drafter's tensors in the files that FSDP adds to a checkpoint, in place. Nothing else "
        "needs this: all other files are converted as they load, and `tidar train` does it by itself.",
        epilog="example: tidar upgrade my-run/checkpoint-500",
    )
    parser.add_argument("checkpoint", help="a folder that Trainer wrote")
    parser.add_argument("--backbone", help="for a checkpoint without config.json: the folder or Hub id of its backbone")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    checkpoint = Path(args.checkpoint)
    if not checkpoint.is_dir():
        raise FileNotFoundError(f"No such folder: {checkpoint}")
    if not (args.backbone or (checkpoint / "config.json").exists()):
        raise FileNotFoundError(f"{checkpoint} has no config.json. Name its backbone with --backbone.")
    config = read_config(find_model(args.backbone or args.checkpoint))
    with torch.device("meta"):
        stock = AutoModelForCausalLM.from_config(config.text_config if isinstance(config, TiDARConfig) else config)
        drafter = Drafter(Backbone(stock), TiDARConfig(stock.config, drafter_rank=1))
    changed = upgrade_checkpoint(checkpoint, drafter)
    print(f"Upgraded {', '.join(changed)} in {checkpoint}" if changed else f"{checkpoint} needs no upgrade.")
