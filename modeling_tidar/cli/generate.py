"""`tidar generate`."""

import argparse
import sys

from ..chat.answer import Answer
from ..chat.parsers import Parser
from ..chat.sampling import Sampling
from .answers import add_terminal_arguments, check_terminal_arguments, print_answer, prompter, start_service
from .models import AddCommand

_TOP_K = 50  # What `model.generate` samples with, where the generation config has none.


def add_to(add_command: AddCommand) -> None:
    parser = add_command(
        "generate",
        description="Streams an answer, and ends with its speed and its runner on standard error.",
        epilog='example: tidar generate "Why is the sky blue?" --show-drafts',
    )
    parser.add_argument("prompt", help="the prompt, or - to read it from standard input")
    add_terminal_arguments(parser, max_new_tokens=256, raw=True)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    check_terminal_arguments(args)
    text = sys.stdin.read() if args.prompt == "-" else args.prompt
    if not text.strip():
        raise ValueError("The prompt is empty.")
    text.encode()  # Bytes that are not UTF-8 get a clearer error here than from the tokenizer.
    service = start_service(args, max_rows=1, cache_bytes=0)
    rules, is_chat = service.rules, bool(service.rules.tokenizer.chat_template) and not args.raw
    if args.system and not is_chat:
        raise ValueError("--system needs a chat template, and cannot go with --raw.")
    prompt = prompter(service, args)([{"role": "user", "content": text}]) if is_chat else rules.encode(text)
    max_tokens = min(args.max_new_tokens, max(1, service.limits.positions.limit - len(prompt)))
    settings = {"top_k": _TOP_K} if service.model.generation_config.top_k is None else {}
    sampling = Sampling(max_tokens, args.temperature, settings, seed=args.seed)
    answer = Answer(rules, prompt, sampling, rules.chat.parser(prompt) if is_chat else Parser(), continues=not is_chat)
    speed = print_answer(service, answer, args.show_drafts)
    if answer.is_cancelled:
        raise KeyboardInterrupt
    print(f"\n{len(answer.tokens)} tokens, {speed}, {service.runner_name} runner", file=sys.stderr)
