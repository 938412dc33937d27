"""The `tidar` command."""

import sys

from .arguments import build_parser


def main(argv: list[str] | None = None) -> int:
    """Runs a command and returns its exit status. Bad input ends in one message, not a traceback."""
    args = build_parser().parse_args(argv)
    try:
        args.run(args)
    except Exception as error:
        if args.traceback:
            raise
        kind = "" if isinstance(error, ImportError | OSError | ValueError) else f"{type(error).__name__}: "
        cause = f" ({error.__cause__})" if kind and error.__cause__ else ""
        print(f"tidar {args.command}: {kind}{error}{cause}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        advice = " Run the same command to resume from the last checkpoint." if args.command == "train" else ""
        print(f"\ntidar {args.command}: interrupted.{advice}", file=sys.stderr)
        return 130
    return 0
