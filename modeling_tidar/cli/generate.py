"""`tidar generate`."""

import argparse
import sys
import time

import torch
from transformers import TextStreamer

from ..checks import check_number
from ..data.prompts import encode_prompt
from .colours import coloured
from .models import (
    Commands,
    add_answer_arguments,
    add_model_arguments,
    add_tune_argument,
    generation_options,
    load_model,
    load_tokenizer,
    prepare,
)


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "generate",
        help="answer a prompt",
        description="Streams an answer, and ends with its speed and its runner on standard error.",
        epilog='example: tidar generate "Why is the sky blue?" --show-drafts',
    )
    parser.add_argument("prompt", help="the prompt, or - to read it from standard input")
    add_tune_argument(parser)
    parser.add_argument("--seed", type=int, help="makes sampling repeat")
    parser.add_argument(
        "--show-drafts", action="store_true", help="print the finished answer, coloured by where each token came from"
    )
    add_answer_arguments(add_model_arguments(parser), max_new_tokens=256, raw=True)
    parser.set_defaults(run=run)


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
    prepare(model, args)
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
