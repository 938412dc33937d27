"""A draft model with another tokenizer saves forwards, and never changes the text."""

import copy
import pickle
import string

import pytest
import torch
from tiny import forcing, stock_model, text
from tokenizers import Tokenizer, models
from transformers import GenerationConfig, PreTrainedTokenizerFast, pipeline
from writers import END, prompt_for, save_writer, tokenizer_for, writer

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.chat.answer import Answer
from modeling_tidar.chat.sampling import Sampling
from modeling_tidar.chat.service import Service
from modeling_tidar.checkpoints import drafter_files
from modeling_tidar.draft_models.lm_proposer import LanguageModelProposer
from modeling_tidar.draft_models.lookahead import lookahead
from modeling_tidar.draft_models.readers import TokenReader
from modeling_tidar.drafting.constants import DRAFT_LOOKAHEAD
from modeling_tidar.drafting.costs import Costs

OPTIONS = {"max_new_tokens": 80, "return_dict_in_generate": True}
PAIRS = [("bpe", "small bpe"), ("small bpe", "pieces"), ("pieces", "bpe"), ("small pieces", "pieces")]


def converted(name, small, folder, *settings):
    save_writer(small, folder / "small", *settings)
    return TiDARForCausalLM.from_backbone(save_writer(name, folder / "model"), drafter=folder / "small")


def stats_as_stock(model, prompt, **settings):
    """Without lookup, every guess is the draft model's."""
    ours = {name: settings.pop(name) for name in ("assistant_model", "assistant_tokenizer") if name in settings}
    torch.manual_seed(3)
    output = model.generate(prompt, **OPTIONS | settings, **ours, draft_lookup=False)
    torch.manual_seed(3)
    assert torch.equal(output.sequences, model.backbone.generate(prompt, **OPTIONS | settings).sequences)
    return output.draft_stats


def share_drafted(stats):
    return stats.sources[0].count("draft") / len(stats.sources[0])


@pytest.fixture
def draft_steps(monkeypatch):
    """The number of tokens in each step of a draft model."""
    sizes, run = [], LanguageModelProposer._run

    def noting(proposer, steps):
        sizes.append(sum(len(step.before) + len(step.lines) for step in steps))
        run(proposer, steps)

    monkeypatch.setattr(LanguageModelProposer, "_run", noting)
    return sizes


@pytest.mark.parametrize("settings", [{}, {"do_sample": True}, {"repetition_penalty": 1.3}])
@pytest.mark.parametrize(("name", "small"), PAIRS)
def test_most_tokens_are_guessed_and_the_text_is_stocks(name, small, settings, tmp_path):
    stats = stats_as_stock(converted(name, small, tmp_path), prompt_for(name), **settings)
    assert stats.runner == "native" and 0.5 < share_drafted(stats) < 1


@pytest.mark.parametrize(("name", "small"), [("small pieces", "bpe"), ("small bpe", "pieces")])
def test_parts_of_characters_and_special_tokens_are_guessed(name, small, tmp_path):
    model, tokenizer, prompt = converted(name, small, tmp_path), tokenizer_for(name), prompt_for(name)
    options = OPTIONS | {"max_new_tokens": 400, "do_sample": True, "draft_lookup": False, "drafting": "tree"}
    output = model.generate(prompt, **options)
    written = zip(output.sequences[0, prompt.shape[1] :].tolist(), output.draft_stats.sources[0], strict=True)
    guessed = [tokenizer.decode(token) for token, source in written if source == "draft"]
    assert END in guessed and guessed.count("\N{REPLACEMENT CHARACTER}") > 5


def test_a_grammar_holds(tmp_path):
    model, tokenizer = converted("bpe", "pieces", tmp_path), tokenizer_for("bpe")
    allowed = [token for token in range(len(tokenizer)) if "q" not in tokenizer.decode(token)]

    def grammar(row, ids):
        return tokenizer.encode(".") if len(ids) % 17 == 0 else allowed

    assert share_drafted(stats_as_stock(model, prompt_for("bpe"), prefix_allowed_tokens_fn=grammar)) > 0.2


def test_a_text_may_be_longer_than_the_small_models_positions(tmp_path):
    model = converted("bpe", "pieces", tmp_path, "gpt2", 64)
    stats = stats_as_stock(model, prompt_for("bpe", count=8), max_new_tokens=200)
    assert stats.sources[0][-100:].count("draft") > 30


def test_rows_of_a_batch_get_the_stock_text(tmp_path):
    model, prompts = converted("pieces", "bpe", tmp_path), [prompt_for("pieces", count) for count in (0, 1, 3)]
    config = GenerationConfig(max_new_tokens=40, draft_lookup=False)
    results = model.generate_batch([row[0].tolist() for row in prompts], config)
    for prompt, result in zip(prompts, results.values(), strict=True):
        assert result.generated_tokens == model.backbone.generate(prompt, max_new_tokens=40)[0, -40:].tolist()
        assert "draft" in result.draft_stats.sources[0]


