"""One sequence: every layout writes what the stock model writes."""

import copy
import threading

import pytest
import torch
from reference import block_logits
from tiny import FAMILIES, VOCAB, convert, counter, counting, forcing, make_tokenizer, noise, stock_model, text
from tokenizers import decoders, pre_tokenizers
from transformers import DynamicCache, GenerationConfig, LogitsProcessor, StoppingCriteria, TextIteratorStreamer

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.internals import CACHE

pytestmark = pytest.mark.usefixtures("each_runner")
LAYOUTS = ["off", "linear", "quadratic", "tree", "auto"]
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 10, "top_p": 0.95, "min_p": 0.02}


def generate(model, *args, seed=1, **kwargs):
    torch.manual_seed(seed)
    return model.generate(*args, **{"max_new_tokens": 30, "return_dict_in_generate": True} | kwargs)


def assert_as_stock(model, prompt, drafting, **kwargs):
    found = generate(model, prompt, drafting=drafting, **kwargs)
    assert found.sequences.tolist() == generate(model.to_backbone(), prompt, **kwargs).sequences.tolist()
    return found


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, ids):
        self.calls.append(ids.tolist())

    def end(self):
        self.calls.append("end")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_writes_the_stock_tokens_in_fewer_forwards(guessers, family):
    model = guessers(family)
    for drafting in ("linear", "quadratic", "tree"):
        for options in ({}, SAMPLING):
            stats = assert_as_stock(model, text(1, 9), drafting, **options).draft_stats
            assert stats.tokens == 30
            assert options or stats.forwards < 30


@pytest.mark.parametrize("drafting", LAYOUTS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        SAMPLING,
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 3},
        {"bad_words_ids": [[3], [7, 8]]},
        {"eos_token_id": 9, "min_new_tokens": 14},
        {"prefix_allowed_tokens_fn": lambda row, ids: range(1, 12 + len(ids) % 9)},
        {"max_new_tokens": 1},
        {"max_new_tokens": 7},
        {"prefill_chunk_size": 3},
    ],
)
def test_options_give_the_stock_tokens(guesser, drafting, options):
    for length in (1, 8):
        assert_as_stock(guesser, text(1, length), drafting, **options)


def test_guesses_are_sometimes_right_and_sometimes_wrong(guesser):
    """The other tests rely on that. The text jumps after runs of each length, so that each count of guesses is met."""
    runs = [counting(first, length) for first in (6, 11, 16) for length in (1, 2, 3, 4, 5)]
    ids = torch.cat(runs * 3, 1)
    stats = generate(guesser, ids[:, :6], drafting="quadratic", max_new_tokens=120, **forcing(ids)).draft_stats
    assert len(stats.accepted_histogram) == 4
    assert min(stats.accepted_histogram) > 1


@pytest.mark.parametrize("drafting", LAYOUTS)
def test_stats_count_the_steps_of_the_runner(guesser, drafting, monkeypatch):
    generate(guesser, text(1, 5))  # `auto` measures on its first call.
    calls, kind = [], type(guesser.runtime.runner("auto"))
    monkeypatch.setattr(kind, "run", lambda *args, run=kind.run: calls.append(1) or run(*args))
    stats = generate(guesser, text(1, 5), drafting=drafting).draft_stats
    assert stats.forwards == len(calls) == sum(stats.accepted_histogram)
    assert stats.tokens == sum((accepted + 1) * count for accepted, count in enumerate(stats.accepted_histogram)) == 30
    assert stats.tokens_per_forward == 30 / len(calls)
    assert stats.sources[0].count("model") == len(calls)


def test_lookup_guesses_only_when_it_is_on():
    model, ids = convert(), noise(1, 6).repeat(1, 4)
    for drafting, lookup, expected in [("tree", None, 1), ("tree", False, 0), ("quadratic", None, 0), ("off", True, 1)]:
        output = generate(model, ids[:, :6], drafting=drafting, draft_lookup=lookup, max_new_tokens=18, **forcing(ids))
        assert ("lookup" in output.draft_stats.sources[0]) == expected
        assert torch.equal(output.sequences, ids)


@pytest.mark.parametrize("drafting", ["linear", "quadratic", "tree"])
def test_output_and_stream_end_at_a_stop_inside_an_accepted_run(drafting):
    model, prompt, answer = counter(), counting(1, 6), counting(7, 20)[0].tolist()
    sources = generate(model, prompt, drafting=drafting).draft_stats.sources[0]
    ends = [i for i in range(20) if sources[i] != "model"]
    assert len(ends) >= 3

    for end in ends[:3]:

        class AtLength(StoppingCriteria):
            def __call__(self, ids, scores, end=end):
                return torch.tensor([ids.shape[1] == 7 + end])

        for stop in ({"eos_token_id": answer[end]}, {"stopping_criteria": [AtLength()]}):
            streamer = Recorder()
            found = generate(model, prompt, drafting=drafting, streamer=streamer, **stop).sequences
            assert found[0, 6:].tolist() == answer[: end + 1]
            assert streamer.calls == [prompt.tolist(), *([token] for token in answer[: end + 1]), "end"]


