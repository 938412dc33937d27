"""Times a DFlash drafter beside its model in int8, with random weights in the shapes of Qwen3-4B and its drafter.

Random weights guess nothing, so each step is given a chain of guesses, and is told that some of them were right.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from shape_speed import CONTEXT, ROUNDS, fill, random_model
from transformers import Qwen3Config

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.bench.machine import describe_machine
from modeling_tidar.draft_models.dflash import DFlashProposer
from modeling_tidar.drafting.constants import DRAFT_CANDIDATES
from modeling_tidar.drafting.hints import SamplingHints
from modeling_tidar.drafting.options import Options
from modeling_tidar.drafting.plan import Plan, likely_tokens
from modeling_tidar.drafting.proposer import Draft, RowStart, Search
from modeling_tidar.drafting.tree import Guess, Tree

SIZES: dict[str, Any] = {"vocab_size": 151936, "hidden_size": 2560, "intermediate_size": 9728, "head_dim": 128}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
LAYERS, DRAFT_LAYERS, ACCEPTED = 36, 5, 3


def build(folder: Path) -> TiDARForCausalLM:
    random_model(Qwen3Config(num_hidden_layers=LAYERS, **SIZES)).save_pretrained(folder / "model")
    config, width = Qwen3Config(num_hidden_layers=DRAFT_LAYERS, **SIZES), SIZES["hidden_size"]
    tensors = {name: own for name, own in random_model(config).model.state_dict().items() if "embed" not in name}
    more = {"fc.weight": torch.empty(width, DRAFT_LAYERS * width), "hidden_norm.weight": torch.empty(width)}
    fill(more.items())
    own = {"architectures": ["DFlashDraftModel"], "block_size": 16, "num_target_layers": LAYERS}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | own | {"dflash_config": {"mask_token_id": 0}}))
    save_file(tensors | more, folder / "model.safetensors")
    return TiDARForCausalLM.from_backbone(folder / "model", drafter=folder, weights="int8")


@torch.no_grad()
def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = build(Path(folder))
        engine = model.runtime.engine(Options.checked(model.config.block_size, "tree"), "native")
        runner, proposer = engine.runner, engine.guesser.proposers[0]
        assert isinstance(proposer, DFlashProposer)
        row = runner.open()
        proposer.open(row, RowStart([]))

        def run(plan: Plan, path: list[int]) -> None:
            (output,) = runner.run(plan)
            runner.keep([path])
            assert output.taps is not None
            kept = plan.rows[0].kept(path)
            proposer.read_taps(row, kept, output.taps[kept])

        run(Plan().add(row, Tree.chain([1]), range(CONTEXT)), [0])

        def step(guesses: int) -> tuple[float, float]:
            """Returns the seconds of drafting, and those of the model."""
            start = time.perf_counter()
            if guesses:
                proposer.states[row].depth = guesses
                proposer.run_blocks([Draft(row, Guess(1), Search(guesses), SamplingHints())])
                likely_tokens(proposer.states[row].logits, DRAFT_CANDIDATES)
            drafted = time.perf_counter()
            run(Plan().add(row, Tree.chain(range(1 + guesses))), list(range(1 + min(guesses, ACCEPTED))))
            return drafted - start, time.perf_counter() - drafted

        counts = 0, 3, 7, 15
        rounds = [[step(count) for count in counts] for _ in range(ROUNDS)]
    print(
        describe_machine(), "\n\n| guesses | drafting, ms | the model, ms | drafting's share |\n" + "| --- " * 4 + "|"
    )
    for count, times in zip(counts, zip(*rounds, strict=True), strict=True):
        drafting, checking = map(statistics.median, zip(*times, strict=True))
        print(f"| {count} | {drafting * 1e3:.0f} | {checking * 1e3:.0f} | {drafting / (drafting + checking):.0%} |")


if __name__ == "__main__":
    main()
