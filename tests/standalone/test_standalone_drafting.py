"""The standalone file's generation, against the stock model, the slow reference and the package."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import reference
import torch
from carried import as_standalone, standalone
from tiny import FAMILIES, convert, counter, counting, forcing, left_padded, noise, stock_model
from torch.testing import assert_close
from transformers import GenerationConfig

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.internals import CACHE

FULL = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 10, "repetition_penalty": 1.3}


def seeded(model, *args, **options):
    torch.manual_seed(1)
    return model.generate(*args, **options)


@pytest.fixture
def counts(tmp_path):
    """A standalone model whose guesses are all right."""
    return as_standalone(counter(), tmp_path / "counter")


def drafts_of(alone, prompt, **options):
    """Returns the text, and the root and the guesses of each draft that was made for it."""
    drafts, draft = [], standalone.draft

    def recording(model, root, *states):
        drafts.append((root, draft(model, root, *states)))
        return drafts[-1][1]

    with mock.patch.object(standalone, "draft", recording):
        return alone.generate(prompt, **options), drafts


def half_guessed_text(alone, prompt, steps=8):
    """Returns a text in which step after step accepts 0, 1, 2 and 3 of the model's guesses, whatever those are."""
    ids = torch.cat([prompt, noise(1, 1)], 1)
    for step in range(steps):
        longer = torch.cat([ids, ids[:, :1].expand(1, 8)], 1)
        _, drafts = drafts_of(alone, ids[:, :-1], max_new_tokens=8, **forcing(longer))
        guesses, accepted = drafts[0][1], step % 4
        wrong = (guesses[accepted] + 1) % 24 if accepted < 3 else 1
        ids = torch.cat([ids, torch.tensor([[*guesses[:accepted], wrong]])], 1)
    return ids


@pytest.mark.parametrize("family", FAMILIES)
def test_text_and_guesses_equal_the_packages_and_logits_the_stock_models(tmp_path, family):
    model, prompt = convert(family, drafter_rank=3, previous_token_head=True), noise(1, 7)
    alone = as_standalone(model, tmp_path)
    for options in ({"max_new_tokens": 12}, {"max_new_tokens": 12, **SAMPLING}):
        expected = seeded(model.backbone, prompt, **options)
        assert seeded(alone, prompt, **options).equal(expected)
        assert seeded(model, prompt, drafting="quadratic", runner="plain", **options).equal(expected)

    ids = half_guessed_text(alone, prompt, steps=4)
    options = FULL | forcing(ids) | {"max_length": ids.shape[1]}
    found = alone.generate(prompt, **options)
    assert found.draft_stats.accepted_histogram == [2, 1, 1, 1]
    assert_close(torch.cat(found.logits), model.backbone(ids).logits[0, 6:-1], rtol=1e-4, atol=1e-4)
    ours = model.generate(prompt, drafting="quadratic", runner="plain", **options)
    assert ours.draft_stats.sources == found.draft_stats.sources


@pytest.mark.parametrize(("block_size", "drafting"), [(4, "quadratic"), (4, "auto"), (1, "quadratic")])
def test_a_head_with_a_reach_guesses_as_in_the_reference(tmp_path, block_size, drafting):
    model = convert(previous_token_head=True, draft_vocabulary=20, head_reach=5, block_size=block_size)
    ids = noise(1, 14)
    _, drafts = drafts_of(as_standalone(model, tmp_path), ids[:, :5], max_length=14, drafting=drafting, **forcing(ids))
    prefix, (root, guesses) = ids[0, :5], drafts[0]
    state = model.base_model(prefix[None])[0][0, -1]
    has_blocks = (block_size, drafting) == (4, "quadratic")  # On a CPU the head otherwise guesses alone.
    masks = reference.block_states(model, prefix)[1:] if has_blocks else torch.zeros(5, 64)
    expected = [root]
    for mask in masks:
        state = model.drafter.head(mask, state, model.get_input_embeddings()(torch.tensor(expected[-1])))
        expected.append(int(model.get_output_embeddings()(state)[:20].argmax()))
    assert [root, *guesses] == expected


