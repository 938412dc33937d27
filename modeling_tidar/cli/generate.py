"""`tidar generate`."""

import argparse
import sys

from ..chat.answer import Answer
from ..chat.images import ChatPrompt
from ..chat.parsers import Parser
from ..chat.sampling import Sampling
from ..data.images import ImageFile, check_count
from ..data.parts import image_mark
from .answers import add_terminal_arguments, chat_prompt, check_terminal_arguments, print_answer, start_service
from .models import AddCommand

_TOP_K = 50  # What `model.generate` samples with, where the generation config has none.


def add_to(add_command: AddCommand) -> None:
    parser = add_command(
        "generate",
        description="Streams an answer, and ends with its speed and its runner on standard error.",
        epilog='example: tidar generate "Why is the sky blue?" --show-drafts',
    )
    parser.add_argument("prompt", help="the prompt, or - to read it from standard input")
    parser.add_argument(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="a PNG, JPEG, WebP or GIF file that the model sees before the prompt; repeat it for more",
    )
    add_terminal_arguments(parser, max_new_tokens=256, raw=True)
    parser.set_defaults(run=run)


def _read_images(paths: list[str]) -> list[ImageFile]:
    check_count(len(paths))
    for path in paths:
        if path.startswith(("http://", "https://", "data:")):
            raise ValueError(f"--image takes a file on this machine, and opens no address: {path:.80}")
    return list(map(ImageFile.from_path, paths))


def run(args: argparse.Namespace) -> None:
    check_terminal_arguments(args)
    text = sys.stdin.read() if args.prompt == "-" else args.prompt
    if not text.strip():
        raise ValueError("The prompt is empty.")
    text.encode()  # Bytes that are not UTF-8 get a clearer error here than from the tokenizer.
    images = _read_images(args.image)
    service = start_service(args, max_rows=1, cache_bytes=0)
    rules, is_chat = service.rules, bool(service.rules.tokenizer.chat_template) and not args.raw
    if (args.system or images) and not is_chat:
        raise ValueError(f"{'--image' if images else '--system'} needs a chat template, and cannot go with --raw.")
    if is_chat:
        content = "".join(map(image_mark, range(len(images)))) + text
        whole = chat_prompt(service, args, [{"role": "user", "content": content}], images)
    else:
        whole = ChatPrompt(rules.encode(text))
    prompt = whole.tokens
    max_tokens = min(args.max_new_tokens, max(1, service.limits.positions.limit - len(prompt)))
    settings = {"top_k": _TOP_K} if service.model.generation_config.top_k is None else {}
    sampling = Sampling(max_tokens, args.temperature, settings, seed=args.seed)
    parser = rules.chat.parser(prompt) if is_chat else Parser()
    answer = Answer(
        rules, prompt, sampling, parser, continues=not is_chat, spans=whole.spans, positions=whole.positions
    )
    speed = print_answer(service, answer, args.show_drafts)
    if answer.is_cancelled:
        raise KeyboardInterrupt
    cached = f"{answer.cached} of the prompt's {len(answer.prompt)} cached, " if args.cache_dir else ""
    print(f"\n{len(answer.tokens)} tokens, {speed}, {cached}{service.runner_name} runner", file=sys.stderr)
