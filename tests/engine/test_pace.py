"""Chunks of a prefill are sized by time. The clock here is a made-up machine's."""

import pytest
from tiny import make_tokenizer, noise, stock_model

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.chat.answer import Answer
from modeling_tidar.chat.sampling import Sampling
from modeling_tidar.chat.service import Service
from modeling_tidar.runners.native.runner import NativeRunner


@pytest.mark.parametrize("per_token", [0.15, 0.02])
def test_a_stream_waits_at_most_ten_usual_steps_and_the_prefill_loses_little(per_token, monkeypatch):
    model = TiDARForCausalLM.from_backbone(stock_model(max_position_embeddings=4000))
    vars(model.generation_config).update(drafting="off", draft_lookup=False)
    service = Service(model, make_tokenizer(), max_rows=2, cache_bytes=0)
    service.rules.end_tokens, steps, run = set(), [], NativeRunner.run

    def timed_run(runner, plan):
        """A step takes 1, and more for each token of a prompt: three times as much at its end as at its start."""
        steps.append(1 + sum(part.root * per_token * (1 + runner.length(part.row) / 1500) for part in plan.rows))
        return run(runner, plan)

    monkeypatch.setattr(NativeRunner, "run", timed_run)
    monkeypatch.setattr("modeling_tidar.engine.engine.perf_counter", lambda: sum(steps))

    def prefill():
        first = len(steps)
        service.submit([Answer(service.rules, noise(1, 3000)[0].tolist(), Sampling(1, 0), streams=False)])
        while not service.step():
            pass
        return steps[first:]

    alone = prefill()
    service.submit([Answer(service.rules, [1, 2], Sampling(3000, 0), streams=False)])
    service.step()
    beside = prefill()
    assert max(beside) <= 10 < max(alone)
    assert sum(beside) <= 1.2 * sum(alone)
