"""One suite for every runner, against the stock model and the slow reference."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from recorded import recorded_graphs
from reference import block_logits, block_states
from tiny import VOCAB, convert, noise

from modeling_tidar.backbone.stock_cache import row_of_cache
from modeling_tidar.drafting.hints import Noise
from modeling_tidar.drafting.plan import Embedded, Plan
from modeling_tidar.drafting.tree import Guess, Tree
from modeling_tidar.internals import CACHE

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
RUNNERS = ["plain", "native", "compiled", "compiled, with graphs"]


@pytest.fixture(scope="module", params=RUNNERS)
def prepared(request):
    torch.manual_seed(0)
    model = convert(freeze_backbone=True, drafter_rank=4)
    model.backbone.config.max_position_embeddings = 1024
    with recorded_graphs() if "graphs" in request.param else contextlib.nullcontext():
        if "compiled" in request.param:
            model.optimize_for_generation().runtime.runner("compiled")
        yield model, request.param.split(",")[0]


@pytest.fixture
def model(prepared):
    return prepared[0]


@pytest.fixture
def runner(prepared):
    model, name = prepared
    with torch.no_grad():
        yield model.runtime.runner(name)


def random_tree(rng):
    parents, line = [-1], [0]
    for token in range(1, rng.randint(1, 7)):
        line = line[: rng.randint(1, len(line))]
        parents.append(line[-1])
        line.append(token)
    anchors = rng.sample(range(len(parents)), rng.randint(0, min(2, len(parents))))
    return Tree([Guess(rng.randrange(VOCAB)) for _ in parents], parents, anchors)


def root(token):
    return Tree([Guess(token)], [-1], [])


def path_to(tree, index):
    return [] if index < 0 else [*path_to(tree, tree.parents[index]), index]


def next_logits(model, text):
    return model.backbone(torch.tensor([text])).logits[0, -1]


def assert_right(model, output, text, tree):
    """`text` is all that comes before the tree's root."""
    texts = [text + [tree.guesses[i].token for i in path_to(tree, end)] for end in range(len(tree.guesses))]
    expected = torch.stack([next_logits(model, own) for own in texts])
    torch.testing.assert_close(output.logits, expected, **CLOSE)
    assert output.argmax in (None, expected.argmax(-1).tolist())
    for block, anchor in enumerate(tree.anchors):
        logits = model.backbone.lm_head(output.mask_states[block])
        torch.testing.assert_close(logits, block_logits(model, torch.tensor(texts[anchor])), **CLOSE)
    assert output.is_finite


def block_of(runner, output):
    return runner.head.over_block(output.mask_states[0], None if output.mask_logits is None else output.mask_logits[0])


def read(runner, text):
    row = runner.open()
    runner.run(Plan().add(row, root(text[-1]), text[:-1]))
    runner.keep([[0]])
    return row


@pytest.mark.parametrize("seed", range(3))
def test_rows_that_come_and_go_each_get_the_logits_of_their_own_text(model, runner, seed):
    rng, texts = random.Random(seed), {}
    for _ in range(10):
        texts |= {runner.open(): [] for _ in range(rng.randint(not texts, 2))}
        rows = rng.sample(list(texts), rng.randint(1, min(3, len(texts))))
        parts, plan = [(random_tree(rng), noise(1, rng.choice([0, 0, 5]))[0].tolist()) for _ in rows], Plan()
        for row, (tree, before) in zip(rows, parts, strict=True):
            plan.add(row, tree, before)
        paths = [path_to(tree, rng.randrange(-1, len(tree.guesses))) for tree, _ in parts]
        for row, (tree, before), output, path in zip(rows, parts, runner.run(plan), paths, strict=True):
            assert_right(model, output, texts[row] + before, tree)
            texts[row] += before + [tree.guesses[index].token for index in path] if path else []
        runner.keep(paths)
        assert {row: runner.length(row) for row in texts} == {row: len(text) for row, text in texts.items()}
        for row in rng.sample(list(texts), rng.randint(0, 1)):
            runner.close(row)
            del texts[row]


def test_long_prompts_are_read_whole_or_in_chunks(model, runner):
    texts = [noise(1, length)[0].tolist() for length in (900, 3)]
    rows = [runner.open() for _ in texts]
    for start in (0, 450):
        plan = Plan()
        for row, text in zip(rows, texts, strict=True):
            if chunk := text[start : start + 450]:
                plan.add(row, root(chunk[-1]), chunk[:-1])
        runner.keep([[0] for _ in runner.run(plan)])
    tree = Tree([Guess(3), Guess(4), Guess(5)], [-1, 0, 0], [])
    for text, output in zip(texts, runner.run(Plan().add(rows[0], tree).add(rows[1], tree)), strict=True):
        assert_right(model, output, text, tree)


