"""The arguments that choose a model and its way of generating, which the commands share."""

import argparse
import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from ..checkpoints import nemotron
from ..checkpoints.damage import check_no_tidar_weights
from ..checkpoints.downloads import revision_and_subfolder
from ..checkpoints.drafter_files import is_drafter_alone
from ..checkpoints.resolving import ModelFiles, resolve, resolve_gguf, resolve_repository
from ..checks import check_number
from ..draft_models.dflash_format import is_published, target_in
from ..drafting.options import LAYOUTS, Options
from ..loading import default_small_model
from ..loading.plan import LoadPlan, plan_checkpoint, plan_conversion, plan_drafter_alone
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
        '(its own head), "self" (a 4-bit copy), "none", or "auto", the default, which takes the first of those three. '
        f"For a large model it downloads {default_small_model.NAME} ({default_small_model.MEGABYTES} MB) to guess too",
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
    sampling: dict[str, Any] = {"do_sample": bool(args.temperature)}
    if args.temperature:
        sampling["temperature"] = args.temperature
    sampling["num_beams"] = 1
    return sampling, drafting_options(args)


def find_model(name: str, **hub: Any) -> ModelFiles:
    """Resolves a name from the command line, where one that means nothing was more likely meant as a folder."""
    if files := resolve_gguf(name, hub):
        return files
    path = Path(name)
    if not path.is_dir() and (name.startswith(("/", ".", "~")) or len(path.parts) > 2):
        raise FileNotFoundError(f"No such folder: {name}")
    try:
        files = resolve_repository(name, hub)
    except OSError as error:
        is_refused = isinstance(error, PermissionError | ConnectionError)
        if is_refused or path.is_dir() or len(path.parts) == 1 or not path.parent.is_dir():
            raise
        raise FileNotFoundError(f"No such folder: {name}. The Hub has no such model at hand either.") from error
    stock = files.base or files
    check_no_tidar_weights(stock.name, stock.config_dict, stock.hub)
    return files


def find_model_argument(args: argparse.Namespace) -> ModelFiles:
    """Resolves `--model`. Without `--drafter`, the drafter's revision and subfolder are its own."""
    return find_model(args.model, **{} if args.drafter else revision_and_subfolder(vars(args), "drafter_"))


def read_config(files: ModelFiles) -> PreTrainedConfig:
    """Returns a model's config, or has Transformers say why it does not know the model."""
    if files.config_dict.get("model_type") in CONFIG_MAPPING or nemotron.is_nemotron(files.config_dict):
        return files.config
    stock = files.base or files
    return AutoConfig.from_pretrained(stock.name, **stock.hub)


def _target_of(drafter: ModelFiles, args: argparse.Namespace) -> ModelFiles:
    """Returns the model that a published drafter names."""
    name = target_in(drafter.config_dict)
    if args.drafter or not name:
        raise ValueError(f"{args.model} is a drafter. Name its model: --model MODEL --drafter {args.model}")
    target = resolve(name, {})
    # Transformers would offer to run that code.
    if target.config_dict.get("model_type") not in CONFIG_MAPPING or "auto_map" in get_tokenizer_config(name):
        raise ValueError(f"{args.model} names {name}, which has code of its own. Give that as --model yourself.")
    return target


def plan_of(args: argparse.Namespace, keeps_originals: bool = False) -> LoadPlan:
    """Unless the model `keeps_originals`, `--weights` applies as it loads. Otherwise `optimize` is to apply it.

    Where `--model` is a published drafter, this makes that `--drafter`, and the target that it names `--model`.
    """
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda was given, and PyTorch finds no GPU.")
    files = find_model_argument(args)
    if is_published(files.config_dict):
        files = _target_of(files, args)
        args.drafter = args.model
        args.model = files.name
    read_config(files)
    if args.drafter == "self" and args.weights == "int8":
        keeps_originals = True  # The 4-bit copy is made from them.
    options = {
        "dtype": args.dtype,
        "weights": None if keeps_originals else args.weights,
        "strict_drafter": args.strict_drafter,
    }
    if not files.is_tidar:
        drafter = {None: "auto", "none": None}.get(args.drafter or None, args.drafter)
        options |= {"drafter_revision": args.drafter_revision, "drafter_subfolder": args.drafter_subfolder}
        plan = plan_conversion(files, drafter=drafter, **options)
    elif args.drafter:
        raise ValueError(f"{args.model} has a drafter of its own. --drafter is for a stock model.")
    elif is_drafter_alone(files.name, **files.hub):
        plan = plan_drafter_alone(files, options)
    else:
        plan = plan_checkpoint(files, {"dtype": args.dtype})
    if not _uses_draft_models(args):  # The small model is not worth a download.
        plan = dataclasses.replace(plan, guessers=plan.guessers.without_small_model())
    return dataclasses.replace(plan, copy_cache=CopyCache.from_environment(_say))


