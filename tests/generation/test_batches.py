"""Each row of a batch gets what it would get alone."""

import pytest
import torch
from tiny import counter, counting, left_padded, text

from modeling_tidar.internals import CACHE

pytestmark = pytest.mark.usefixtures("each_runner")
OPTIONS = {"max_new_tokens": 30, "pad_token_id": 0, "return_dict_in_generate": True}


def batch():
    return left_padded([text(1, length)[0] for length in (9, 1, 5, 12)])


@pytest.mark.parametrize("drafting", ["off", "linear", "quadratic", "tree", "auto"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_rows_that_accept_and_finish_at_different_times_get_the_stock_tokens(guessers, family, drafting):
    model, inputs = guessers(family), batch()
    for options in ({"eos_token_id": 17}, {"repetition_penalty": 1.3}):
        found = model.generate(**inputs, **OPTIONS, **options, drafting=drafting)
        assert torch.equal(found.sequences, model.backbone.generate(**inputs, **OPTIONS, **options).sequences)
        assert drafting in ("off", "auto") or found.draft_stats.tokens_per_forward > 1


def test_sampled_rows_do_not_depend_on_the_layout(guesser):
    prompt, found = text(1, 6), []
    for drafting in ("off", "linear", "tree"):
        torch.manual_seed(3)
        options = {"do_sample": True, "temperature": 2.0, "num_return_sequences": 3, "drafting": drafting}
        found.append(guesser.generate(prompt, **OPTIONS, **options).sequences.tolist())
    assert found[0] == found[1] == found[2]
    assert len({tuple(row) for row in found[0]}) == 3


def test_sampled_rows_follow_the_stock_distribution(guesser):
    options = {"do_sample": True, "max_new_tokens": 3, "top_k": 3, "temperature": 2.0}
    prompt = torch.tensor([[2, 3, 4, 5]])
    found = guesser.generate(prompt, drafting="linear", num_return_sequences=400, **options)
    expected = guesser.backbone.generate(prompt, num_return_sequences=4000, **options)
    shares = [torch.nn.functional.one_hot(ids[:, 4:], 24).float().mean(0) for ids in (found, expected)]
    torch.testing.assert_close(*shares, rtol=0, atol=0.12)


@pytest.mark.parametrize("drafting", ["quadratic", "auto"])
def test_rows_advance_together_under_a_processor_that_knows_the_row(guesser, drafting):
    inputs, found = batch(), []
    options = {"prefix_allowed_tokens_fn": lambda row, ids: range(1 + row, 24), "do_sample": True, "eos_token_id": 17}
    for model, own in ((guesser, {"drafting": drafting}), (guesser.backbone, {})):
        torch.manual_seed(3)
        found.append(model.generate(**inputs, **OPTIONS, **options, **own).sequences)
    assert torch.equal(*found)


def test_scores_and_the_cache_of_a_batch_are_stocks(guesser):
    inputs = batch()
    found = guesser.generate(**inputs, **OPTIONS, output_scores=True, drafting="tree")
    expected = guesser.backbone.generate(**inputs, **OPTIONS, output_scores=True)
    torch.testing.assert_close(found.scores, expected.scores, atol=1e-4, rtol=0)
    real = expected.sequences[:, None, :-1, None] != 0
    for ours, theirs in zip(found[CACHE].layers, expected[CACHE].layers, strict=True):
        torch.testing.assert_close(ours.keys * real, theirs.keys * real, atol=1e-4, rtol=0)


def test_a_padded_batch_of_embeddings_drafts(guesser):
    inputs = batch()
    inputs["inputs_embeds"] = guesser.get_input_embeddings()(inputs.pop("input_ids"))
    found = guesser.generate(**inputs, **OPTIONS, drafting="tree")
    assert torch.equal(found.sequences, guesser.backbone.generate(**inputs, **OPTIONS).sequences)


@pytest.mark.parametrize("together", [{}, {"prefix_allowed_tokens_fn": lambda row, ids: range(1, 24)}])
def test_a_finished_rows_scores_and_logits_are_zero(together):
    model, inputs = counter(), left_padded([counting(1, length)[0] for length in (9, 1, 5, 12)])
    options = OPTIONS | together | {"eos_token_id": 13, "output_scores": True, "output_logits": True}
    found, expected = (either.generate(**inputs, **options) for either in (model, model.backbone))
    writes = (expected.sequences[:, 12:] != 0).T[..., None]
    assert writes.sum(0).flatten().tolist() == [4, 12, 8, 1]
    for name in ("scores", "logits"):
        ours, theirs = (torch.stack(output[name]) for output in (found, expected))
        torch.testing.assert_close(ours, theirs.where(writes, 0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("drafting", ["tree", "off"])
@pytest.mark.parametrize("together", [{}, {"prefix_allowed_tokens_fn": lambda row, ids: range(1, 24)}])
@pytest.mark.parametrize("chunk", [None, 4, 100])
def test_long_and_short_prompts_are_read_in_chunks(guesser, chunk, together, drafting):
    inputs = left_padded([text(1, length)[0] for length in (125, 1, 60, 7)])
    found = guesser.generate(**inputs, **OPTIONS, **together, prefill_chunk_size=chunk, drafting=drafting)
    assert torch.equal(found.sequences, guesser.backbone.generate(**inputs, **OPTIONS, **together).sequences)


@pytest.mark.parametrize("just_new_tokens", [False, True])
def test_a_padded_batch_goes_on_from_a_given_cache(guesser, just_new_tokens):
    inputs, found = batch(), []
    for model in (guesser, guesser.backbone):
        start = {name: part[:, :8] for name, part in inputs.items()}
        positions = (start["attention_mask"].cumsum(1) - 1).clamp(min=0)
        cache = guesser.backbone(**start, position_ids=positions)[CACHE]
        own = inputs | {"input_ids": inputs["input_ids"][:, 8 * just_new_tokens :], CACHE: cache}
        found.append((model.generate(**own, **OPTIONS).sequences.tolist(), cache.get_seq_length()))
    assert found[0] == found[1]
