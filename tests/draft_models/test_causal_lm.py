"""Another network's guesses save forwards, cost their time, and never change the text."""

import copy
import json
import pickle

import pytest
import torch
from tiny import counter, left_padded, make_tokenizer, stock_model, text
from transformers import GenerationConfig

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.checkpoints import drafter_files
from modeling_tidar.cli import main
from modeling_tidar.draft_models.lm_proposer import LanguageModelProposer
from modeling_tidar.drafting.costs import Costs
from modeling_tidar.internals import CACHE
from modeling_tidar.runners.native.weights.copy_cache import cache_folder

OPTIONS = {"max_new_tokens": 30, "return_dict_in_generate": True}
SLOW = Costs([1, 64], [1.0, 2.0])


@pytest.fixture(autouse=True)
def costs(monkeypatch):
    """A step of the draft model costs `costs["draft"]` of the model's own."""
    costs = {"draft": 0.1}
    monkeypatch.setattr("modeling_tidar.generation.runtime.measure_costs", lambda *_: SLOW)
    monkeypatch.setattr(
        "modeling_tidar.generation.draft_runners.measure_costs", lambda *_: Costs([1, 2], [costs["draft"]] * 2)
    )
    return costs


@pytest.fixture(scope="module")
def folders(guessers, tmp_path_factory):
    """Relatives that have learned the same text. Only GPT-2 needs the plain runner."""
    root = tmp_path_factory.mktemp("relatives")
    for family in (families := ("llama", "qwen2", "gpt2")):
        guessers(family).to_backbone().save_pretrained(root / family)
    return {"self": "self"} | {family: root / family for family in families}


def assert_as_stock(model, prompt, **settings):
    torch.manual_seed(3)
    output = model.generate(prompt, **OPTIONS, **settings)
    state = torch.get_rng_state()
    torch.manual_seed(3)
    stock = {key: value for key, value in settings.items() if key not in ("runner", "drafting", "assistant_model")}
    assert torch.equal(output.sequences, model.backbone.generate(prompt, **OPTIONS, **stock).sequences)
    assert torch.equal(state, torch.get_rng_state())
    return output.draft_stats


@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "temperature": 0.8}, {"repetition_penalty": 1.5}])
@pytest.mark.parametrize(("drafter", "runner"), [("self", "native"), ("qwen2", "native"), ("gpt2", "plain")])
def test_its_guesses_are_often_right_and_the_text_is_stocks(guesser, folders, drafter, runner, settings):
    model = TiDARForCausalLM.from_backbone(guesser.backbone, drafter=folders[drafter])
    all_stats = [assert_as_stock(model, text(1, length), runner=runner, **settings) for length in (1, 9, 20)]
    sources = [source for stats in all_stats for source in stats.sources[0]]
    assert {stats.runner for stats in all_stats} == {runner}
    assert sources.count("draft") > 0.4 * len(sources)


def test_a_draft_model_follows_the_true_text_after_wrong_guesses():
    """As its own assistant on the plain runner, a model can guess wrongly only if that one's KV cache is wrong."""
    stock = stock_model("gpt2", initializer_range=0.3)
    model, forwards = TiDARForCausalLM.from_backbone(stock), 0
    for seed in range(3):
        torch.manual_seed(seed)
        options = {"assistant_model": stock, "do_sample": True, "top_k": 0, "temperature": 0.5, "drafting": "tree"}
        stats = model.generate(text(1, 6), draft_slots=4, draft_lookup=False, **options, **OPTIONS).draft_stats
        forwards += stats.forwards
    assert 3 * 30 / forwards > 2.4


def test_the_copy_leaves_the_bits_of_the_logits_alone(guesser):
    model, prompt = TiDARForCausalLM.from_backbone(guesser.backbone, drafter="self", dtype="bfloat16"), text(1, 7)
    for weights in (None, "int8"):
        model.optimize_for_generation(weights=weights)
        found, expected = (
            model.generate(prompt, drafting=way, output_logits=True, **OPTIONS) for way in ("auto", "off")
        )
        torch.testing.assert_close(found.logits, expected.logits, atol=0, rtol=0)
        assert found.draft_stats.forwards < 15 and expected.draft_stats.forwards == 30
    with pytest.warns(UserWarning, match="makes no guesses: the model itself has 4-bit weights"):
        model.optimize_for_generation(weights="int4")


def test_a_draft_model_that_is_too_dear_gets_no_turn(guesser, costs):
    costs["draft"] = 0.9
    model = TiDARForCausalLM.from_backbone(guesser.backbone, drafter="self")
    assert "draft" not in assert_as_stock(model, text(1, 7)).sources[0]


