"""The tables that come from the small conversions."""

import functools
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from modeling_tidar.bench.engines import make_engine
from modeling_tidar.bench.measure import Batch, measure, summarize

from .conversions import trained
from .corpus import held_out, tokenizer_of
from .report import Runs, Table
from .scores import GREEDY, SAMPLED, draft, drafting_figures, judged_perplexity, losses
from .study import Study

_LOSSES = {"AR loss": ".3f", "diffusion loss": ".3f"}
_DRAFTING = {
    "greedy: tokens a forward": ".2f",
    "greedy: repeats": ".0%",
    "sampled: tokens a forward": ".2f",
    "sampled: repeats": ".0%",
}
_WAYS = {"greedy": GREEDY, "sampled": SAMPLED}


def _load(study: Study, name: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(study.folder / name, device_map=study.size.device)
    # Every model is scored under the mask that generation uses.
    model.config.training_mask = "prefix"
    return model


def _rows(study: Study, count: int) -> list[list[int]]:
    return study.once(f"held-out-{count}", lambda: held_out(study, tokenizer_of(study), count))


def _prompts(study: Study) -> tuple[list[list[int]], int]:
    """Returns the first quarter of some held-out rows, and the number of tokens that fill them up."""
    start = study.size.length // 4
    return [row[:start] for row in _rows(study, study.size.prompts)], study.size.length - start


def _by_way(figures: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {f"{way}: {name}": value for way in figures for name, value in figures[way].items()}


def _losses(study: Study, name: str) -> dict[str, float]:
    return study.once(f"{name}-losses", lambda: losses(_load(study, name), _rows(study, study.size.held_out_rows)))


def _drafting(study: Study, name: str, beta: float = 1.0) -> dict[str, Any]:
    def compute() -> dict[str, Any]:
        model = _load(study, name)
        return _by_way({way: draft(model, *_prompts(study), beta=beta, **_WAYS[way]) for way in _WAYS})

    return study.once(f"{name}-beta-{beta}", compute)


def _scored(study: Study, labels: dict[str, str]) -> dict[str, Runs]:
    """Returns a row for each variant in `labels`, with its losses and its drafting."""
    runs = trained(study, *labels)
    return {labels[key]: [_losses(study, name) | _drafting(study, name) for name in runs[key]] for key in labels}


def _race(study: Study, entries: dict[str, tuple[str, dict[str, Any]]], way: str) -> dict[str, dict[str, Any]]:
    """Times (run, options) entries in turn, a prompt at a time, against the first one's stock backbone."""
    models = {name: _load(study, name) for name, _ in entries.values()}
    engines = {"stock": make_engine("stock", next(iter(models.values())), _WAYS[way])}
    # The plain runner has the stock model's layers, so the whole gain is that of drafting.
    sampling = _WAYS[way] | {"runner": "plain"}
    engines |= {key: make_engine("masks", models[run], sampling, layout) for key, (run, layout) in entries.items()}
    prompts, new_tokens = _prompts(study)
    runs = measure(engines, [Batch("", [prompt]) for prompt in prompts], new_tokens, repeats=1)
    summary = {key: summarize(runs, key, {"stock": "stock"}) for key in entries}
    return {
        key: drafting_figures([run.answers for run in runs[key]])
        | {"speed over stock": summary[key]["speedup"], "equal answers": summary[key]["equal_answers"]}
        for key in entries
    }


def ar_side(study: Study) -> Table:
    runs = trained(study, "twin", "default")
    twins, converted = ([_losses(study, name) for name in names] for names in runs.values())
    for twin, run in zip(twins, converted, strict=True):
        run["against its twin"] = run["perplexity"] / twin["perplexity"] - 1
    rows = {"the base": [_losses(study, "base")], "AR-only twin": twins, "TiDAR": converted}
    return Table("model", rows, {"perplexity": ".2f", "against its twin": "+.1%"}, ["perplexity"])


def block_size(study: Study) -> Table:
    sizes = {"block-4": 4, "default": 8, "block-16": 16}
    rows = _scored(study, {variant: str(size) for variant, size in sizes.items()})
    for seed, names in enumerate(zip(*trained(study, *sizes).values(), strict=True)):
        entries = {key: (name, {"drafting": "quadratic"}) for key, name in zip(rows, names, strict=True)}
        for key, raced in study.once(f"block-race-{seed}", functools.partial(_race, study, entries, "greedy")).items():
            rows[key][seed] |= {"slots": int(key) * (1 + int(key)), "greedy: speed": raced["speed over stock"]}
    columns = {"slots": "d", "AR loss": ".3f"} | _DRAFTING | {"greedy: speed": ".2f"}
    return Table(
        "`block_size`", rows, columns, ["greedy: tokens a forward", "sampled: tokens a forward", "greedy: speed"]
    )


def alpha(study: Study) -> Table:
    rows = _scored(study, {"alpha-0.25": "0.25", "default": "1", "alpha-4": "4"})
    return Table("`alpha`", rows, _LOSSES | _DRAFTING, [*_LOSSES, "sampled: tokens a forward"])


def beta(study: Study) -> Table:
    def judged(name: str, value: float) -> dict[str, float]:
        judge = AutoModelForCausalLM.from_pretrained(study.size.backbone, dtype="float32", device_map=study.size.device)
        tokenizer, decode = AutoTokenizer.from_pretrained(study.size.backbone), tokenizer_of(study).batch_decode
        prompts, drafted = decode(_prompts(study)[0]), _drafting(study, name, value)
        return {
            f"{way}: perplexity": judged_perplexity(judge, tokenizer, prompts, decode(drafted[f"{way}: answers"]))
            for way in _WAYS
        }

    rows = {
        f"{value:g}": [
            _drafting(study, name, value) | study.once(f"{name}-judged-{value}", functools.partial(judged, name, value))
            for name in trained(study, "default")["default"]
        ]
        for value in (1.0, 0.5, 0.0)
    }
    styles = {"tokens a forward": ".2f", "repeats": ".0%", "perplexity": ".1f"}
    plotted = ["sampled: tokens a forward", "sampled: perplexity"]
    return Table("`beta`", rows, _by_way(dict.fromkeys(_WAYS, styles)), plotted)


def layouts(study: Study) -> Table:
    (name,) = trained(study, "default", seeds=1)["default"]
    choices: dict[str, dict[str, Any]] = {
        "`quadratic`, 72 slots": {"drafting": "quadratic"},
        "`linear`, 9 and 8 slots": {"drafting": "linear"},
        "`tree`, up to 72 slots": {"drafting": "tree", "draft_slots": 72},
        "`tree`, up to 24 slots": {"drafting": "tree", "draft_slots": 24},
    }
    entries = {key: (name, options) for key, options in choices.items()}
    races = {way: study.once(f"layouts-{way}", functools.partial(_race, study, entries, way)) for way in _WAYS}
    rows = {key: [_by_way({way: race[key] for way, race in races.items()})] for key in choices}
    styles = {"tokens a forward": ".2f", "repeats": ".0%", "speed over stock": ".2f", "equal answers": ".0%"}
    plotted = ["greedy: tokens a forward", "sampled: tokens a forward"]
    return Table("`drafting`", rows, _by_way(dict.fromkeys(_WAYS, styles)), plotted)


def training_mask(study: Study) -> Table:
    labels = {"default": "`prefix`", "full-context": "`full_context`"}
    rows, curves = _scored(study, labels), {}
    for variant, names in trained(study, *labels).items():
        logs = [[entry for entry in study.training_log(name) if "diffusion_loss" in entry] for name in names]
        curves[labels[variant]] = [[(entry["step"], entry["diffusion_loss"]) for entry in log] for log in logs]
        for run, log in zip(rows[labels[variant]], logs, strict=True):
            run["diffusion loss in training"] = log[-1]["diffusion_loss"]
    columns = {"diffusion loss in training": ".3f"} | _LOSSES | _DRAFTING
    return Table("`training_mask`", rows, columns, ["greedy: tokens a forward"], curves)