def test_an_assistant_with_its_tokenizer_guesses_in_our_engine():
    model = TiDARForCausalLM.from_backbone(writer("bpe"))
    tokenizers = {"tokenizer": tokenizer_for("bpe"), "assistant_tokenizer": tokenizer_for("pieces")}
    for settings in ({}, {"do_sample": True}, {"stop_strings": "umbrellas"}):
        stats = stats_as_stock(model, prompt_for("bpe"), assistant_model=writer("pieces"), **tokenizers, **settings)
        assert stats.runner == "native" and share_drafted(stats) > 0.4
    with pytest.raises(ValueError, match="different tokenizers"):
        model.generate(prompt_for("bpe"), assistant_model=writer("pieces"), **OPTIONS)


def test_a_pipeline_passes_its_assistant_on(draft_steps):
    options = {"tokenizer": tokenizer_for("bpe"), "max_new_tokens": 30, "do_sample": False, "device": "cpu"}
    assistant = {"assistant_model": writer("pieces"), "assistant_tokenizer": tokenizer_for("pieces")}
    ours = pipeline("text-generation", TiDARForCausalLM.from_backbone(writer("bpe")), **options, **assistant)
    assert ours("The light") == pipeline("text-generation", copy.deepcopy(writer("bpe")), **options)("The light")
    assert draft_steps


def test_a_loaded_model_is_given_its_tokenizer(tmp_path):
    small = save_writer("pieces", tmp_path)
    with pytest.raises(ValueError, match="Give the model's as tokenizer="):
        TiDARForCausalLM.from_backbone(writer("bpe"), drafter=small)
    with pytest.raises(TypeError, match="tokenizer must be a tokenizer"):
        TiDARForCausalLM.from_backbone(writer("bpe"), drafter=small, tokenizer="gpt2")
    model = TiDARForCausalLM.from_backbone(writer("bpe"), drafter=small, tokenizer=tokenizer_for("bpe"))
    assert share_drafted(stats_as_stock(model, prompt_for("bpe"))) > 0.5


def test_a_given_tokenizer_stays_the_users_own(tmp_path):
    tokenizer = copy.deepcopy(tokenizer_for("bpe"))
    tokenizer.backend_tokenizer.enable_truncation(3)
    model = TiDARForCausalLM.from_backbone(writer("bpe"), drafter=save_writer("pieces", tmp_path), tokenizer=tokenizer)
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 3
    assert share_drafted(stats_as_stock(model, prompt_for("bpe"))) > 0.5


def test_a_saved_or_copied_model_drafts_as_before(tmp_path):
    model = converted("bpe", "pieces", tmp_path)
    expected = stats_as_stock(model, prompt_for("bpe"))
    model.save_pretrained(tmp_path / "saved")
    tokenizer_for("bpe").save_pretrained(tmp_path / "saved")
    loaded = TiDARForCausalLM.from_pretrained(tmp_path / "saved")
    for twin in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert stats_as_stock(twin, prompt_for("bpe")) == expected


def test_a_checkpoint_that_was_saved_without_its_tokenizer_can_be_given_it(tmp_path):
    small = save_writer("pieces", tmp_path / "small")
    model = TiDARForCausalLM.from_backbone(writer("bpe"), drafter=small, tokenizer=tokenizer_for("bpe"))
    model.save_pretrained(tmp_path / "saved")
    with pytest.warns(UserWarning, match="Give the model's as tokenizer="):
        TiDARForCausalLM.from_pretrained(tmp_path / "saved")
    loaded = TiDARForCausalLM.from_pretrained(tmp_path / "saved", tokenizer=tokenizer_for("bpe"))
    assert share_drafted(stats_as_stock(loaded, prompt_for("bpe"))) > 0.5


def test_the_first_token_does_not_wait_for_the_small_model(tmp_path, draft_steps):
    model, prompt = converted("bpe", "pieces", tmp_path), prompt_for("bpe")
    service, steps = Service(model, tokenizer_for("bpe"), max_rows=2, cache_bytes=1e9), []
    for new_tokens in (1, 30):  # The second time, the cache holds all of the prompt but its last token.
        service.submit([answer := Answer(service.rules, prompt[0].tolist(), Sampling(new_tokens, 0.0), streams=False)])
        while not answer.tokens:
            service.step()
        steps.append(len(draft_steps))
        while len(answer.tokens) < new_tokens:
            service.step()
    assert answer.cached == prompt.shape[1] - 1 and steps == [0, 0] and draft_steps


def test_the_small_model_reads_a_start_that_prompts_share_only_once(tmp_path, draft_steps):
    model, start = converted("bpe", "pieces", tmp_path), prompt_for("bpe", count=10)[0].tolist()
    service = Service(model, tokenizer_for("bpe"), max_rows=2, cache_bytes=1e9)
    for _ in range(3):
        service.submit([answer := Answer(service.rules, start, Sampling(40, 0.0), streams=False)])
        while not service.step():
            pass
        start = [*start, *answer.tokens, 5, 6]
    assert answer.cached > 200
    assert sum(size > 200 for size in draft_steps) == 1


