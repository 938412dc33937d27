"""What `tidar generate`, `tidar chat` and `tidar serve` share: their service, and an answer in the terminal."""

import argparse
import logging
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..chat.answer import Answer
from ..chat.format import check_response_template
from ..chat.images import ChatPrompt, ImageReader
from ..chat.service import Service
from ..checks import check_number
from ..data.chats import Turn
from ..data.images import ImageFile
from ..generation.options import option_values
from ..generation.prefixes.folder import PrefixFolder
from .models import (
    add_answer_arguments,
    add_model_arguments,
    add_tune_argument,
    drafting_options,
    generation_options,
    load_model,
    plan_of,
    prepare,
    with_tokenizer,
)

_COLOURS = {"model": "\033[0m", "mask": "\033[32m", "draft": "\033[33m", "lookup": "\033[36m"}
_DIM = "\033[2m"
_FOLDER_GB = 20


def add_cache_folder_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cache-dir", metavar="FOLDER", help="keep prompts and their KV cache there, for later runs; default: nowhere")
    add("--cache-dir-gb", type=float, metavar="N", help=f"the most that it may take; default: {_FOLDER_GB}")


def _cache_folder(args: argparse.Namespace) -> PrefixFolder | None:
    if args.cache_dir is None:
        if args.cache_dir_gb is not None:
            raise ValueError("--cache-dir-gb needs --cache-dir.")
        return None
    if not args.cache_dir:
        raise ValueError("--cache-dir needs the name of a folder.")
    gigabytes = _FOLDER_GB if args.cache_dir_gb is None else args.cache_dir_gb
    check_number("--cache-dir-gb", gigabytes, 0)
    try:
        return PrefixFolder(Path(args.cache_dir).expanduser(), gigabytes * 1e9, _say)
    except OSError as error:
        raise OSError(f"--cache-dir: cannot use {args.cache_dir} as a folder: {error.strerror}") from None


def _say(line: str) -> None:
    print(line, file=sys.stderr)


def start_service(args: argparse.Namespace, chats: bool = False, **options: Any) -> Service:
    """Loads a model, and returns its `Service` with these `options`. One that `chats` needs a chat template."""
    cache_folder = _cache_folder(args)
    plan, tokenizer = with_tokenizer(plan_of(args))
    tokenizer.clean_up_tokenization_spaces = False  # It would change an answer's text, or warn that it does not.
    if response_template := options.get("response_template"):
        check_response_template(response_template)  # Before the model is loaded.
    if chats and not tokenizer.chat_template:
        raise ValueError(f"{args.model} has no chat template. Use `tidar generate`.")
    if not torch.cuda.is_available():  # Transformers advises kernels for a GPU, when the probe runs a recurrent layer.
        logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
    model = load_model(plan, args)
    prepare(model, plan, args)
    vars(model.generation_config).update(option_values(drafting_options(args), model.generation_config))
    return Service(model, tokenizer, cache_folder=cache_folder, **options)


def add_terminal_arguments(parser: argparse.ArgumentParser, max_new_tokens: int, raw: bool = False) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument("--no-think", action="store_true", help="switch reasoning off, where the chat template can")
    parser.add_argument("--seed", type=int, help="makes sampling repeat")
    parser.add_argument(
        "--show-drafts", action="store_true", help="print the finished answer, coloured by where each token came from"
    )
    add_cache_folder_arguments(parser)
    add_tune_argument(parser)
    add_answer_arguments(add_model_arguments(parser), max_new_tokens, raw)


def check_terminal_arguments(args: argparse.Namespace) -> None:
    generation_options(args)
    if args.seed is not None:
        check_number("--seed", args.seed, 0, 2**63, whole=True)


def chat_prompt(
    service: Service, args: argparse.Namespace, turns: list[Turn], images: Sequence[ImageFile] = ()
) -> ChatPrompt:
    """Returns the prompt of a chat, with `--system` and `--no-think`. Its image marks stand for `images`."""
    conversations = service.rules.chat.conversations
    template = service.rules.chat.template.having(**conversations.variables_for("none" if args.no_think else None))
    start: list[Turn] = [{"role": "system", "content": args.system}] if args.system else []
    if not images:
        return ChatPrompt(template.prompt(*conversations.fitted(template, [*start, *turns], None)))
    reader = ImageReader(service.model, service.rules.chat.template)
    if reader.refusal:
        raise ValueError(reader.refusal)
    if (count := reader.least_tokens(images)) >= (limit := service.limits.positions.limit):
        raise ValueError(f"The images take {count:,} tokens, and the model has {limit:,} positions.")
    turns, tools = conversations.fitted(template, [*start, *turns], None, reader.image_token)
    return reader.prompt(template, turns, tools, images)


def _coloured(pieces: Iterable[str], sources: list[str]) -> str:
    text = "".join(_COLOURS[source] + piece for piece, source in zip(pieces, sources, strict=False) if piece)
    return text and text + _COLOURS["model"]


def print_answer(service: Service, answer: Answer, show_drafts: bool) -> str:
    """Writes an answer until it ends or Ctrl-C cancels it, and returns its speed. Reasoning goes to standard error."""
    answer.streams = not show_drafts
    is_over = False
    is_reasoning = False

    def show(reasoning: str, content: str) -> None:
        nonlocal is_reasoning
        is_reasoning = is_reasoning or bool(reasoning)
        if reasoning and sys.stderr.isatty():
            reasoning = f"{_DIM}{reasoning}{_COLOURS['model']}"
        print(reasoning, end="\n\n" if is_reasoning and content else "", file=sys.stderr, flush=True)
        print(content, end="", flush=True)
        is_reasoning = is_reasoning and not content

    # An exception in the middle of a step would leave the KV cache half changed.
    usual = signal.signal(signal.SIGINT, lambda *_: setattr(answer, "is_cancelled", True))
    try:
        service.submit([answer])
        while not (is_over or answer.is_cancelled):
            for _, delta in service.step():
                if delta.error is not None:
                    raise delta.error
                is_over = delta.is_last
                if answer.streams:
                    show(delta.reasoning, delta.content)
        seconds = time.monotonic() - answer.began
        count = len(answer.tokens)
        service.wake()
        service.step()  # Lets go of a cancelled answer.
    finally:
        signal.signal(signal.SIGINT, usual)
    if show_drafts:
        show(*(_coloured((piece[side] for piece in answer.pieces), answer.sources) for side in (0, 1)))
        print("\n\n" + "  ".join(colour + source for source, colour in _COLOURS.items()), end=_COLOURS["model"])
    print(flush=True)
    for hint in service.take_hints():
        _say(hint)
    return f"{count / max(1, answer.steps):.2f} tokens a forward, {count / seconds:.1f} tokens a second"
