"""The short benchmark at the end of `tidar train-drafter`."""

import time
from collections import Counter

from ..modeling_tidar import TiDARForCausalLM
from ..runners.native.weights.packed import is_packed
from .engines import make_engine

# Stock `generate` is slow, and its speed depends little on the text.
_STOCK_TOKENS = 24


def verdict(model: TiDARForCausalLM, prompts: list[list[int]], max_new_tokens: int, patience: float) -> str:
    """Times the ways of generating in turn, on as many of `prompts` as take `patience` seconds, and describes them."""
    if not prompts:
        return "No prompt was left to try it on. `tidar bench` measures it."
    deadline, greedy = time.perf_counter() + patience, {"do_sample": False, "num_beams": 1}
    shape, layout = "trees of 16 slots", {"drafting": "tree", "draft_slots": 16}
    if model.parts.backbone.is_recurrent:
        shape, layout = "chains", {"drafting": "quadratic"}
    ways = ["tidar", "off"] + ["stock"] * (not is_packed(model))  # It would widen each weight at each step.
    engines = {way: make_engine(way, model, greedy) for way in ways}
    engines["masks"] = make_engine("masks", model, greedy, layout)
    engines["tidar"](prompts[:1], 4)  # The first call prepares the runner.
    # For a large model, one whole answer by each way would take minutes.
    step = model.runtime.costs(model.runtime.prepare())(1)
    max_new_tokens = min(max_new_tokens, max(_STOCK_TOKENS, int(patience / step / len(engines))))
    tokens, forwards, seconds = Counter[str](), Counter[str](), dict.fromkeys(engines, 0.0)
    for count, prompt in enumerate(prompts, 1):  # noqa: B007
        for way, engine in engines.items():
            answers = engine([prompt], min(_STOCK_TOKENS, max_new_tokens) if way == "stock" else max_new_tokens)
            # Without prefill and its token, since the answers differ in length.
            seconds[way] += time.perf_counter() - (answers.first_token_at or 0)
            tokens[way] += len(answers.tokens[0])
            forwards[way] += answers.forwards or 0
        if time.perf_counter() > deadline:
            break
    ours, off, *stock = (max(1, tokens[way] - count) / seconds[way] for way in ways)
    over_stock = f", and {ours / stock[0]:.2f}x that of stock generate" if stock else ""
    return (
        f"On {count} held-out prompt{'s' * (count > 1)}: {tokens['tidar'] / forwards['tidar']:.2f} tokens a forward, "
        f"and {tokens['masks'] / forwards['masks']:.2f} from the drafter alone in {shape}.\n"
        f"{ours:.1f} tokens a second after the first: {ours / off:.2f}x the speed without guesses{over_stock}."
    )
