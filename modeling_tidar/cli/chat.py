"""`tidar chat`."""

import argparse
import contextlib
import importlib
import math
import signal
import sys
import time
from collections.abc import Iterator

from ..checks import check_number
from ..data.chats import Turn
from ..data.rendering import Template
from ..serve.choice import Choice
from ..serve.sampling import Sampling
from ..serve.service import Service
from .colours import coloured
from .models import (
    Commands,
    add_answer_arguments,
    add_model_arguments,
    add_tune_argument,
    generation_options,
    start_service,
)

_HELP = "/clear forgets the conversation, and /exit or Ctrl-D ends it. Ctrl-C stops an answer. \\ continues a line."


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "chat",
        help="talk to a model in the terminal",
        description=f"A conversation, whose cache is kept between turns. {_HELP}",
        epilog="example: tidar chat --show-drafts",
    )
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument("--seed", type=int, help="makes sampling repeat")
    parser.add_argument(
        "--show-drafts", action="store_true", help="print each finished answer, coloured by where each token came from"
    )
    add_tune_argument(parser)
    add_answer_arguments(add_model_arguments(parser), max_new_tokens=1024)
    parser.set_defaults(run=run)


def _messages() -> Iterator[str]:
    """Yields what the user types, until the end of the input."""
    is_terminal, lines = sys.stdin.isatty(), list[str]()
    if is_terminal:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` its editing keys and its history.
        print(_HELP, file=sys.stderr)
    while True:
        try:
            lines.append(input(("... " if lines else ">>> ") * is_terminal))
        except EOFError:
            if "".join(lines).strip() and not is_terminal:
                yield "\n".join(lines)
            return
        if lines[-1].endswith("\\"):
            lines[-1] = lines[-1][:-1]
            continue
        message, lines = "\n".join(lines), []
        if message.strip():
            yield message


def _write(service: Service, choice: Choice, streams: bool) -> str:
    """Writes an answer until it ends or the user presses Ctrl-C, and returns its text."""
    text, is_over = "", False
    # An exception in the middle of a step would leave the cache half changed.
    usual = signal.signal(signal.SIGINT, lambda *_: setattr(choice, "is_cancelled", True))
    try:
        service.submit([choice])
        while not (is_over or choice.is_cancelled):
            for _, delta in service.step():
                if delta.error is not None:
                    raise delta.error
                text, is_over = text + delta.content, delta.is_last
                print(delta.content * streams, end="", flush=True)
        service.wake()
        service.step()  # Lets go of a cancelled choice.
    finally:
        signal.signal(signal.SIGINT, usual)
    return text


def _answer(service: Service, prompt: list[int], most: int, args: argparse.Namespace) -> str:
    choice = Choice(prompt, Sampling(most, args.temperature, seed=args.seed))
    text = _write(service, choice, streams=not args.show_drafts)
    seconds, usage = time.monotonic() - choice.began, choice.usage
    print(coloured(service.tokenizer, choice.tokens, choice.sources) if args.show_drafts else "", flush=True)
    print(
        f"{usage.written} tokens{' (the most that it had room for)' * (usage.written == most)}, "
        f"{usage.written / max(1, usage.steps):.2f} tokens a forward, {usage.written / seconds:.1f} tokens a second, "
        f"{usage.cached} of the prompt's {len(prompt)} cached",
        file=sys.stderr,
    )
    return text


def run(args: argparse.Namespace) -> None:
    generation_options(args)
    if args.seed is not None:
        check_number("--seed", args.seed, 0, 2**63, whole=True)
    service = start_service(args, rows=1, cache_bytes=math.inf, cache_rows=1, chats=True)
    template, limit = Template(service.tokenizer), service.limits.positions.drafting_limit
    start: list[Turn] = [{"role": "system", "content": args.system}] if args.system else []
    if start and not template.shows_role([*start, {"role": "user", "content": "a"}], None, "system"):
        raise ValueError("This model's chat template does not show a system prompt.")
    turns = start
    for message in _messages():
        if message.strip() in ("/exit", "/quit", "/bye"):
            break
        if message.strip() in ("/help", "/?"):
            print(_HELP, file=sys.stderr)
            continue
        if message.strip() == "/clear":
            turns = start
            continue
        asked = [*turns, {"role": "user", "content": message.encode(errors="replace").decode()}]
        if len(prompt := template.prompt(asked, None)) >= limit:
            print(f"That makes {len(prompt):,} tokens, and the model takes {limit:,}. Type /clear.", file=sys.stderr)
            continue
        answer = _answer(service, prompt, min(args.max_new_tokens, limit - len(prompt)), args)
        turns = [*asked, {"role": "assistant", "content": answer}]
