"""Guesses that use the noise of sampling, or a grammar, save forwards and change nothing else."""

import pytest
import torch
from tiny import VOCAB, convert, text

from modeling_tidar.drafting.costs import Costs
from modeling_tidar.engine.noise import can_draw_ahead

pytestmark = pytest.mark.usefixtures("each_runner")
SAMPLING = {"do_sample": True, "max_new_tokens": 30, "return_dict_in_generate": True}


def draws_numbers(ids, scores):
    return scores + torch.randn_like(scores) if ids.shape[1] % 3 == 0 else scores


@pytest.mark.parametrize("options", [{}, {"logits_processor": [draws_numbers]}, {"eos_token_id": 7, "top_k": 3}])
def test_two_calls_after_one_seed_give_the_stock_texts_and_leave_the_stock_generator(guesser, options):
    prompt, found = text(1, 6), []
    for model, own in ((guesser, {"drafting": "tree"}), (guesser.backbone, {})):
        torch.manual_seed(3)
        texts = [model.generate(prompt, **SAMPLING, **options, **own).sequences.tolist() for _ in range(2)]
        found.append((texts, torch.rand(1).item()))
    assert found[0] == found[1]


def test_knowing_the_noise_saves_forwards(guesser, monkeypatch):
    def forwards():
        torch.manual_seed(0)
        options = SAMPLING | {"temperature": 2.0, "drafting": "quadratic"}
        outputs = [guesser.generate(text(1, 6), **options) for _ in range(4)]
        return [output.sequences.tolist() for output in outputs], sum(output.draft_stats.forwards for output in outputs)

    assert can_draw_ahead()
    texts, few = forwards()
    monkeypatch.setattr("modeling_tidar.engine.sampler.can_draw_ahead", lambda: False)
    same_texts, many = forwards()
    assert texts == same_texts
    assert few < 0.8 * many


def test_scores_that_cannot_be_sampled_raise_as_they_do_in_stock(guesser):
    with pytest.raises(RuntimeError, match="probability tensor"):
        guesser.generate(text(1, 6), logits_processor=[lambda _, scores: scores * torch.nan], **SAMPLING)


@pytest.mark.parametrize("drafting", ["auto", "tree"])
@pytest.mark.parametrize("samples", [False, True])
def test_forced_tokens_cost_no_forward_and_the_grammar_gets_the_stock_calls(drafting, samples):
    model, prompt, found = convert(), text(1, 4), []
    model.runtime.costs = lambda *_: Costs([1, 16], [1.0, 2.0])
    form = [21, 3, 17, None, 9, 2, None, 14, 6, 11, None, None, 5, 19, 8]
    for own, options in ((model, {"drafting": drafting}), (model.backbone, {})):
        calls = []

        def allowed(row, ids, calls=calls):
            calls.append(ids.tolist())
            return [token] if (token := form[len(calls) - 1]) else list(set(range(VOCAB)) - {8})

        torch.manual_seed(1)
        settings = SAMPLING | options | {"do_sample": samples, "eos_token_id": 8, "prefix_allowed_tokens_fn": allowed}
        found.append((own.generate(prompt, **settings), calls))
    (ours, our_calls), (stock, stock_calls) = found
    assert (ours.sequences.tolist(), our_calls) == (stock.sequences.tolist(), stock_calls)
    assert ours.draft_stats.forwards <= 5  # One for each token that is free, and one for the end.
    assert [source == "forced" for source in ours.draft_stats.sources[0][:4]] == [True, True, True, False]


def test_a_grammars_error_reaches_the_caller(guesser):
    with pytest.raises(IndexError):
        guesser.generate(text(1, 4), prefix_allowed_tokens_fn=lambda _, ids: [[1, 2, 3, 4, 5, 6][len(ids)]], **SAMPLING)
