"""The forward with labels."""

import copy
import math

import pytest
import reference
import torch
from tiny import FAMILIES, VOCAB, convert, fit, noise, stock_model

from modeling_tidar import TiDARConfig, TiDARForCausalLM
from modeling_tidar.drafting.plan import Plan
from modeling_tidar.drafting.tree import Guess, Tree
from modeling_tidar.internals import CACHE
from modeling_tidar.model import training_attention as attention
from modeling_tidar.model.blocks import hang_blocks
from modeling_tidar.model.scoring import run_rows, score
from modeling_tidar.runners.plain import PlainRunner


def small(**settings):
    return TiDARForCausalLM(TiDARConfig(**{"vocab_size": 16, "d_model": 48, "max_len": 64, "block_size": 4} | settings))


def gradients(model, **inputs):
    model.zero_grad()
    model(**inputs).loss.backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_ar_logits_and_loss_equal_the_stock_models(family, attention):
    stock, ids = stock_model(family, attention), noise(2, 13)
    expected = stock(ids, labels=ids)
    for frozen in (False, True):
        model = TiDARForCausalLM.from_backbone(stock, block_size=4, freeze_backbone=frozen)
        found = model(ids, labels=ids)
        torch.testing.assert_close((found.logits, found.ar_loss), (expected.logits, expected.loss))
        assert torch.equal(model(ids).logits, expected.logits)
        assert model(ids, use_cache=True)[CACHE].get_seq_length() == 13


@pytest.mark.parametrize("length", [2, 3, 4, 5, 127, 129])
@pytest.mark.parametrize("settings", [{"alpha": 0.3}, {"freeze_backbone": True, "previous_token_head": False}])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_both_losses_equal_the_reference(family, settings, length):
    model, ids = convert(family, **settings), noise(1, length)
    labels = ids.clone()
    labels[0, 3:120] = -100
    ar_loss, diffusion_loss, count = reference.losses(model, ids[0], labels[0])
    found, alpha = model(ids, labels=labels), model.config.alpha
    torch.testing.assert_close((found.ar_loss, found.diffusion_loss), (ar_loss / count, diffusion_loss / count))
    torch.testing.assert_close(found.loss, (alpha * ar_loss + diffusion_loss) / (1 + alpha) / count)


@pytest.mark.parametrize("length", [3, 4, 5, 22])
@pytest.mark.parametrize("reach", [1, 3])
def test_the_loss_of_a_head_with_a_reach_equals_the_reference(reach, length):
    model, ids = convert(freeze_backbone=True, head_reach=reach, distillation=0), noise(1, length)
    expected = reference.line_loss(model, ids[0])
    for left in (0, 3):
        padded = torch.nn.functional.pad(ids, (left, 3 - left))
        torch.testing.assert_close(model(padded, attention_mask=padded != 0, labels=padded).diffusion_loss, expected)


def test_no_line_of_the_head_leaves_its_document():
    model, ids = convert(freeze_backbone=True, head_reach=3), noise(1, 20)
    positions, other = torch.cat([torch.arange(9), torch.arange(11)])[None], torch.cat([noise(1, 9), ids[:, 9:]], 1)
    scores = [
        score(model.parts, model.config, model.parts.backbone.embed(row), None, positions, row, False)
        for row in (ids, other)
    ]
    torch.testing.assert_close(scores[0].by_label[:, 8:], scores[1].by_label[:, 8:])
    assert model.train()(ids, labels=torch.full_like(ids, -100)).loss == 0


