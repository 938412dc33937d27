"""Starts the `tidar` command. It lies outside `modeling_tidar`, whose import takes seconds, to give help at once."""

import argparse
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any

COMMANDS = {
    "generate": "answer a prompt",
    "chat": "talk to a model in the terminal",
    "serve": "run a server with the APIs of OpenAI and Anthropic",
    "train-drafter": "train a drafter for any model, with no data",
    "train": "train a model or a drafter from a recipe",
    "bench": "time TiDAR against stock generate and llama.cpp",
    "export": "write a checkpoint's stock model, or its drafter alone",
    "upgrade": "let Trainer resume under FSDP from a checkpoint in an older format",
}


def _version() -> str:
    try:
        return metadata.version("modeling-tidar")
    except metadata.PackageNotFoundError:
        return "from a checkout"


def new_parser() -> tuple[argparse.ArgumentParser, Callable[..., argparse.ArgumentParser]]:
    """Returns the parser, and what adds one of `COMMANDS` to it."""
    parser = argparse.ArgumentParser(
        prog="tidar", description="Train and run TiDAR models: a language model's own text, several tokens a forward."
    )
    parser.add_argument("--version", action="version", version=f"tidar {_version()}")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, **texts: Any) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=COMMANDS[name], **texts)

    return parser, add_command


def main() -> int:
    parser, add_command = new_parser()
    for name in COMMANDS:
        add_command(name, add_help=False)
    parser.parse_known_args()  # It ends the program unless a command is to run.
    try:
        from modeling_tidar import cli
    except KeyboardInterrupt:
        return 130
    return cli.main(sys.argv[1:])