def test_the_head_alone_guesses_as_in_the_package(tmp_path):
    model, prompt = convert(previous_token_head=True, block_size=1, head_reach=3), noise(1, 5)
    model.get_output_embeddings().weight.data *= 1e4  # Each guess is then certain, so the package's tree is a chain.
    alone = as_standalone(model, tmp_path)
    ids = half_guessed_text(alone, prompt, steps=4)
    options = FULL | forcing(ids) | {"max_length": ids.shape[1]}
    found = alone.generate(prompt, **options).draft_stats
    assert found.accepted_histogram == [2, 1, 1, 1]
    ours = model.generate(prompt, drafting="tree", draft_lookup=False, runner="plain", **options)
    assert ours.draft_stats.sources == found.sources


def test_masks_guess_as_one_block_after_the_true_text_does(tmp_path):
    model = convert(drafter_rank=3)
    alone = as_standalone(model, tmp_path)
    ids = half_guessed_text(alone, noise(1, 5))
    output, drafts = drafts_of(alone, ids[:, :5], max_length=ids.shape[1], **FULL, **forcing(ids))
    roots = [5 + index for index, source in enumerate(output.draft_stats.sources[0]) if source == "model"]
    expected = [reference.block_logits(model, ids[0, :root])[1:].argmax(-1).tolist() for root in roots[:-1]]
    assert [guesses for _, guesses in drafts] == expected and len(expected) == 8


@pytest.mark.parametrize("settings", [{}, {"head_reach": 3}, {"block_size": 1, "head_reach": 3}], ids=str)
@pytest.mark.parametrize("prompt_length", [1, 5])
def test_right_guesses_save_forwards(tmp_path, settings, prompt_length):
    alone = as_standalone(counter(**settings), tmp_path)
    output = alone.generate(counting(1, prompt_length), max_new_tokens=17, **FULL)
    assert output.sequences.equal(counting(1, prompt_length + 17))
    assert output.draft_stats.accepted_histogram == [1, 0, 0, 4]
    assert output.draft_stats.forwards == 5 + (prompt_length > 1)


class Streamer(list):
    put = list.append

    def end(self):
        self.append(None)


@pytest.mark.parametrize("length", range(1, 7))
@pytest.mark.parametrize("stop", ["max_new_tokens", "eos_token_id"])
def test_text_stream_and_cache_end_in_the_middle_of_a_run(counts, stop, length):
    options = {"max_new_tokens": 20} | {stop: length if stop == "max_new_tokens" else 3 + length}
    found, expected = Streamer(), Streamer()
    output = counts.generate(counting(1, 3), streamer=found, **FULL, **options)
    stock = counts.backbone.generate(counting(1, 3), streamer=expected, **FULL, **options)
    assert output.sequences.equal(counting(1, 3 + length)) and output.draft_stats.runner == "plain"
    assert_close((found[:], output.scores), (expected[:], stock.scores), rtol=1e-4, atol=1e-4)
    assert_close(output[CACHE].layers[1].keys, stock[CACHE].layers[1].keys)


def test_a_later_turn_goes_on_from_the_cache(tmp_path):
    model = convert("mistral")
    alone = as_standalone(model, tmp_path)
    first = alone.generate(noise(1, 9), max_new_tokens=9, prefill_chunk_size=3, **FULL)
    ids = torch.cat([first.sequences, noise(1, 3)], 1)
    second = alone.generate(ids, max_new_tokens=1, **FULL, **{CACHE: first[CACHE]})
    assert_close(second.logits[0], model.backbone(ids).logits[:, -1])


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("drafting='off'", {"drafting": "off"}),
        ("a batch", left_padded([counting(1, 3)[0], counting(4, 5)[0]])),
        ("a batch", {"num_return_sequences": 2, **SAMPLING}),
        ("padding", {"attention_mask": torch.tensor([[0, 1, 1]])}),
        ("position_ids of your own", {"position_ids": torch.tensor([[4, 5, 6]])}),
        ("a cache of your choice", {"use_cache": False}),
        ("a cache of your choice", {"cache_implementation": "static"}),
        ("output_hidden_states", {"output_hidden_states": True}),
        ("inputs_embeds", {"input_ids": None, "inputs_embeds": torch.eye(3, 64)[None]}),
        ("a text that may outgrow its positions", {"max_new_tokens": 200, "eos_token_id": 9}),
        ("a drafter that is untrained or does not fit into a step", {"draft_slots": 19}),
        (None, {"num_beams": 2}),
    ],
)
def test_other_calls_get_the_stock_text_and_say_why(counts, reason, options):
    options = {"input_ids": counting(1, 3), "max_new_tokens": 6, "pad_token_id": 0} | options
    found = seeded(counts, **options, return_dict_in_generate=True)
    for name in standalone.OPTION_NAMES:
        options.pop(name, None)
    assert found.sequences.equal(seeded(counts.backbone, **options))
    assert reason is None or (found.draft_stats.runner, found.draft_stats.reason) == ("stock", reason)


