"""`tidar chat`."""

import argparse
import contextlib
import importlib
import math
import re
import sys
from collections.abc import Iterator

from ..chat.answer import Answer
from ..chat.sampling import Sampling
from ..chat.service import Service
from ..data.chats import Turn
from .answers import add_terminal_arguments, chat_prompt, check_terminal_arguments, print_answer, start_service
from .models import AddCommand

_HELP = """/clear forgets the conversation, and /exit or Ctrl-D ends it.
Ctrl-C stops an answer, or clears the line. \\ continues a line."""


def add_to(add_command: AddCommand) -> None:
    parser = add_command(
        "chat",
        description=f"A conversation, whose cache is kept between turns. {_HELP}",
        epilog="example: tidar chat --show-drafts",
    )
    add_terminal_arguments(parser, max_new_tokens=1024)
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
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            lines = []
            print(file=sys.stderr)
            continue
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


def _answer(service: Service, prompt: list[int], max_tokens: int, args: argparse.Namespace) -> str:
    """Prints the answer to a prompt and its speed, and returns its content."""
    sampling = Sampling(max_tokens, args.temperature, seed=args.seed)
    answer = Answer(service.rules, prompt, sampling, service.rules.chat.parser(prompt))
    speed, count = print_answer(service, answer, args.show_drafts), len(answer.tokens)
    length = f"{count} tokens" + " (the most that it had room for)" * (count == max_tokens)
    print(f"{length}, {speed}, {answer.cached} of the prompt's {len(prompt)} cached", file=sys.stderr)
    return "".join(content for _, content in answer.pieces)


def run(args: argparse.Namespace) -> None:
    check_terminal_arguments(args)
    service = start_service(args, max_rows=1, cache_bytes=math.inf, cache_rows=1, chats=True)
    limit = service.limits.positions.limit
    turns: list[Turn] = []
    for message in _messages():
        if message.strip() in ("/exit", "/quit", "/bye"):
            break
        if message.strip() in ("/help", "/?"):
            print(_HELP, file=sys.stderr)
            continue
        if message.strip() == "/clear":
            turns = []
            continue
        if re.match(r"/[\w-]+(\s|$)", message):
            print(
                f"There is no command {message.split()[0]}. To send it, put a space before it. {_HELP}", file=sys.stderr
            )
            continue
        asked = [*turns, {"role": "user", "content": message.encode(errors="replace").decode()}]
        if len(prompt := chat_prompt(service, args, asked).tokens) >= limit:
            print(f"That makes {len(prompt):,} tokens, and the model takes {limit:,}. Type /clear.", file=sys.stderr)
            continue
        answer = _answer(service, prompt, min(args.max_new_tokens, limit - len(prompt)), args)
        turns = [*asked, {"role": "assistant", "content": answer}]
