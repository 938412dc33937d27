"""`tidar generate`."""

import argparse
import sys
import time
import warnings

import torch
from transformers import TextStreamer

from ..checks import check_number
from ..data.prompts import encode_prompt
from ..modeling_tidar import TiDARForCausalLM
from .colours import coloured
from .models import Commands, add_model_arguments, generation_options, load_model, load_tokenizer, optimize


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "generate",
        help="answer a prompt",
        description="Streams an answer, and ends with its speed and its runner on standard error.",
        epilog='example: tidar generate "Why is the sky blue?" --show-drafts',
    )
    parser.add_argument("prompt", help="the prompt, or - to read it from standard input")
    parser.add_argument(
        "--tune", action="store_true", help="for a model that the native runner does not take: compile the step first"
    )
    parser.add_argument("--seed", type=int, help="makes sampling repeat")
    parser.add_argument(
        "--show-drafts", action="store_true", help="print the finished answer, coloured by where each token came from"
    )
    add_model_arguments(parser, max_new_tokens=256)
    parser.set_defaults(run=run)


def _prepare(model: TiDARForCausalLM, args: argparse.Namespace) -> None:
    """Does what happens once in a process, to keep it out of the speed. On a CPU, says why a runner is not native."""
    if args.weights:
        optimize(model, args.weights)
    with warnings.catch_warnings(action="ignore"):  # Some of the reasons also come as a warning.
        reason = model._runners.why_not_native(model._parts)
    if reason and model.device.type == "cpu":
        print(f"Not using the native runner: {reason}.", file=sys.stderr)
    if reason and args.tune:
        optimize(model, None)
    if not reason or args.drafting in (None, "auto"):
        model._runners.prepare(model._parts)


def run(args: argparse.Namespace) -> None:
    sampling, drafting = generation_options(args)
    if args.seed is not None:
        check_number("--seed", args.seed, 0, 2**63, whole=True)
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    if not prompt.strip():
        raise ValueError("The prompt is empty.")
    prompt.encode()  # Bytes that are not UTF-8 get a clearer error here than from the tokenizer.
    tokenizer, model = load_tokenizer(args), load_model(args)
    ids = torch.tensor([encode_prompt(tokenizer, prompt, chat=not args.raw)], device=model.device)
    model._parts.backbone.positions.check(ids.shape[1], "prompt")
    _prepare(model, args)
    if args.seed is not None:
        torch.manual_seed(args.seed)
    start = time.perf_counter()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=args.max_new_tokens,
        streamer=None if args.show_drafts else TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        return_dict_in_generate=True,
        **sampling | drafting,
    )
    seconds, stats = time.perf_counter() - start, output.draft_stats
    if args.show_drafts:
        print(coloured(tokenizer, output.sequences[0, ids.shape[1] :].tolist(), stats.sources[0]), flush=True)
    print(
        f"\n{stats.tokens} tokens, {stats.tokens_per_forward:.2f} tokens a forward, "
        f"{stats.tokens / seconds:.1f} tokens a second, {stats.runner} runner",
        file=sys.stderr,
    )