def test_a_hook_sees_one_token_at_a_time(counts):
    widths = []
    counts.backbone.model.norm.register_forward_hook(lambda _, inputs, output: widths.append(output.shape[1]))
    counts.generate(counting(1, 3), max_new_tokens=4)
    assert widths == [3, 1, 1, 1]


def test_an_untrained_drafter_gets_no_slots(tmp_path):
    alone = as_standalone(TiDARForCausalLM.from_backbone(stock_model()), tmp_path)
    assert "untrained" in alone.generate(noise(1, 3), max_new_tokens=2, **FULL).draft_stats.reason


def test_masks_stay_within_the_original_length_of_rescaled_positions(tmp_path):
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "original_max_position_embeddings": 16}
    stock, ids = stock_model(rope_parameters={"rope_type": "longrope", "rope_theta": 100.0, **factors}), noise(1, 16)
    model = TiDARForCausalLM.from_backbone(stock, block_size=4)
    model.config.untrained_sample = None
    found = as_standalone(model, tmp_path).generate(ids[:, :4], max_length=16, **FULL, **forcing(ids))
    assert found.draft_stats.runner == "plain"
    assert_close(torch.cat(found.logits), stock(ids).logits[0, 3:-1])


def test_a_drafter_that_overflows_cannot_change_the_text(counts):
    counts.drafter.mask_embeddings.weight.data[2] = torch.nan
    with pytest.warns(UserWarning, match="goes on without guesses"):
        assert counts.generate(counting(1, 3), max_new_tokens=9).equal(counting(1, 12))


def test_threads_share_a_model_with_loras(tmp_path):
    model, texts = convert(drafter_rank=3), [noise(1, 20) for _ in range(4)]
    alone = as_standalone(model, tmp_path)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda ids: alone.generate(ids[:, :4], max_length=20, **FULL, **forcing(ids)), texts))
    for ids, output in zip(texts, outputs, strict=True):
        assert output.draft_stats.runner == "plain"
        assert_close(torch.cat(output.logits), model.backbone(ids).logits[0, 3:-1])


def test_offloaded_weights_draft(tmp_path):
    alone = as_standalone(counter(drafter_rank=2), tmp_path, device_map={"": "disk"}, offload_folder=tmp_path / "off")
    output = alone.generate(counting(1, 3), max_new_tokens=9, **FULL)
    assert output.sequences.equal(counting(1, 12)) and output.draft_stats.tokens_per_forward == 3


def test_saved_options_are_accepted_unless_they_change_the_text(tmp_path):
    model = counter()
    model.generation_config.update(drafting="tree", draft_lookup=True, runner="native", allow_custom_entries=True)
    alone = as_standalone(model, tmp_path)
    assert alone.generation_config.drafting == "tree"
    assert alone.generate(counting(1, 3), max_new_tokens=9, beta=1, **FULL).draft_stats.tokens_per_forward == 3
    assert not hasattr(alone.to_backbone().generation_config, "drafting")

    saved = copy.deepcopy(alone)
    saved.generation_config.beta = 0.5
    calls = [(alone, {"beta": 0.5}), (alone, {"generation_config": GenerationConfig(beta=0.5)}), (saved, {})]
    for caller, options in [*calls, (alone, {"runner": "native"}), (alone, {"beta": 0.5, "num_beams": 2})]:
        with pytest.raises(ValueError, match="needs the package modeling-tidar"):
            caller.generate(counting(1, 3), **options)
    with pytest.raises(ValueError, match="no drafting='of'"):
        alone.generate(counting(1, 3), drafting="of")
