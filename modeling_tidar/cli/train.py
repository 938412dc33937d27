"""`tidar train`."""

import argparse

import torch

from ..training.recipe import read_recipe, shipped_recipes
from ..training.run import train
from .models import AddCommand


def add_to(add_command: AddCommand) -> None:
    parser = add_command(
        "train",
        description="Runs Trainer from a YAML recipe, and saves the model and its tokenizer. Given prompts alone, the "
        "backbone first writes their answers. Run the same command again to resume an interrupted run.",
        epilog="example: tidar train smollm2-drafter data.source=prompts.jsonl training.num_train_epochs=1",
    )
    parser.add_argument("recipe", help=f"a YAML file, or one of: {', '.join(shipped_recipes())}")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="section.key=value", help="in the section model, data or training"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    # A softmax over the vocabulary is full of denormal numbers, which CPUs multiply slowly.
    torch.set_flush_denormal(True)
    print(f"Saved the model and its tokenizer in {train(read_recipe(args.recipe, args.overrides))}")
