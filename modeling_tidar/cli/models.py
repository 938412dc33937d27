"""The arguments that choose a model and its way of generating, which the commands share."""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from ..checkpoints import nemotron
from ..checkpoints.conversion import check_saved_config
from ..checkpoints.damage import check_no_tidar_weights
from ..checkpoints.downloads import place_in
from ..checkpoints.drafter_files import find_backbone, is_drafter_alone
from ..checkpoints.gguf.file import GgufFile
from ..checkpoints.gguf.names import find_gguf
from ..checkpoints.tokenizer_files import tokenizer_of
from ..checkpoints.wrappers import base_of_adapter
from ..checks import check_number
from ..configuration_tidar import TiDARConfig
from ..draft_models.dflash_format import is_published, target_in
from ..drafting.options import LAYOUTS, Options
from ..modeling_tidar import TiDARForCausalLM
from ..runners.native.weights.copy_cache import CopyCache
from ..runners.native.weights.packed import NEEDS_ORIGINALS, first_packed, is_packed
from ..runners.native.weights.pages import ReleasingWeights

BUNDLED_BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# On a GPU the plain runner's step is bound by Python, at some tens of milliseconds. A CPU reads this much in that time.
_SMALL_MODEL_BYTES = 10**9


AddCommand = Callable[..., argparse.ArgumentParser]


def _say(line: str) -> None:
    print(line, file=sys.stderr)


def add_drafter_arguments(add: Callable[..., object], help: str) -> None:
    add("--drafter", type=lambda name: None if name == "auto" else name, help=help)
    add("--drafter-revision", metavar="REVISION", help="the branch, tag or commit of that drafter")
    add("--drafter-subfolder", metavar="FOLDER", help="its folder within the repository")


def add_model_arguments(parser: argparse.ArgumentParser) -> Callable[..., object]:
    """Returns what adds an argument to the group "generation"."""
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        default=BUNDLED_BACKBONE,
        help="a folder or Hub id (a TiDAR checkpoint, a drafter or a stock model), a GGUF file, or REPOSITORY:Q4_K_M "
        "(default: %(default)s with its bundled drafter)",
    )
    add_drafter_arguments(
        add,
        'for a stock model: a drafter, also DFlash or DSpark, or a smaller model (folder or Hub id), "bundled", "mtp" '
        '(its own head), "self" (a 4-bit copy), "none", or "auto", the default, which takes the first of those three',
    )
    add(
        "--strict-drafter",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="off: take one that was made for a relative of the model",
    )
    add("--dtype", choices=("auto", "bfloat16", "float16", "float32"), default="auto", help="default: as saved")
    add("--weights", choices=("int8", "int4"), help="generate with quantized weights: faster, and changes the text")
    add("--device", choices=("cpu", "cuda"), help="default: cuda where there is one, but for a small model")
    add("--threads", type=int, metavar="N", help="default: the CPU's cores, within a container's quota")
    add = parser.add_argument_group("generation").add_argument
    add("--drafting", choices=LAYOUTS, help="the layout of a step; default: auto")
    add("--draft-slots", type=int, metavar="N", help="the most slots that a row takes in a step")
    add(
        "--lookup",
        action=argparse.BooleanOptionalAction,
        help="guesses from the text so far; default: on for auto and tree",
    )
    add("--beta", type=float, help="below 1, mixes the masks' logits in, which changes the text")
    return add


def add_answer_arguments(add: Callable[..., object], max_new_tokens: int, raw: bool = False) -> None:
    add("--max-new-tokens", type=int, default=max_new_tokens, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.0, metavar="T", help="sample at T; default: 0, greedy")
    if raw:
        add("--raw", action="store_true", help="do not put prompts into the chat template")


def drafting_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns TiDAR's own arguments of `generate`, checked."""
    drafting = {
        "drafting": args.drafting,
        "draft_lookup": args.lookup,
        "draft_slots": args.draft_slots,
        "beta": args.beta,
    }
    Options.checked(1, **drafting)
    return drafting


