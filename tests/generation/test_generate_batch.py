"""`generate_batch` drafts, and returns what Transformers' own does."""

import pytest
import torch
from tiny import stock_model, text
from transformers import ContinuousBatchingConfig, GenerationConfig

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.engine.row import Row

pytestmark = pytest.mark.usefixtures("each_runner")


def prompts(lengths=(9, 1, 40, 5, 12)):
    return [text(1, length)[0].tolist() for length in lengths]


def config(**settings):
    return GenerationConfig(**{"max_new_tokens": 25, "eos_token_id": 17} | settings)


def alone(model, prompt, **settings):
    return model.backbone.generate(torch.tensor([prompt]), config(**settings))[0, len(prompt) :].tolist()


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.3, "min_new_tokens": 9}])
@pytest.mark.parametrize("batching", [{}, {"max_requests_per_batch": 2, "max_batch_tokens": 16}])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_each_prompt_gets_its_stock_tokens_in_fewer_forwards(guessers, family, batching, settings):
    model, inputs = guessers(family), prompts()
    results = model.generate_batch(inputs, config(drafting="tree", **settings), ContinuousBatchingConfig(**batching))
    assert [result.generated_tokens for result in results.values()] == [alone(model, own, **settings) for own in inputs]
    stats = [result.draft_stats for result in results.values()]
    assert sum(own.tokens for own in stats) > 1.2 * sum(sum(own.accepted_histogram) for own in stats)


def test_the_results_are_those_of_the_stock_call(guesser):
    inputs, batching = prompts(), ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=128, return_logprobs=True)
    found, expected = (
        model.generate_batch(inputs, config(), batching, record_timestamps=True, max_new_tokens=12)
        for model in (guesser, guesser.to_backbone())
    )
    assert list(found) == list(expected)
    for ours, theirs in zip(found.values(), expected.values(), strict=True):
        assert isinstance(ours, type(theirs))
        for name in ("request_id", "prompt_ids", "generated_tokens", "status", "error"):
            assert getattr(ours, name) == getattr(theirs, name)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
        assert len(ours.timestamps) == len(ours.generated_tokens)
        assert ours.created_time <= ours.lifespan[0] <= ours.timestamps[0] <= ours.lifespan[1]


def test_samples_depend_on_the_seed_and_not_on_the_layout_or_the_load(guesser):
    inputs, found = prompts((4, 9)), []
    # Short or cold answers could be equal by chance.
    sampling = {"do_sample": True, "temperature": 2.0, "min_new_tokens": 15, "num_return_sequences": 2}
    for drafting, most, seed in (("off", 1, 5), ("tree", 8, 5), ("tree", 8, 6)):
        batching = ContinuousBatchingConfig(seed=seed, max_requests_per_batch=most)
        results = guesser.generate_batch(inputs, config(**sampling), batching, drafting=drafting)
        found.append([tuple(result.generated_tokens) for result in results.values()])
    assert list(results) == ["req_0__child#0", "req_0", "req_1__child#0", "req_1"]
    assert found[0] == found[1] != found[2]
    assert len(set(found[0])) == 4


def test_without_a_length_or_an_end_an_answer_runs_to_the_last_position(guessers):
    model, inputs = guessers("gpt2"), prompts([150])
    with pytest.warns(UserWarning, match="no eos_token_id"):
        (result,) = model.generate_batch(inputs).values()
    assert result.generated_tokens == alone(model, inputs[0], max_new_tokens=11, eos_token_id=None)


def test_an_answer_that_outgrows_the_positions_fails_alone(guessers):
    model, inputs = guessers("gpt2"), prompts((155, 5))
    with pytest.warns(UserWarning, match="req_0 has failed"):
        long, short = model.generate_batch(inputs, config(eos_token_id=0)).values()
    assert "160 positions" in long.error and long.status.name == "FAILED"
    assert short.generated_tokens == alone(model, inputs[1], eos_token_id=0)


def test_positions_that_would_rescale_every_row_are_left_to_the_stock_call():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock = stock_model(max_position_embeddings=20, rope_parameters=rope)
    arguments = prompts([9]), config(), ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=128)
    with pytest.warns(UserWarning, match="not drafting"):
        found = TiDARForCausalLM.from_backbone(stock).generate_batch(*arguments, drafting="tree")
    assert found["req_0"].generated_tokens == stock.generate_batch(*arguments)["req_0"].generated_tokens


def test_generate_with_a_paged_cache_comes_here(guesser):
    prompt = text(1, 6)
    found = guesser.generate(prompt, cache_implementation="paged", max_new_tokens=9, eos_token_id=0, drafting="tree")
    assert torch.equal(found[0], guesser.backbone.generate(prompt, max_new_tokens=9))


@pytest.mark.parametrize(
    ("inputs", "settings", "message"),
    [
        ([[1], []], {}, r"inputs\[1\]: The prompt is empty"),
        ([[1, 24]], {}, "vocabulary of 24"),
        ([[1] * 161], {}, "161 tokens"),
        (["a b"], {}, "list of token ids"),
        ([1, 2], {}, "list of token ids"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens"),
        ([[1]], {"runner": "compiled"}, "optimize_for_generation"),
    ],
)
def test_bad_input_is_refused_before_any_work(guesser, inputs, settings, message):
    assert guesser.generate_batch([]) == {}
    with pytest.raises(ValueError, match=message):
        guesser.generate_batch(inputs, config(), **settings)


def test_dropout_is_off_during_the_call():
    model, inputs = TiDARForCausalLM.from_backbone(stock_model("gpt2", resid_pdrop=0.5)), prompts([6])
    expected = alone(model, inputs[0])
    assert model.train().generate_batch(inputs, config())["req_0"].generated_tokens == expected
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("shares", [True, False])
def test_a_common_start_is_prefilled_once(guesser, monkeypatch, shares):
    start, counts, add_to = prompts([60])[0], [], Row.add_to
    inputs = [start + own for own in prompts([3, 9, 1])] + [start, start[:40]]
    monkeypatch.setattr(Row, "add_to", lambda *args: counts.append(args[2] - 1) or add_to(*args))
    batching = ContinuousBatchingConfig(allow_block_sharing=shares)
    results = guesser.generate_batch(inputs, config(), batching, cache_salt="one user")
    assert [result.generated_tokens for result in results.values()] == [alone(guesser, own) for own in inputs]
    assert sum(counts) < 75 if shares else sum(counts) == sum(map(len, inputs)) - len(inputs)
