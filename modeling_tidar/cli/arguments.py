"""The arguments of the `tidar` command."""

import argparse

from . import bench, export, generate, train


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tidar", description="Train and run TiDAR models: a language model's own text, several tokens a forward."
    )
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (generate, train, bench, export):
        command.add_to(commands)
    return parser
