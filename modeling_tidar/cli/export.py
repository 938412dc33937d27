"""`tidar export`."""

import argparse
import shlex
from pathlib import Path

from ..checkpoints.drafter_files import DRAFTER_SUBFOLDER
from ..checkpoints.saving import STAGING, replacing
from ..checkpoints.tower_files import write_processor
from ..loading.plan import plan_saved
from ..modeling_tidar import TiDARForCausalLM
from .models import AddCommand, find_model


def add_to(add_command: AddCommand) -> None:
    parser = add_command(
        "export",
        description="Writes the AR side of a checkpoint as a stock model, with its tokenizer, for other engines.",
        epilog="example: tidar export runs/small exported",
    )
    parser.add_argument("model", help="a folder or Hub id that holds a TiDAR checkpoint")
    parser.add_argument("folder", help="a new or empty folder")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--drafter", action="store_true", help="write the drafter of a frozen backbone instead")
    add("--vllm", action="store_true", help=f"also write its drafter, in the subfolder {DRAFTER_SUBFOLDER}")
    parser.add_argument("--int8", action="store_true", help="with --drafter or --vllm: store the drafter in 8 bits")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    folder = Path(args.folder)
    if folder.exists() and any(path.name != STAGING for path in folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty.")
    if args.int8 and not (args.drafter or args.vllm):
        raise ValueError("--int8 goes with --drafter or --vllm.")
    files = find_model(args.model)
    if not files.is_tidar:
        raise ValueError(f"{args.model} is not a TiDAR checkpoint.")
    plan = plan_saved(files, {})
    model = TiDARForCausalLM.from_plan(plan)
    if args.vllm and model.config.d_input:
        raise ValueError("vLLM cannot run a model with d_input.")
    if args.drafter:
        model.save_drafter(folder, int8=args.int8)
        print(f"Saved the drafter in {folder}")
        return
    with replacing(folder, r"config\.json") as staging:
        plan.backbone.load_tokenizer().save_pretrained(staging)
        tower = None if args.vllm else model.tower  # The plug-in takes no multimodal model.
        if tower:
            write_processor(tower, staging, folder)
        model.to_backbone(with_tower=tower is not None).save_pretrained(staging)
        if args.vllm:
            # From here on it is the drafter of a fixed model: the one that was just written.
            model.config.freeze_backbone = True
            model.config.backbone_source = {"name": str(folder.resolve())}
            model.save_drafter(staging / DRAFTER_SUBFOLDER, int8=args.int8)
    print(f"Saved the stock model and its tokenizer in {folder}")
    if args.vllm:
        print(shlex.join(["vllm", "serve", str(folder), "--speculative-config", '{"method": "tidar"}']))