def test_a_text_that_it_cannot_guess_costs_few_steps_and_that_is_remembered(tmp_path, draft_steps):
    model, steps = converted("bpe", "pieces", tmp_path), []
    prompt = prompt_for("bpe")
    for _ in range(4):
        junk = torch.randint(1, len(tokenizer_for("bpe")), (1, prompt.shape[1] + 80))
        model.generate(prompt, **OPTIONS, **forcing(junk))
        steps.append(len(draft_steps))
        draft_steps.clear()
    assert steps[0] < 30 and steps[-1] < steps[0] / 3
    for _ in range(2):
        stats = stats_as_stock(model, prompt_for("bpe"), max_new_tokens=200)
    assert share_drafted(stats) > 0.5


def test_beside_a_model_that_is_as_quick_it_takes_no_step(tmp_path, draft_steps, monkeypatch):
    monkeypatch.setattr("modeling_tidar.generation.draft_runners.measure_costs", lambda *_: Costs([1, 64], [0.03, 0.1]))
    stats_as_stock(converted("bpe", "pieces", tmp_path), prompt_for("bpe"))
    assert draft_steps == []


def test_a_bundled_head_saves_the_small_model_steps(guessers, draft_steps, tmp_path, monkeypatch):
    small, counts = guessers("qwen3"), []
    frozen = TiDARForCausalLM.from_backbone(
        small.backbone, freeze_backbone=True, block_size=4, drafter_rank=0, head_reach=2
    )
    frozen.drafter.load_state_dict(small.drafter.state_dict())
    frozen.save_drafter(tmp_path)
    for bundled in ({}, {tmp_path: small.backbone.config.to_dict()}):
        monkeypatch.setattr(drafter_files, "_bundled", lambda bundled=bundled: bundled)
        model = TiDARForCausalLM.from_backbone(guessers().backbone)
        torch.manual_seed(0)
        for _ in range(6):
            stats_as_stock(model, text(1, 4), assistant_model=small.backbone, max_new_tokens=16)
        counts.append(len(draft_steps))
        draft_steps.clear()
    assert counts[1] < 0.85 * counts[0]


def assisted_as_stock(name, small, small_tokenizer, prompt, **settings):
    """Has an assistant guess wherever it can, whether that pays or not."""
    model, options = TiDARForCausalLM.from_backbone(writer(name)), {"max_new_tokens": 40} | settings
    assistant = {"assistant_model": small, "tokenizer": tokenizer_for(name), "assistant_tokenizer": small_tokenizer}
    output = model.generate(prompt, drafting="tree", **assistant, **options)
    return torch.equal(output, model.backbone.generate(prompt, **options))


def test_a_small_model_may_lack_embeddings_for_tokens_that_were_added_to_its_tokenizer(draft_steps):
    tokenizer = copy.deepcopy(tokenizer_for("pieces"))
    tokenizer.add_tokens(["The", "ed"])
    assert assisted_as_stock("bpe", writer("pieces"), tokenizer, prompt_for("bpe")) and draft_steps


def test_a_tokenizer_may_refuse_a_text(draft_steps):
    without_unknown = models.Unigram([(letter, -1.0) for letter in string.ascii_letters + " "])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(without_unknown))
    small = stock_model(vocab_size=len(tokenizer)).eval()
    assert assisted_as_stock("bpe", small, tokenizer, prompt_for("bpe")) and draft_steps


def test_a_tokenizer_need_not_list_its_added_tokens(monkeypatch, draft_steps):
    def as_mistrals(tokenizer):
        raise NotImplementedError

    small, tokenizer, prompt = writer("pieces"), tokenizer_for("pieces"), prompt_for("bpe")
    monkeypatch.setattr(type(tokenizer), "added_tokens_decoder", property(as_mistrals))
    assert assisted_as_stock("bpe", small, tokenizer, prompt) and draft_steps


def test_a_guess_that_the_small_model_spells_in_many_tokens_stays_within_its_free_positions():
    reader = TokenReader([1, 2, 3], vocabulary=100)
    lines = lookahead(reader, reader.line, None, {(*reader.line, *range(10, 80)): 0.9})
    assert max(map(len, lines)) == len(reader.line) + DRAFT_LOOKAHEAD


def test_the_small_model_reads_the_prompt_of_several_choices_only_once(tmp_path, draft_steps):
    model, prompts = converted("bpe", "pieces", tmp_path), prompt_for("bpe", count=10).repeat(4, 1)
    options = {"max_new_tokens": 20, "drafting": "tree", "return_dict_in_generate": True}
    model.generate(prompts[:1], prefix_cache=False, **options)
    one_prefill = max(draft_steps)
    draft_steps.clear()
    found = model.generate(prompts, **options)
    assert sum(size for size in draft_steps if size > one_prefill / 2) < 1.5 * one_prefill
    assert all("draft" in sources for sources in found.draft_stats.sources)
    assert torch.equal(found.sequences, model.backbone.generate(prompts, max_new_tokens=20))