def test_a_copy_gets_a_turn_where_only_several_of_its_guesses_pay_for_their_steps(guesser, costs):
    costs["draft"] = 0.75  # That is more than the first guess earns beside the other sources.
    model = TiDARForCausalLM.from_backbone(guesser.backbone, drafter="self")
    assert "draft" in assert_as_stock(model, text(1, 7)).sources[0]


@pytest.mark.parametrize("drafter", ["self", "qwen2"])
def test_batches_embeddings_and_earlier_turns_get_the_stock_text(guesser, folders, drafter):
    model, stock = TiDARForCausalLM.from_backbone(guesser.backbone, drafter=folders[drafter]), guesser.backbone
    prompts = [text(1, length)[0] for length in (3, 11)]
    inputs = left_padded(prompts) | {"pad_token_id": 0, "max_new_tokens": 20}
    assert torch.equal(model.generate(**inputs), expected := stock.generate(**inputs))
    results = model.generate_batch([p.tolist() for p in prompts], GenerationConfig(max_new_tokens=20, eos_token_id=99))
    assert [result.generated_tokens for result in results.values()] == expected[:, 11:].tolist()
    assert all("draft" in result.draft_stats.sources[0] for result in results.values())
    embeds = {"inputs_embeds": stock.get_input_embeddings()(prompts[1][None]), "max_new_tokens": 20}
    assert torch.equal(model.generate(**embeds), stock.generate(**embeds))
    first = model.generate(prompts[1][None], **OPTIONS)
    longer = torch.cat([first.sequences, text(1, 4)], 1)
    second = model.generate(longer, **{CACHE: first[CACHE]}, **OPTIONS)
    assert torch.equal(second.sequences, stock.generate(longer, **OPTIONS).sequences)
    assert "draft" in second.draft_stats.sources[0]


@pytest.mark.parametrize("drafter", ["self", "qwen2", "gpt2"])
def test_a_draft_model_takes_one_forward_for_all_rows(guesser, folders, drafter, monkeypatch):
    model = TiDARForCausalLM.from_backbone(guesser.backbone, drafter=folders[drafter])
    rows, run = [], LanguageModelProposer._run
    monkeypatch.setattr(LanguageModelProposer, "_run", lambda self, steps: rows.append(len(steps)) or run(self, steps))
    model.generate(text(1, 7).expand(5, -1), max_new_tokens=20, drafting="tree")
    assert set(rows) == {5}


def test_assistant_model_runs_on_our_engine(guesser, guessers):
    model, prompt = TiDARForCausalLM.from_backbone(guesser.backbone), text(1, 7)
    for assistant in (guessers("qwen2").backbone, guessers("gpt2")):
        stats = assert_as_stock(model, prompt, assistant_model=assistant, do_sample=True)
        assert (stats.runner, "draft" in stats.sources[0]) == ("native", True)
    assert "draft" not in assert_as_stock(model, prompt).sources[0]


def test_what_cannot_guess_for_a_model_is_refused(guesser, folders, tmp_path):
    guesser.to_backbone().save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    stock_model(vocab_size=30).save_pretrained(tmp_path / "larger")
    stock_model("lfm2", layer_types=["conv", "full_attention"]).save_pretrained(tmp_path / "recurrent")
    for name, message in (("larger", "have 30 and 24"), ("recurrent", "recurrent")):
        with pytest.raises(ValueError, match=message):
            TiDARForCausalLM.from_backbone(tmp_path / "model", drafter=tmp_path / name)
    make_tokenizer().save_pretrained(tmp_path / "larger")  # Spare embeddings do no harm.
    assert_as_stock(TiDARForCausalLM.from_backbone(tmp_path / "model", drafter=tmp_path / "larger"), text(1, 5))
    with pytest.raises(ValueError, match="needs the native runner, but it does not know nanochat"):
        TiDARForCausalLM.from_backbone(stock_model("nanochat"), drafter="self")