def test_embeddings_stand_in_for_tokens(model, runner):
    text, tree = noise(1, 6)[0], Tree([Guess(0), Guess(4)], [-1, 0], [1])
    embeds = model.get_input_embeddings()(text)
    spans = [Embedded(0, embeds[:2]), Embedded(3, embeds[3:])]
    plan = Plan().add(runner.open(), root(3)).add(runner.open(), tree, [0, 0, int(text[2]), 0, 0], spans)
    outputs = runner.run(plan)
    assert_right(model, outputs[0], [], root(3))
    assert_right(model, outputs[1], text[:5].tolist(), Tree([Guess(int(text[5])), Guess(4)], [-1, 0], [1]))


def test_a_stock_cache_goes_in_and_comes_out(model, runner):
    text = noise(1, 8)[0].tolist()
    shorter, longer = (row_of_cache(model.backbone(torch.tensor([own]))[CACHE], 0, 0) for own in (text[:7], text))
    row = runner.open(shorter)
    assert_right(model, runner.run(Plan().add(row, root(text[7])))[0], text[:7], root(text[7]))
    runner.keep([[0]])
    entries = runner.read_kv(row)
    runner.close(row)
    torch.testing.assert_close(entries, longer, **CLOSE)


@pytest.mark.parametrize("length", [0, 4, 9])
def test_a_copy_of_a_row_goes_on_from_a_prefix_and_leaves_the_original(model, runner, length):
    text, tree = noise(1, 9)[0].tolist(), random_tree(random.Random(1))
    row = read(runner, text)
    twin = runner.copy(runner.park(row), length)
    assert_right(model, runner.run(Plan().add(twin, tree))[0], text[:length], tree)
    runner.keep([[0]])
    assert_right(model, runner.run(Plan().add(row, tree))[0], text, tree)


def test_a_parked_row_can_be_copied_while_others_run(model, runner):
    text = noise(1, 9)[0].tolist()
    row, other = read(runner, text), read(runner, text[::-1])
    parked = runner.park(row)
    runner.close(row)
    assert parked.bytes() >= 9 * 2 * 2 * 32 * 4
    outputs = runner.run(Plan().add(other, root(3)).add(runner.copy(parked, 6), root(3)))
    assert_right(model, outputs[0], text[::-1], root(3))
    assert_right(model, outputs[1], text[:6], root(3))


def test_a_row_that_is_not_finite_says_so_and_spoils_no_other_then_or_later(model, runner):
    text = noise(1, 12)[0].tolist()
    good, bad = read(runner, text), runner.open()
    plan = Plan().add(bad, root(0), [0] * 7, [Embedded(0, torch.full((8, 64), torch.nan))]).add(good, root(5))
    outputs = runner.run(plan)
    assert not outputs[0].is_finite
    assert_right(model, outputs[1], text, root(5))
    runner.keep([[0], []])
    runner.close(bad)
    outputs = runner.run(Plan().add(good, root(5)).add(runner.open(), root(5)))
    assert_right(model, outputs[1], [], root(5))


@pytest.mark.parametrize("weight", [0, 0.7])
def test_a_block_offers_what_the_previous_token_head_gives(model, runner, weight):
    text, uniforms = noise(1, 5)[0], np.random.default_rng(0).random(VOCAB)
    (output,) = runner.run(Plan().add(runner.open(), Tree([Guess(int(text[-1]))], [-1], [0]), text[:-1].tolist()))
    block, states = block_of(runner, output), block_states(model, text)

    def assert_offers(offers, lines):
        for offer, line in zip(offers, lines, strict=True):
            state = states[0]
            for mask, token in enumerate(line, 1):
                state = model.drafter.head(states[mask], state, model.get_input_embeddings().weight[token])
            chances = (model.backbone.lm_head(state) - weight * torch.tensor(-np.log1p(-uniforms)).log()).softmax(0)
            # The native runner reads this head in 8 bits.
            assert offer == pytest.approx(
                dict(enumerate(chances.tolist())), rel=0.02 if runner.name == "native" else 1e-4
            )

    given = Noise(uniforms, weight) if weight else None
    assert_offers(block.offer([3], [0], [3], VOCAB, given), [[3]])
    assert_offers(block.offer([], [0, 0], [5, 9], VOCAB, given), [[3, 5], [3, 9]])
    assert_offers(block.offer([], [1, 0], [2, 4], VOCAB, given), [[3, 9, 2], [3, 5, 4]])
    assert_offers(block.offer([3, 7], [0], [7], VOCAB, given), [[3, 7]])
    assert len(block.offer([], [0], [1], 3, given)[0]) == 3


