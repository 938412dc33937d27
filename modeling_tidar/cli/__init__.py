"""The `tidar` command."""

import argparse
import sys

from tidar_launcher import new_parser

from ..checks import check_number
from ..runners.native.library import set_threads
from . import bench, chat, export, generate, serve, train, train_drafter, upgrade


def _build_parser() -> argparse.ArgumentParser:
    parser, add_command = new_parser()
    for command in (generate, chat, serve, train_drafter, train, bench, export, upgrade):
        command.add_to(add_command)
    return parser


def main(argv: list[str] | None = None) -> int:
    """Runs a command and returns its exit status. Bad input ends in one message, not a traceback."""
    args = _build_parser().parse_args(argv)
    if sys.platform == "win32":  # A pipe would have the system's code page.
        for stream in (sys.stdin, sys.stdout):
            stream.reconfigure(encoding="utf-8")
    try:
        threads = getattr(args, "threads", None)
        if threads is not None:
            check_number("--threads", threads, 1, whole=True)
        set_threads(threads)
        args.run(args)
    except Exception as error:
        if args.traceback:
            raise
        kind = "" if isinstance(error, ImportError | OSError | ValueError) else f"{type(error).__name__}: "
        cause = f" ({error.__cause__})" if kind and error.__cause__ else ""
        print(f"tidar {args.command}: {kind}{error}{cause}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        advice = " Run the same command to resume from the last checkpoint." if args.command.startswith("train") else ""
        print(f"\ntidar {args.command}: interrupted.{advice}", file=sys.stderr)
        return 130
    return 0
