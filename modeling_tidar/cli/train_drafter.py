"""`tidar train-drafter`."""

import argparse
import gc
import os
import shlex
import time
from pathlib import Path
from typing import Any

import torch

from ..bench.verdict import verdict
from ..checkpoints.downloads import revision_and_subfolder
from ..checkpoints.drafter_files import find_backbone, is_drafter_alone
from ..checkpoints.resolving import ModelFiles
from ..checks import check_number
from ..configuration_tidar import TiDARConfig
from ..modeling_tidar import TiDARForCausalLM
from ..training.drafter.job import train_drafter
from ..training.drafter.needs import KINDS
from ..training.drafter.plan import Job
from .models import AddCommand, add_drafter_arguments, find_model_argument, read_config


def add_to(add_command: AddCommand) -> None:
    parser = add_command(
        "train-drafter",
        description="The model writes prompts and answers them, a drafter learns from that, and its gain is measured. "
        "The model's weights and text stay as they are. Run the same command again to resume an interrupted job.",
        epilog="example: tidar train-drafter HuggingFaceTB/SmolLM2-360M-Instruct --minutes 60",
    )
    add = parser.add_argument
    add("model", help="a folder or Hub id: a stock model, or a drafter to go on from")
    add(
        "--prompts",
        metavar="FILE",
        help="prompts or chats like those you expect; the model writes more if time allows",
    )
    add("--minutes", type=float, default=30, metavar="N", help="for the whole job; default: %(default)s")
    add("--output", metavar="FOLDER", help="default: the model's name, with -drafter")
    add_drafter_arguments(add, 'one to go on from, also of a relative of the model: a folder, a Hub id or "bundled"')
    add(
        "--kind",
        choices=KINDS,
        help="masks, or the previous-token head alone; default: the head on a CPU from 1B parameters on",
    )
    add("--int8", action="store_true", help="store the drafter in 8 bits")
    parser.set_defaults(run=run)


def _chosen(args: argparse.Namespace) -> tuple[ModelFiles, dict[str, Any]]:
    """Returns the backbone, and the part of a recipe's `model` section that the user has named."""
    files = find_model_argument(args)
    config = read_config(files)
    if not isinstance(config, TiDARConfig):
        chosen = {"backbone": args.model, "drafter": args.drafter}
    elif not is_drafter_alone(files.name, **files.hub):
        raise ValueError(f"{args.model} is a TiDAR checkpoint. `tidar export` writes its stock model, or its drafter.")
    elif args.drafter:
        raise ValueError(f"{args.model} is a drafter. --drafter is for a stock model.")
    else:
        files = find_backbone(args.model, config)
        chosen = {"backbone": files.name, "drafter": args.model} | revision_and_subfolder(files.hub)
    chosen |= {"drafter_revision": args.drafter_revision, "drafter_subfolder": args.drafter_subfolder}
    return files, {key: value for key, value in chosen.items() if value} | {"strict_drafter": False}


def run(args: argparse.Namespace) -> None:
    start = time.monotonic()
    check_number("--minutes", args.minutes, 0.01, 10**6)
    folder = Path(args.output or f"{Path(os.path.abspath(args.model)).name}-drafter").expanduser()
    asked = {"the model": args.model, "--minutes": args.minutes, "--drafter": args.drafter}
    torch.set_flush_denormal(True)  # A softmax is full of denormal numbers, which CPUs multiply slowly.
    for_verdict = min(90, 4 * args.minutes)
    seconds = 60 * args.minutes - for_verdict
    backbone, chosen = _chosen(args)
    config = read_config(backbone).get_text_config()
    job = Job(chosen, config, args.kind, args.prompts, folder, args.int8, asked, start, seconds)
    held_out = train_drafter(job)
    if held_out is None:
        return
    print(f"Saved the drafter in {folder}", flush=True)
    gc.collect()  # The trainer's hooks keep its model alive.
    model = TiDARForCausalLM.from_pretrained(folder).to(torch.accelerator.current_accelerator(True) or "cpu")
    print(verdict(model, *held_out, 0.6 * for_verdict))
    name = f"./{folder}" if str(folder).startswith("-") else str(folder)
    print(f'Next: tidar generate "Why is the sky blue?" --model {shlex.quote(name)}')