@pytest.mark.parametrize("count", [3, VOCAB])
def test_masks_may_be_scored_against_likely_tokens_alone(count):
    model = convert(freeze_backbone=True, previous_token_head=False, distillation=0, loss_vocabulary=count).train()
    ids = noise(1, 4)
    likely = model.backbone(ids).logits[0, :-1].log_softmax(-1).amax(0).topk(count).indices
    logits = reference.block_logits(model, ids[0, :0])[1:]
    expected = logits[:, torch.cat([likely, ids[0, 1:]]).unique()].logsumexp(1) - logits[range(3), ids[0, 1:]]
    torch.testing.assert_close(model(ids, labels=ids).diffusion_loss, expected.mean())
    torch.testing.assert_close(
        model.eval()(ids, labels=ids).diffusion_loss, reference.losses(model, *ids[[0, 0]])[1] / 3
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_attention_of_training_gives_the_gradients_of_sdpa(family, monkeypatch):
    model, ids = convert(family, freeze_backbone=True, head_reach=2), noise(2, 13)
    expected = gradients(model, input_ids=ids, labels=ids)
    calls, attend = [], attention._attend
    monkeypatch.setattr(attention, "_attend", lambda *args, **kwargs: calls.append(1) or attend(*args, **kwargs))
    monkeypatch.setattr(attention, "sdpa_attention_forward", None)
    model.backbone.train()
    torch.testing.assert_close(gradients(model, input_ids=ids, labels=ids), expected)
    assert len(calls) == 2  # The masks' pass through each layer.


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_training_and_generation_compute_the_same_block(family):
    model, ids = convert(family, freeze_backbone=True), noise(1, 160)
    layout, _ = hang_blocks(model.config, ids, None, None, training=False)
    _, masks, _ = run_rows(model.parts, model.parts.backbone.embed(ids), layout)
    for length in (4, 8, 128, 156):
        *before, root = ids[0, :length].tolist()
        runner = PlainRunner(model.parts)
        (output,) = runner.run(Plan().add(runner.open(), Tree([Guess(root)], [-1], [0]), before))
        torch.testing.assert_close(output.mask_logits[0], model.get_output_embeddings()(masks[0, length // 4]))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_padded_and_packed_rows_score_as_they_do_alone(family):
    model, rows = convert(family, freeze_backbone=True, previous_token_head=False), [noise(1, n) for n in (7, 1, 10)]
    expected = sum(model(row, labels=row, num_items_in_batch=15).loss for row in rows)
    for left in (0, 1):
        ids = torch.cat([torch.nn.functional.pad(row, (0, 11 - row.shape[1])[:: 1 - 2 * left]) for row in rows])
        torch.testing.assert_close(model(ids, attention_mask=ids != 0, labels=ids).loss, expected)
    ids, positions = torch.cat(rows, 1), torch.cat([torch.arange(row.shape[1]) for row in rows])[None]
    packed = model(ids, position_ids=positions, labels=ids)
    torch.testing.assert_close(packed.loss, expected)
    torch.testing.assert_close(packed.logits[:, 8:], model(rows[2]).logits)


@pytest.mark.parametrize("settings", [{}, {"freeze_backbone": True, "num_anchors": 3, "loss_chunk_size": 4}])
def test_a_batch_without_labels_has_zero_loss_and_gradients(settings):
    model = convert(**settings).train()
    for ids, labels in [(noise(2, 9), torch.full((2, 9), -100)), (noise(2, 1), noise(2, 1))]:
        assert model(ids, labels=labels).loss == 0
        assert not any(grad.any() for grad in gradients(model, input_ids=ids, labels=labels).values())


@pytest.mark.parametrize("frozen", [False, True])
def test_chunks_and_checkpointing_leave_the_gradients_alone(frozen):
    model, ids = convert(freeze_backbone=frozen, drafter_rank=4, distillation=0.5).train(), noise(2, 19)
    expected = gradients(model, input_ids=ids, labels=ids)
    assert all(grad.any() for grad in expected.values())
    chunked = copy.deepcopy(model)
    chunked.config.loss_chunk_size = 5
    assert chunked(ids, labels=ids).logits is None
    torch.testing.assert_close(gradients(chunked, input_ids=ids, labels=ids), expected)
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(model, input_ids=ids, labels=ids), expected)


def test_on_noise_the_diffusion_loss_stays_at_the_entropy_unless_masks_see_their_answers():
    def batch():
        return torch.randint(16, (16, 8))

    ids = torch.randint(16, (64, 8))
    assert abs(fit(small(), batch, 250, 3e-3)(ids, labels=ids).diffusion_loss - math.log(16)) < 0.05
    with pytest.warns(UserWarning, match="own answer"):
        model = small(training_mask="full_context")
    assert fit(model, batch, 250, 3e-3)(ids, labels=ids).diffusion_loss < 0.3


def test_a_gpt2_backbone_learns_a_pattern_and_drafts_it_from_every_prompt_length():
    def batch(rows=16, length=24):
        return (torch.randint(16, (rows, 1)) + torch.arange(length)) % 16

    model, ids = fit(small(), batch, 200, 3e-3), batch()
    labels = ids.masked_fill(torch.arange(24) < 4, -100)
    assert model(ids, labels=labels).diffusion_loss < 0.2
    for length in range(4, 12):
        output = model.generate(batch(1, length), drafting="quadratic", max_new_tokens=9, return_dict_in_generate=True)
        assert output.draft_stats.accepted_histogram == [1, 0, 0, 2]


def test_features_of_another_width_are_projected():
    model, features, labels = small(d_input=5), torch.randn(2, 9, 5), torch.randint(16, (2, 9))
    assert gradients(model, inputs_embeds=features, labels=labels)["input_projection.weight"].any()
    expected = model.backbone.generate(inputs_embeds=model.input_projection(features[:1]), max_new_tokens=6)
    assert torch.equal(model.generate(inputs_embeds=features[:1], max_new_tokens=6), expected)
    with pytest.raises(ValueError, match="5 wide, got 7"):
        model(inputs_embeds=torch.randn(1, 3, 7))


def test_dropout_acts_in_train_mode_alone():
    model, ids = small(dropout=0.5), torch.randint(16, (1, 9))
    assert not torch.equal(model.train()(ids, labels=ids).logits, model(ids, labels=ids).logits)
    assert torch.equal(model.eval()(ids, labels=ids).logits, model(ids, labels=ids).logits)


def test_a_row_longer_than_the_positions_is_refused():
    ids = torch.randint(VOCAB, (1, 161))
    for labels in (None, ids):
        with pytest.raises(ValueError, match=r"161 tokens .* 160 positions"):
            convert()(ids, labels=labels)


def test_the_router_loss_and_recorded_outputs_are_those_of_the_tokens():
    stock, ids = stock_model("mixtral", output_router_logits=True, router_aux_loss_coef=1.0), noise(2, 9)
    model = TiDARForCausalLM.from_backbone(stock, block_size=4, drafter_rank=2)
    expected = stock(ids, labels=ids, output_hidden_states=True)
    for _ in range(2):
        found = model(ids, labels=ids, output_hidden_states=True)
        torch.testing.assert_close(found.loss - (found.ar_loss + found.diffusion_loss) / 2, expected.aux_loss)
        torch.testing.assert_close(found.hidden_states, expected.hidden_states)
