"""`tidar serve`."""

import argparse
import gc
import importlib.util
import ipaddress
import json
import os
import re
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checks import check_number
from .answers import add_cache_folder_arguments, start_service
from .models import AddCommand, add_model_arguments, add_tune_argument, drafting_options

if TYPE_CHECKING:
    from ..serve.server import Server

_NEEDS = ("starlette", "uvicorn", "pydantic", "llguidance", "prometheus_client", "openai", "anthropic")


def add_to(add_command: AddCommand) -> None:
    parser = add_command(
        "serve",
        description="Serves chat completions, completions, responses, messages and models under /v1, and /metrics.",
        epilog="example: tidar serve --port 8000",
    )
    add: Callable[..., object] = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s, which only this machine can reach")
    add("--port", type=int, default=8000, help="0 picks a free one; default: %(default)s")
    several = {"action": "extend", "nargs": "+", "default": []}
    add("--api-key", **several, metavar="KEY", help="clients must send one; default: those in TIDAR_API_KEY, or none")
    add("--allow-origin", **several, metavar="ORIGIN", help="web pages that may call, such as http://localhost:3000")
    add("--allow-host", **several, metavar="NAME", help="the host names that a proxy passes on to a loopback server")
    add("--name", help="what responses call the model; default: --model")
    add("--response-template", metavar="FILE", help="JSON that tells how the model writes its reasoning and its calls")
    add("--no-think", action="store_true", help="switch reasoning off for the requests that do not ask for it")
    add("--max-length", type=int, metavar="N", help="tokens of a prompt and its answer; default: the model's limit")
    add("--max-rows", type=int, default=32, metavar="N", help="answers that are written at once; default: %(default)s")
    add("--max-queue", type=int, default=256, metavar="N", help="answers that may wait; default: %(default)s")
    add("--cache-mb", type=int, metavar="N", help="memory for cached prefixes; default: 1024, besides the longest one")
    add_cache_folder_arguments(parser)
    add_tune_argument(parser)
    add = add_model_arguments(parser)
    add("--max-new-tokens", type=int, metavar="N", help="for requests without max_tokens; default: all that fit")
    add("--temperature", type=float, metavar="T", help="for requests without one; default: the model's, or 1")
    parser.set_defaults(run=run)


def _check(args: argparse.Namespace) -> None:
    if missing := [name for name in _NEEDS if importlib.util.find_spec(name) is None]:
        raise ImportError(f"Serving needs {', '.join(missing)}. Install the package with its extra: '.[serve]'.")
    check_number("--port", args.port, 0, 65535, whole=True)
    least = {"max_length": 2, "max_rows": 1, "max_queue": 0, "cache_mb": 0, "max_new_tokens": 1, "temperature": 0}
    for name, low in least.items():
        if getattr(args, name) is not None:
            check_number(f"--{name.replace('_', '-')}", getattr(args, name), low, whole=name != "temperature")
    if not all(re.fullmatch("[!-~]+", key) for key in _api_keys(args)):
        raise ValueError("An API key must be ASCII text without spaces, and cannot be empty.")
    for origin in args.allow_origin:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\sA-Z]+", origin):
            raise ValueError(f"--allow-origin takes * or a lower-case scheme://host[:port], got {origin!r}.")
    drafting_options(args)


def _api_keys(args: argparse.Namespace) -> list[str]:
    variable = os.environ.get("TIDAR_API_KEY")
    return args.api_key or ([] if variable is None else variable.split() or [""])


def _bound(host: str, port: int) -> socket.socket:
    """Takes the port before the model is loaded, so that a taken one is known at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(f"Cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def _template_in(path: str) -> dict[str, Any]:
    try:
        template = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"--response-template: {path} is not JSON: {error}") from None
    if not isinstance(template, dict) or "fields" not in template:
        raise ValueError(f"--response-template: {path} must hold an object with `fields`.")
    return template


def make_server(args: argparse.Namespace, address: str) -> tuple["Server", str]:
    """Loads the model. Returns its server, which is to listen on the IP `address`, and a description."""
    from ..serve.access import Access
    from ..serve.app import App
    from ..serve.intake import Intake
    from ..serve.server import Server

    service = start_service(
        args,
        max_rows=args.max_rows,
        cache_bytes=args.cache_mb and args.cache_mb * 1024**2,
        response_template=args.response_template and _template_in(args.response_template),
    )
    config, limit = service.model.generation_config, service.limits.positions.limit
    if (args.max_length or limit) > limit:
        raise ValueError(f"--max-length is {args.max_length}, and the model has {limit} positions.")
    temperature = (config.do_sample and config.temperature) or 1.0 if args.temperature is None else args.temperature
    defaults = args.max_new_tokens, temperature, "none" if args.no_think else None
    intake = Intake(service, args.name or args.model, args.max_length or limit, *defaults)
    if refusal := service.rules.chat.refusal:
        print(f"Requests with tools will be refused: {refusal}.", file=sys.stderr)
    description = f"{intake.name} ({service.runner_name} runner, up to {intake.max_length:,} tokens)"
    access = Access(address, _api_keys(args), args.allow_origin, [args.host, *args.allow_host])
    return Server(service, App(service, intake, args.max_queue, access)), description


def _on_first_signal(stop: Callable[[], None]) -> None:
    def handle(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        os.write(2, b"Finishing the open requests. A second signal ends them.\n")
        stop()

    for number in (numbers := (signal.SIGTERM, signal.SIGINT)):
        signal.signal(number, handle)


def run(args: argparse.Namespace) -> None:
    _check(args)
    with _bound(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]
        server, description = make_server(args, host)
        if not (ipaddress.ip_address(host).is_loopback or _api_keys(args)):
            print("Anyone who can reach this machine can use the model. Set --api-key.", file=sys.stderr)
        gc.freeze()  # A full collection would otherwise go through all of torch and Transformers, between two steps.
        _on_first_signal(server.stop)
        print(f"Serving {description} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
        server.run(listener)
