"""A short benchmark that tells how good a new drafter is."""

import time

from ..packaged.model import TiDARForCausalLM
from .engines import OVERRIDES, generate_answers

_WAYS = {"tidar": {}, "off": OVERRIDES["off"], "masks": OVERRIDES["masks-32"] | {"draft_slots": 16}, "stock": {}}
# Stock `generate` is slow, and its speed depends little on the text.
_STOCK_TOKENS = 24


def verdict(model: TiDARForCausalLM, prompts: list[list[int]], max_new_tokens: int, patience: float) -> str:
    """Times the ways of generating in turn, on as many of `prompts` as take `patience` seconds, and describes them."""
    if not prompts:
        return "No prompt was left to try it on. `tidar bench` measures it."
    deadline, greedy = time.perf_counter() + patience, {"do_sample": False, "num_beams": 1}
    generate_answers(model, greedy, prompts[:1], 4)  # The first call prepares the runner.
    tokens, forwards, seconds = (dict.fromkeys(_WAYS, 0.0) for _ in range(3))
    count, ways, shape = 0, _WAYS, "trees of 16 slots"
    if model._parts.backbone.is_recurrent:
        ways, shape = _WAYS | {"masks": {"drafting": "quadratic"}}, "chains"
    while count < len(prompts) and (not count or time.perf_counter() < deadline):
        for name, options in ways.items():
            own, length = (
                (model.backbone, min(_STOCK_TOKENS, max_new_tokens)) if name == "stock" else (model, max_new_tokens)
            )
            start = time.perf_counter()
            answers = generate_answers(own, greedy | options, [prompts[count]], length)
            # Without the prompt and its token, since the answers differ in length.
            seconds[name] += time.perf_counter() - (answers.first_token_at or start)
            tokens[name] += len(answers.tokens[0])
            forwards[name] += answers.forwards or 0
        count += 1
    speed = {name: max(1, tokens[name] - count) / seconds[name] for name in _WAYS}
    in_all, from_masks = (tokens[name] / forwards[name] for name in ("tidar", "masks"))
    return (
        f"On {count} held-out prompt{'s' * (count > 1)}: {in_all:.2f} tokens a forward, and {from_masks:.2f} from the "
        f"drafter alone in {shape}.\n"
        f"{speed['tidar']:.1f} tokens a second after the first: {speed['tidar'] / speed['off']:.2f}x the speed without "
        f"guesses, and {speed['tidar'] / speed['stock']:.2f}x that of stock generate."
    )