@pytest.mark.parametrize("drafter", ["self", "qwen2"])
def test_a_saved_or_copied_model_drafts_as_before_and_its_config_names_no_folder(folders, drafter, tmp_path):
    model, prompt = TiDARForCausalLM.from_backbone(folders["llama"], drafter=folders[drafter]), text(1, 7)
    expected = assert_as_stock(model, prompt)
    model.save_pretrained(tmp_path)
    for twin in (TiDARForCausalLM.from_pretrained(tmp_path), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.drafter.is_untrained
        assert assert_as_stock(twin, prompt) == expected
    assert str(folders["qwen2"]) not in (tmp_path / "config.json").read_text()


def test_a_checkpoint_whose_draft_model_is_gone_still_opens(guesser, folders, tmp_path):
    TiDARForCausalLM.from_backbone(guesser.backbone, drafter=folders["qwen2"]).save_pretrained(tmp_path)
    (tmp_path / "_local_sources.json").write_text(json.dumps({"draft_model": {"name": str(tmp_path / "gone")}}))
    with pytest.warns(UserWarning, match="without the draft model"):
        assert_as_stock(TiDARForCausalLM.from_pretrained(tmp_path), text(1, 5))


def test_lookup_saves_the_draft_model_steps(guesser, monkeypatch):
    model, steps, run = TiDARForCausalLM.from_backbone(guesser.backbone, drafter="self"), [], LanguageModelProposer._run
    monkeypatch.setattr(LanguageModelProposer, "_run", lambda *args: steps.append(run(*args)))
    repeating = model.backbone.generate(text(1, 7), max_new_tokens=60)
    stats = model.generate(repeating, drafting="tree", draft_slots=8, draft_lookup=False, **OPTIONS).draft_stats
    assert 0 < len(steps) < 0.7 * stats.sources[0].count("draft")


def test_auto_takes_the_copy_where_it_can_serve_and_is_silent_elsewhere(guesser, folders, tmp_path, recwarn):
    TiDARForCausalLM.from_backbone(guesser.backbone, drafter="auto").save_pretrained(tmp_path)
    model, prompt = TiDARForCausalLM.from_pretrained(tmp_path), text(1, 7)
    assert "draft" in assert_as_stock(model, prompt).sources[0]
    assert "draft" not in assert_as_stock(model, prompt, runner="plain").sources[0]
    assert "draft" not in model.optimize_for_generation("int4").generate(prompt, **OPTIONS).draft_stats.sources[0]
    other = TiDARForCausalLM.from_backbone(stock_model("nanochat"), drafter="auto")
    assert "draft" not in assert_as_stock(other, prompt).sources[0]
    assert not [warning for warning in recwarn if "copy" in str(warning.message)]


def test_auto_leaves_out_a_copy_that_does_not_fit_and_says_so(guesser, monkeypatch):
    monkeypatch.setattr("modeling_tidar.generation.runtime.free_memory", lambda _: 10**9 + 1000)
    model = TiDARForCausalLM.from_backbone(guesser.backbone, drafter="auto")
    with pytest.warns(UserWarning, match="leaves out the 4-bit copy: it needs .* GB of memory"):
        assert "draft" not in assert_as_stock(model, text(1, 7)).sources[0]


def test_auto_takes_a_bundled_drafter_only_for_its_own_weights(guesser, tmp_path, monkeypatch):
    made = TiDARForCausalLM.from_backbone(guesser.backbone, freeze_backbone=True, block_size=3)
    made.save_drafter(tmp_path)
    monkeypatch.setattr(drafter_files, "_bundled", lambda: {tmp_path: made.backbone.config.to_dict()})
    own, relative = (TiDARForCausalLM.from_backbone(stock, drafter="auto") for stock in (made.backbone, stock_model()))
    assert (own.config.block_size, own.config.draft_model) == (3, None)
    assert (relative.config.block_size, relative.config.draft_model) == (8, {"name": "auto"})


def test_the_commands_say_what_guesses_and_keep_the_copy(tmp_path, capsys):
    counter().to_backbone().save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)

    def run(*flags):
        assert main(["generate", "a b", "--model", str(tmp_path), "--max-new-tokens", "20", *flags]) == 0
        return capsys.readouterr()

    plain, first, second = run("--drafter", "none"), run(), run("--drafter", "auto", "--show-drafts")
    assert "copy" not in plain.err and plain.out == first.out
    assert "guesses come from a 4-bit copy of the model" in first.err
    assert f"Saved the int4 copy of the weights: {cache_folder()}" in first.err
    assert "Read the int4 copy" in second.err and second.out.count("\033[33m") > 5
    run("--weights", "int4")  # It notes in the copy that its probe has passed.
    assert "Read the int4 copy" in run().err and len([*cache_folder().glob(f"{tmp_path.name}*.zip")]) == 1
    quantized = run("--weights", "int4").err
    assert "Read the int4 copy" in quantized and "since the model itself has only quantized weights" in quantized
    assert run("--weights", "int8", "--drafter", "self", "--show-drafts").out.count("\033[33m") > 5
    linear = run("--drafting", "linear").err
    assert "--drafting linear uses no draft model" in linear and "guesses come from" not in linear
