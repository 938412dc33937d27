"""Trains a drafter for each number of minutes, and draws its tokens a forward. It keeps what is finished in --work."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

from matplotlib.figure import Figure

TIDAR = [sys.executable, "-m", "modeling_tidar"]
MASKS_ALONE = ["--stock", "0", "--drafting", "tree", "--draft-slots", "16", "--no-lookup", "--json"]


def tokens_per_forward(model: str, minutes: int, prompts: str, work: Path) -> float:
    drafter = work / f"{minutes}-{quote(model, safe='')}"
    report = drafter / f"report-{quote(prompts, safe='')}.json"
    if not (drafter / "config.json").exists():
        job = ["train-drafter", model, "--minutes", str(minutes), "--int8", "--output", str(drafter)]
        subprocess.run([*TIDAR, *job], check=True)
    if not report.exists():
        bench = ["bench", "--model", str(drafter), "--prompts", prompts, *MASKS_ALONE]
        report.write_bytes(subprocess.check_output([*TIDAR, *bench]))
    return json.loads(report.read_bytes())["engines"]["tidar"]["tokens_per_forward"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--minutes", type=int, nargs="+", default=[3, 10, 60])
    parser.add_argument("--prompts", default="public")
    parser.add_argument("--work", type=Path, default=Path("runs/drafter-curve"))
    parser.add_argument("--plot", default="docs/drafter.png")
    args = parser.parse_args()
    curve = {time: tokens_per_forward(args.model, time, args.prompts, args.work.absolute()) for time in args.minutes}
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(curve), list(curve.values()), marker="o")
    for minutes, tokens in curve.items():
        axes.annotate(f"{tokens:.2f}", (minutes, tokens), xytext=(0, 7), textcoords="offset points", ha="center")
        print(f"--minutes {minutes}: {tokens:.2f} tokens a forward")
    axes.set(xscale="log", xlabel="--minutes", ylabel="tokens a forward", title=Path(args.model).name)
    axes.set_ylim(1, 1.1 * max(curve.values()))
    axes.set_xticks(list(curve), list(map(str, curve)))
    axes.minorticks_off()
    figure.savefig(args.plot, dpi=120)


if __name__ == "__main__":
    main()