def generation_options(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the checked arguments of `generate`: those that any model takes, and TiDAR's own."""
    check_number("--max-new-tokens", args.max_new_tokens, 1, whole=True)
    check_number("--temperature", args.temperature, 0)
    sampling: dict[str, Any] = (
        {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    )
    sampling["num_beams"] = 1
    return sampling, drafting_options(args)


def place_of(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the `revision` and `subfolder` of `--model`. Without `--drafter`, the drafter's are its own."""
    return {} if args.drafter else place_in(vars(args), "drafter_")


def read_config(name: str, **place: Any) -> PreTrainedConfig:
    if file := find_gguf(name, place):
        return GgufFile(file).config
    path = Path(name)
    if not path.is_dir() and (name.startswith(("/", ".", "~")) or len(path.parts) > 2):
        raise FileNotFoundError(f"No such folder: {name}")
    try:
        saved = check_saved_config(name, **place)
    except OSError as error:
        is_refused = isinstance(error, PermissionError | ConnectionError)
        if is_refused or path.is_dir() or len(path.parts) == 1 or not path.parent.is_dir():
            raise
        raise FileNotFoundError(f"No such folder: {name}. The Hub has no such model at hand either.") from error
    name, place = base_of_adapter(name, **place) or (name, place)
    check_no_tidar_weights(name, saved, place)
    return nemotron.stock_config(saved) if nemotron.is_nemotron(saved) else AutoConfig.from_pretrained(name, **place)


def find_target(args: argparse.Namespace) -> None:
    """Where `--model` is a published drafter, makes that `--drafter`, and the target that it names `--model`.

    Where it is a GGUF file on the Hub, fetches that.
    """
    if path := find_gguf(args.model, {}):
        args.name, args.model = getattr(args, "name", None) or args.model, path
        return
    try:
        settings = check_saved_config(args.model, **place_of(args))
    except (OSError, ValueError):
        return  # Loading it says why.
    if is_published(settings):
        if args.drafter or not (target := target_in(settings)):
            raise ValueError(f"{args.model} is a drafter. Name its model: --model MODEL --drafter {args.model}")
        if _needs_its_code(target):
            raise ValueError(f"{args.model} names {target}, which has code of its own. Give that as --model yourself.")
        args.model, args.drafter = target, args.model


def _needs_its_code(name: str) -> bool:
    """Whether Transformers may offer to run code from a model's files."""
    is_known = check_saved_config(name).get("model_type") in CONFIG_MAPPING
    return not is_known or "auto_map" in get_tokenizer_config(name)


def backbone_of(args: argparse.Namespace) -> tuple[str, dict[str, str]]:
    """Returns where the tokenizer and the stock weights of `--model` are. For a drafter, that is its backbone."""
    name, place = args.model, place_of(args)
    if isinstance(config := read_config(name, **place), TiDARConfig):
        return find_backbone(name, config) if is_drafter_alone(name, **place) else (name, place)
    return name, {}


def load_tokenizer(args: argparse.Namespace) -> PreTrainedTokenizerBase:
    return tokenizer_of(*backbone_of(args))


def _device(model: TiDARForCausalLM, args: argparse.Namespace) -> str:
    """Returns `--device`, or else the one with the fastest runner that the command may take for a model on the CPU."""
    if args.device or args.weights or is_packed(model) or not torch.cuda.is_available():
        return args.device or "cpu"  # Only the native runner has quantized weights.
    is_small = model.backbone.get_memory_footprint() <= _SMALL_MODEL_BYTES
    if is_small and not getattr(args, "tune", False) and not model.runtime.why_not_native():
        _say("Using the native runner on the CPU. For the GPU, pass --device cuda or --tune.")
        return "cpu"
    return "cuda"


def load_model(args: argparse.Namespace, dtype: str | None = None, keeps_originals: bool = False) -> TiDARForCausalLM:
    """`dtype` takes the place of `--dtype`. Unless it `keeps_originals`, `--weights` applies where it can at once."""
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda was given, and PyTorch finds no GPU.")
    dtype, cache = dtype or args.dtype, CopyCache.from_environment(_say)
    keeps_originals |= (args.drafter, args.weights) == ("self", "int8")  # The 4-bit copy is made from them.
    quantized: dict[str, Any] = (
        {"weights": args.weights, "_cache": cache} if args.weights and not keeps_originals else {}
    )
    if isinstance(read_config(args.model, **(place := place_of(args))), TiDARConfig):
        if args.drafter:
            raise ValueError(f"{args.model} has a drafter of its own. --drafter is for a stock model.")
        strict = {"strict_drafter": args.strict_drafter, **quantized} if is_drafter_alone(args.model, **place) else {}
        model = TiDARForCausalLM.from_pretrained(args.model, dtype=dtype, **strict, **place)
        if not strict and (packed := first_packed(model)) is not None and args.weights not in (None, packed.format):
            raise ValueError(f"--weights {args.weights} {NEEDS_ORIGINALS}.")
    else:
        # Converting tries the backbone out, which would otherwise leave all of its original weights in memory.
        with ReleasingWeights() if args.weights and keeps_originals else contextlib.nullcontext():
            model = TiDARForCausalLM.from_backbone(
                args.model,
                drafter=None if args.drafter == "none" else args.drafter or "auto",
                drafter_revision=args.drafter_revision,
                drafter_subfolder=args.drafter_subfolder,
                strict_drafter=args.strict_drafter,
                dtype=dtype,
                **quantized,
            )
    model.runtime.keep_copies_in(cache)
    if args.drafting == "off":
        model.runtime.draft_model = None  # It would get no turn, so it needs no copy.
    model.backbone.generation_config = model.generation_config
    return model.to(_device(model, args))


def say_what_guesses(model: TiDARForCausalLM, args: argparse.Namespace, runner_name: str) -> None:
    """Tells the user what `--drafter auto` has chosen."""
    if args.drafter or args.drafting == "off" or isinstance(read_config(args.model, **place_of(args)), TiDARConfig):
        return
    if (draft := model.runtime.draft_model) is None:
        _say("--drafter auto: the bundled drafter guesses.")
    elif why := draft.why_idle(model.parts, runner_name, model.runtime.weights):
        _say(f"--drafter auto: only lookup guesses, and no 4-bit copy, since {why}. See `tidar train-drafter`.")
    else:
        _say(f"--drafter auto: guesses come from {draft.title}.")


def optimize(model: TiDARForCausalLM, weights: str | None) -> TiDARForCausalLM:
    """Calls `optimize_for_generation`, after a word of warning if that will compile."""
    if weights is None and model.runtime.why_not_native():
        _say("Compiling the step. The first time, this takes a minute or two.")
    return model.optimize_for_generation(weights=weights)


def add_tune_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tune", action="store_true", help="for a model that the native runner does not take: compile the step first"
    )


def prepare(model: TiDARForCausalLM, args: argparse.Namespace) -> None:
    """Does what happens once in a process, to keep it out of the speed. Says why a runner is a slow one."""
    if args.weights and not is_packed(model):
        optimize(model, args.weights)
    with warnings.catch_warnings(action="ignore"):  # Some of the reasons also come as a warning.
        reason = model.runtime.why_not_native()
    if reason:
        advice = "" if args.tune else " The plain runner is slower: --tune compiles the step."
        _say(f"Not using the native runner: {reason}.{advice}")
        model.runtime.has_advised = True
    if reason and args.tune:
        optimize(model, None)
    say_what_guesses(model, args, "plain" if reason else "native")
    if not reason or args.drafting in (None, "auto"):
        model.runtime.prepare()