@pytest.mark.parametrize("rows", [1, 3])
def test_a_stop_string_inside_an_accepted_run_ends_the_text_there(rows):
    model, tokenizer = counter(), make_tokenizer()
    prompt = torch.cat([counting(first, 6) for first in (1, 20, 12)[:rows]])
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")  # Stop strings spell "abcdef".
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()
    free = generate(model, prompt, drafting="tree")
    answer, sources = free.sequences[0, 6:].tolist(), free.draft_stats.sources[0]
    end = next(i for i in range(17) if sources[i] != "model")
    stop = {"stop_strings": [tokenizer.decode(answer[end])], "tokenizer": tokenizer}
    for padding in ({}, {"eos_token_id": 0, "pad_token_id": 0}):
        found = assert_as_stock(model, prompt, "tree", **stop, **padding)
        assert rows > 1 or found.sequences.shape[1] == 7 + end


def test_a_text_iterator_streams_from_a_thread(guesser):
    prompt, tokenizer = text(1, 6), make_tokenizer()
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    options = {"max_new_tokens": 30, "streamer": streamer, "drafting": "tree"}
    thread = threading.Thread(target=guesser.generate, args=[prompt], kwargs=options)
    thread.start()
    pieces = list(streamer)
    thread.join()
    assert len(pieces) > 20
    assert "".join(pieces) == tokenizer.decode(generate(guesser.backbone, prompt).sequences[0, 6:])


@pytest.mark.parametrize("drafting", LAYOUTS)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_generation_reaches_the_last_position(guessers, family, drafting):
    for length in (147, 160):
        assert_as_stock(guessers(family), text(1, length), drafting, max_new_tokens=161 - length)


def test_rotary_positions_go_on_past_the_context_and_learned_ones_stop(guessers):
    assert_as_stock(guessers("llama"), text(1, 150), "quadratic")
    with pytest.raises(ValueError, match="160 positions"):
        generate(guessers("gpt2"), text(1, 150))


def test_dynamic_rope_switches_where_it_does_in_the_stock_model():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock = stock_model(max_position_embeddings=20, rope_parameters=rope, initializer_range=0.3)
    model, prompt = TiDARForCausalLM.from_backbone(stock, block_size=4), noise(1, 10)
    found = generate(model, prompt, drafting="quadratic", output_logits=True)
    torch.testing.assert_close(found.logits, generate(stock, prompt, output_logits=True).logits, atol=1e-4, rtol=0)


def test_a_long_prompt_gets_the_stock_tokens():
    model = TiDARForCausalLM.from_backbone(stock_model(max_position_embeddings=1024), block_size=4)
    assert_as_stock(model, noise(1, 500), "tree", **SAMPLING)


def test_scores_logits_and_a_stateful_processor_match_stock(guesser):
    class Counting(LogitsProcessor):
        calls = 0

        def __call__(self, ids, scores):
            self.calls += 1
            return scores.index_fill(1, torch.tensor([self.calls % VOCAB]), -torch.inf)

    prompt, options = text(1, 7), {"output_scores": True, "output_logits": True}
    found = generate(guesser, prompt, drafting="tree", logits_processor=[Counting()], **options)
    expected = generate(guesser.backbone, prompt, logits_processor=[Counting()], **options)
    torch.testing.assert_close((found.scores, found.logits), (expected.scores, expected.logits), atol=1e-4, rtol=0)


def test_inputs_embeds_draft(guesser):
    embeds = guesser.get_input_embeddings()(text(1, 7))
    assert assert_as_stock(guesser, None, "tree", inputs_embeds=embeds).draft_stats.forwards < 30


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_returned_cache_serves_the_next_turn(guessers, family):
    model = guessers(family)
    first = generate(model, text(1, 7), drafting="tree")
    assert first[CACHE].get_seq_length() == first.sequences.shape[1] - 1
    prompt = torch.cat([first.sequences, text(1, 5)], dim=1)
    inputs = {"attention_mask": torch.ones_like(prompt), CACHE: first[CACHE]}
    second = generate(model, prompt, drafting="tree", **inputs)
    assert torch.equal(second.sequences, generate(model.backbone, prompt).sequences)
    assert second.draft_stats.forwards < 30
    assert first[CACHE].get_seq_length() == second.sequences.shape[1] - 1


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"use_cache": False}, {"cache_implementation": "static"}, {"output_hidden_states": True}],
)
def test_what_cannot_draft_gives_the_stock_result_and_says_so(guesser, options):
    with pytest.warns(UserWarning, match="not drafting"):
        assert_as_stock(guesser, text(1, 7), "quadratic", **options)
    with pytest.raises(ValueError, match=r"beta=0\.5"):
        generate(guesser, text(1, 7), beta=0.5, **options)