def test_a_head_with_a_reach_goes_from_the_ar_state_to_beyond_the_masks(model, runner):
    text = noise(1, 5)[0]
    (output,) = runner.run(Plan().add(runner.open(), Tree([Guess(int(text[-1]))], [-1], [0]), text[:-1].tolist()))
    masks = [*block_states(model, text), *torch.zeros(3, 64)]
    without_masks = runner.head.alone(output.states[0])
    (with_masks := block_of(runner, output)).start_from(output.states[0])
    for block, known, states in ((with_masks, [3, 7], masks[2:]), (without_masks, [7], masks[4:])):
        state = model.backbone.model(text[None])[0][0, -1]
        for level, (mask, token) in enumerate(zip(states, [7, 2, 9, 4], strict=False)):
            state = model.drafter.head(mask, state, model.get_input_embeddings().weight[token])
            (offer,) = block.offer([] if level else known, [0], [token], VOCAB, None)
            expected = dict(enumerate(model.backbone.lm_head(state).softmax(0).tolist()))
            assert offer == pytest.approx(expected, rel=0.03 if runner.name == "native" else 1e-4)


def test_a_row_that_was_truncated_appended_to_or_shared_goes_on_as_its_text_does(model, runner):
    text = noise(1, 9)[0].tolist()
    whole, cut, joined = (runner.open() for _ in range(3))
    for row, tokens in ((whole, text[:8]), (cut, [*text[:5], 1, 2, 3, 4])):
        runner.run(Plan().add(row, Tree.chain(tokens[-1:]), tokens[:-1]))
        runner.keep([[0]])
    runner.truncate(cut, 5)
    for first, end in ((0, 3), (3, 7)):
        runner.append(joined, [part[:, first:end] for part in runner.read_kv(whole)])
    expected = model.backbone(torch.tensor([text])).logits[0, -1:]
    for row, length in ((cut, 5), (joined, 7), (runner.share(runner, whole), 8)):
        assert runner.length(row) == length
        (output,) = runner.run(Plan().add(row, Tree.chain(text[-1:]), text[length:-1]))
        runner.keep([[]])
        torch.testing.assert_close(output.logits, expected, **CLOSE)


def test_the_logits_of_masks_come_when_they_are_asked_for(model, runner):
    text = noise(1, 3)[0]
    tree = Tree([Guess(int(text[1])), Guess(int(text[2]))], [-1, 0], [1, 0])
    (output,) = runner.run(Plan().add(runner.open(), tree, text[:1].tolist(), needs_mask_logits=True))
    expected = torch.stack([block_logits(model, text), block_logits(model, text[:2])])
    torch.testing.assert_close(output.mask_logits, expected, **CLOSE)


def test_the_likely_tokens_are_those_of_the_logits(runner):
    (output,) = runner.run(Plan().add(runner.open(), Tree([Guess(3), Guess(8)], [-1, 0], [0]), [4, 5], likely=5))
    for line, logits in zip(output.likely, output.logits, strict=True):
        tokens, shares = zip(*line, strict=True)
        assert list(tokens) == logits.topk(5).indices.tolist()
        assert shares == pytest.approx(logits.topk(5).values.softmax(0).tolist(), rel=1e-4)


def test_generate_says_which_runner_ran(prepared):
    (model, name), prompt, options = prepared, noise(1, 5), {"max_new_tokens": 9, "return_dict_in_generate": True}
    expected = model.backbone.generate(prompt, max_new_tokens=9)
    for asked, ran in ((None, "native"), ("auto", "native"), (name, name), ("plain", "plain")):
        output = model.generate(prompt, runner=asked, **options)
        assert (output.draft_stats.runner, output.sequences.tolist()) == (ran, expected.tolist())
    assert model.generate(prompt, num_beams=1, output_hidden_states=True, **options).draft_stats.runner == "stock"
    refusals = [({"runner": "fast"}, "runner must be one of")]
    refusals += [({"runner": name, "num_beams": 2}, "cannot go with beam_search")]
    refusals += [({"runner": "compiled"}, r"optimize_for_generation\(\) has not been called")]
    for settings, message in refusals:
        with pytest.raises(ValueError, match=message):
            copy.deepcopy(model).generate(prompt, **options, **settings)