def with_tokenizer(plan: LoadPlan) -> tuple[LoadPlan, PreTrainedTokenizerBase]:
    """Loads the backbone's tokenizer. Returns it, after a plan whose draft models do not load it again."""
    tokenizer = plan.backbone.load_tokenizer()
    return dataclasses.replace(plan, tokenizer=tokenizer, shares_tokenizer=True), tokenizer


def _uses_draft_models(args: argparse.Namespace) -> bool:
    """Whether `--drafting` is a layout in which they get a turn."""
    return args.drafting in (None, "auto", "tree")


def _device(model: TiDARForCausalLM, args: argparse.Namespace) -> str:
    """Returns `--device`, or else the one with the fastest runner that the command may take for a model on the CPU."""
    if args.device:
        return args.device
    if args.weights or is_packed(model) or not torch.cuda.is_available():
        return "cpu"  # Only the native runner has quantized weights.
    is_small = model.backbone.get_memory_footprint() <= _SMALL_MODEL_BYTES
    if is_small and not getattr(args, "tune", False) and not model.runtime.why_not_native():
        _say("Using the native runner on the CPU. For the GPU, pass --device cuda or --tune.")
        return "cpu"
    return "cuda"


def load_model(plan: LoadPlan, args: argparse.Namespace) -> TiDARForCausalLM:
    # Converting tries the backbone out, which would otherwise leave all of its original weights in memory.
    is_quantized_later = args.weights and not plan.weights and not plan.is_checkpoint
    with ReleasingWeights() if is_quantized_later else contextlib.nullcontext():
        model = TiDARForCausalLM.from_plan(plan)
    packed = first_packed(model)
    if plan.is_checkpoint and packed is not None and args.weights not in (None, packed.format):
        raise ValueError(f"--weights {args.weights} {NEEDS_ORIGINALS}.")
    if args.drafting == "off":
        model.runtime.draft_models = ()  # They would get no turn, so they need no preparing.
    model.backbone.generation_config = model.generation_config
    return model.to(_device(model, args))


def say_what_guesses(model: TiDARForCausalLM, plan: LoadPlan, args: argparse.Namespace) -> None:
    """Tells the user what `--drafter auto` has chosen."""
    if not plan.is_automatic or args.drafting == "off":
        return
    draft_models = model.runtime.draft_models if _uses_draft_models(args) else ()
    reasons = {draft_model: model.runtime.why_idle(draft_model) for draft_model in draft_models}
    sources = [draft_model.title for draft_model, why_idle in reasons.items() if why_idle is None]
    if model.config.draft_model is None:
        sources.insert(0, "the bundled drafter")
    if sources:
        _say(f"--drafter auto: guesses come from {' and '.join(sources)}.")
    elif not reasons:
        _say(f"--drafter auto: this model has no bundled drafter, and --drafting {args.drafting} uses no draft model.")
    else:
        (why,) = reasons.values()
        _say(f"--drafter auto: only lookup guesses, and no 4-bit copy, since {why}. See `tidar train-drafter`.")


def optimize(model: TiDARForCausalLM, weights: str | None) -> TiDARForCausalLM:
    """Calls `optimize_for_generation`, after a word of warning if that will compile."""
    if weights is None and model.runtime.why_not_native():
        _say("Compiling the step. The first time, this takes a minute or two.")
    return model.optimize_for_generation(weights=weights)


def add_tune_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tune", action="store_true", help="for a model that the native runner does not take: compile the step first"
    )


def prepare(model: TiDARForCausalLM, plan: LoadPlan, args: argparse.Namespace) -> None:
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
    say_what_guesses(model, plan, args)
    if not reason or args.drafting in (None, "auto"):
        model.runtime.prepare()