@pytest.mark.parametrize(
    "extra", [{}, {CACHE: DynamicCache}, {"num_return_sequences": lambda: 80, "do_sample": lambda: True}]
)
@pytest.mark.parametrize("beta", [0.0, 0.4])
def test_beta_mixes_the_ar_logits_with_slot_0(beta, extra):
    model, ids = convert(), noise(1, 5)
    found = generate(model, ids, beta=beta, max_new_tokens=8, output_logits=True, **{k: v() for k, v in extra.items()})
    for i, logits in enumerate(found.logits):
        prefix = found.sequences[:1, : 5 + i]
        expected = beta * model.backbone(prefix).logits[0, -1] + (1 - beta) * block_logits(model, prefix[0])[0]
        torch.testing.assert_close(logits[0], expected)


def test_options_come_from_arguments_then_a_given_config_then_the_saved_one(guesser, tmp_path):
    model, prompt = copy.deepcopy(guesser), text(1, 6)
    model.generation_config.drafting = "off"
    model.save_pretrained(tmp_path)
    model = TiDARForCausalLM.from_pretrained(tmp_path)
    given = GenerationConfig(drafting="quadratic", max_new_tokens=30, return_dict_in_generate=True)
    assert generate(model, prompt).draft_stats.forwards == 30
    assert generate(model, prompt, drafting="quadratic").draft_stats.forwards < 30
    assert model.generate(prompt, given).draft_stats.forwards < 30
    assert model.generate(prompt, given, drafting="off").draft_stats.forwards == 30
    assert not hasattr(model.to_backbone().generation_config, "drafting")


def test_two_threads_share_a_model(guesser):
    prompts, found = [text(1, 5), text(1, 11)], {}

    def work(i):
        found[i] = guesser.generate(prompts[i], drafting=("tree", "quadratic")[i], max_new_tokens=80)

    threads = [threading.Thread(target=work, args=(i,)) for i in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for i, prompt in enumerate(prompts):
        assert torch.equal(found[i], guesser.backbone.generate(prompt, max_new_tokens=80))


@pytest.mark.parametrize("block_size", [1, 2, 256])
def test_extreme_block_sizes_generate(block_size):
    for drafting in ("auto", "tree", "linear"):
        assert_as_stock(convert(block_size=block_size), noise(1, 4), drafting, max_new_tokens=6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drafting": "fast"}, "drafting .* 'fast'"),
        ({"beta": 1.5}, r"beta .* 1\.5"),
        ({"beta": float("nan")}, "beta .* nan"),
        ({"beta": 0.5, "drafting": "linear"}, "block on every token"),
        ({"draft_lookup": "no"}, "draft_lookup .* 'no'"),
        ({"draft_slots": 5000}, "draft_slots .* 5000"),
        ({"drafting": "quadratic"}, "4160 slots"),
        ({"input_ids": noise(1, 161)}, "161 tokens .* 160 positions"),
        ({"input_ids": noise(1, 0)}, "prompt is empty"),
        ({"input_ids": noise(2, 0), "num_beams": 2}, "prompt is empty"),
        ({"input_ids": None, "inputs_embeds": torch.zeros(1, 0, 64)}, "prompt is empty"),
        ({"input_ids": noise(2, 2), "attention_mask": torch.tensor([[1, 1], [0, 0]])}, "row 1 is empty"),
        ({"input_ids": torch.tensor([[24]])}, "vocabulary of 24"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        generate(convert(block_size=64), **{"input_ids": noise(1, 3)} | options)


def test_longrope_switches_as_it_does_in_the_stock_model():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 16, "long_factor": [8.0] * 16}
    stock = stock_model("phi3", original_max_position_embeddings=16, rope_parameters=rope, initializer_range=0.3)
    for max_new_tokens in (8, 30):
        assert_as_stock(TiDARForCausalLM.from_backbone(stock), noise(1, 7), "auto", max_new_tokens=max_new_tokens)


def test_a_backbone_saved_without_use_cache_drafts():
    model, ids = TiDARForCausalLM.from_backbone(stock_model(use_cache=False)), noise(1, 5).repeat(1, 7)
    assert generate(model, ids[:, :5], drafting="tree", **forcing(ids)).draft_stats.forwards < 30
