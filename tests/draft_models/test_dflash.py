"""DFlash and DSpark drafters, against their makers' packages and the stock model."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from processes import run_python
from published import (
    BLOCK,
    LAYERS,
    MASK,
    PACKAGINGS,
    block_states,
    makers,
    rewrite,
    shaken,
    specforge,
    target_model,
    z_lab,
    z_lab_module,
)
from recording import texts_of_drafts
from tiny import ROLLS_BACK, VOCAB, fit, left_padded, make_tokenizer, noise, stock_model, text
from transformers import CONFIG_MAPPING, AutoModel

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.chat.answer import Answer
from modeling_tidar.chat.sampling import Sampling
from modeling_tidar.chat.service import Service
from modeling_tidar.cli import main
from modeling_tidar.draft_models import dflash
from modeling_tidar.internals import CACHE

ALONE = {"drafting": "tree", "draft_lookup": False, "draft_slots": 24, "return_dict_in_generate": True}
pytestmark = pytest.mark.filterwarnings("ignore:The first guess")


@pytest.fixture
def recorded(monkeypatch):
    """Lists all draft logits, with the text, the line of guesses and the block's number of guesses. Nothing rounds."""
    found, logits_after, texts = [], dflash.DFlashProposer.logits_after, texts_of_drafts(monkeypatch, BLOCK)

    def recording(self, draft):
        lines = logits_after(self, draft)
        for guess, logits in zip(draft.level, lines.expand(len(draft.level), -1), strict=True):
            found.append((texts[draft], list(guess.branch), self.states[draft.row].depth, logits.clone()))
        return lines

    monkeypatch.setattr(dflash.DFlashProposer, "logits_after", recording)
    monkeypatch.setattr(dflash, "draft_precision", lambda *_: None)
    return found


@torch.no_grad()
def assert_logits(recorded, reference, every=3):
    assert recorded
    for *arguments, logits in recorded[::every]:
        torch.testing.assert_close(logits, reference(*arguments), atol=1e-4, rtol=1e-4)
    recorded.clear()


@pytest.mark.parametrize("packaging", PACKAGINGS)
def test_draft_logits_are_those_of_the_makers_package(packaging, recorded, tmp_path):
    target, prompt = target_model(), noise(1, 9)
    reference = PACKAGINGS[packaging](tmp_path / "drafter", target)
    model = TiDARForCausalLM.from_backbone(target, drafter=tmp_path / "drafter")
    for runner in ("native", "plain"):
        found = model.generate(prompt, max_new_tokens=14, runner=runner, **ALONE)
        assert torch.equal(found.sequences, target.generate(prompt, max_new_tokens=14))
        assert max(len(line) for _, line, _, _ in recorded) >= 1
        assert found.draft_stats.sources[0].count("model") > 3
        assert_logits(recorded, reference)


TARGETS = {
    "mixtral": {},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
}


@pytest.mark.parametrize("runner", ["native", "plain"])
@pytest.mark.parametrize("family", TARGETS)
def test_it_follows_any_target_through_batches_and_long_prompts(family, runner, recorded, tmp_path):
    if family == "lfm2" and not ROLLS_BACK:
        pytest.skip("needs a newer Transformers")
    target, prompts = target_model(family, **TARGETS[family]), [noise(1, length)[0] for length in (300, 2, 11)]
    reference = z_lab(tmp_path, target)
    model = TiDARForCausalLM.from_backbone(target, drafter=tmp_path)
    options = {"max_new_tokens": 8, "pad_token_id": 0} | left_padded(prompts)
    layout = {"drafting": "tree" if runner == "native" or family != "lfm2" else "auto", "draft_lookup": False}
    found = model.generate(**options, **layout, runner=runner, prefill_chunk_size=None if runner == "native" else 70)
    assert torch.equal(found, target.generate(**options))
    assert_logits(recorded, reference, 5)


@pytest.mark.parametrize("family", ["gemma4_text", "gemma4_unified_text"])
def test_only_z_labs_drafters_read_gemma_4s_embeddings_with_its_scale(family, recorded, tmp_path):
    if family not in CONFIG_MAPPING:
        pytest.skip("needs a newer Transformers")
    target = target_model(family, global_head_dim=32, hidden_size_per_layer_input=0, sliding_window=6)
    (draft := shaken(z_lab_module())).save_pretrained(tmp_path / "z-lab")

    def scaled(text, line, count):
        embeddings = target.get_input_embeddings()(torch.arange(VOCAB))
        return target.lm_head(block_states(draft, target, text, count + 1, [3, 1, 4], embeddings))[1 + len(line)]

    for name, reference in {"z-lab": scaled, "SpecForge": specforge(tmp_path / "SpecForge", target)}.items():
        model = TiDARForCausalLM.from_backbone(target, drafter=tmp_path / name)
        model.generate(noise(1, 9), max_new_tokens=6, **ALONE)
        assert_logits(recorded, reference)


def test_it_runs_beside_the_compiled_runner(recorded, tmp_path):
    target, prompt = target_model(), noise(1, 9)
    reference = z_lab(tmp_path, target)
    model = TiDARForCausalLM.from_backbone(target, drafter=tmp_path).optimize_for_generation()
    found = model.generate(prompt, max_new_tokens=10, runner="compiled", **ALONE)
    assert torch.equal(found.sequences, target.generate(prompt, max_new_tokens=10))
    assert_logits(recorded, reference)


@pytest.mark.usefixtures("each_runner")
def test_a_cached_prefix_brings_the_drafters_cache(recorded, tmp_path):
    reference = z_lab(tmp_path, target := target_model())
    model = TiDARForCausalLM.from_backbone(target, drafter=tmp_path)
    model.generation_config.drafting = "tree"
    service = Service(model, make_tokenizer(), max_rows=2, cache_bytes=1e9)
    service.rules.end_tokens, start = set(), noise(1, 40)[0].tolist()
    for prompt, cached in ((start, 0), ([*start[:33], 0, 1], 33)):
        service.submit([answer := Answer(service.rules, prompt, Sampling(8, 0.0), streams=False)])
        while not service.step():
            pass
        assert answer.cached == cached
        assert_logits(recorded, reference)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A target that has learned a text, and z-lab's module, trained on the target's own answers."""
    folder = tmp_path_factory.mktemp("trained")
    torch.manual_seed(0)
    target, draft, rows = stock_model("qwen3", num_hidden_layers=LAYERS), z_lab_module(), text(256, 32)
    fit(target, lambda: rows[torch.randint(256, (8,))], 80).requires_grad_(False)
    answers, optimizer = target.generate(noise(128, 4), max_new_tokens=28), torch.optim.AdamW(draft.parameters(), 4e-3)
    states = target(answers, output_hidden_states=True).hidden_states
    context = makers("dflash.model").extract_context_feature(states, draft.target_layer_ids)
    for _ in range(80):
        some, root = torch.randint(128, (16,)), int(torch.randint(4, 32 - BLOCK, ()))
        block = answers[some, root : root + BLOCK]
        embeds = target.get_input_embeddings()(block.masked_fill(torch.arange(BLOCK) > 0, MASK))
        hidden = draft(torch.arange(root + BLOCK)[None], noise_embedding=embeds, target_hidden=context[some, :root])
        torch.nn.functional.cross_entropy(target.lm_head(hidden[:, 1:]).mT, block[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    target.save_pretrained(folder / "target")
    make_tokenizer().save_pretrained(folder / "target")
    draft.eval().save_pretrained(folder / "drafter")
    return folder, target, draft


@pytest.mark.parametrize("runner", ["native", "plain"])
def test_a_trained_drafter_gets_as_many_tokens_a_forward_as_in_its_makers_loop_and_more_with_trees(
    trained, runner, monkeypatch
):
    (folder, target, draft), loop = trained, makers("dflash.model")
    monkeypatch.setattr(loop, "_cuda_time", lambda: 0.0)
    model, prompts = TiDARForCausalLM.from_backbone(target, drafter=folder / "drafter"), noise(12, 4)[:, None]
    theirs = [loop.dflash_generate(draft, target, prompt, 25, None, return_stats=True) for prompt in prompts]

    def forwards(slots):
        outputs = [
            model.generate(own, max_new_tokens=25, runner=runner, **ALONE | {"draft_slots": slots}) for own in prompts
        ]
        assert all(torch.equal(ours.sequences, own.output_ids) for ours, own in zip(outputs, theirs, strict=True))
        return sum(output.draft_stats.forwards for output in outputs)

    expected = sum(1 + len(own.acceptance_lengths) for own in theirs)
    assert forwards(32) < forwards(2 * BLOCK) <= expected < 12 * 25 / 1.5


def test_it_samples_as_stock_does_saves_loads_and_is_copied(trained, tmp_path):
    (folder, target, _), prompt = trained, noise(1, 4)
    model = TiDARForCausalLM.from_backbone(folder / "target", drafter=folder / "drafter")
    model.save_pretrained(tmp_path)
    assert str(folder) not in (tmp_path / "config.json").read_text()
    torch.manual_seed(1)
    sampling = {"max_new_tokens": 80, "do_sample": True}
    expected, sources = target.generate(prompt, **sampling), []
    for own in (model, AutoModel.from_pretrained(tmp_path), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.manual_seed(1)
        found = own.generate(prompt, **sampling, **ALONE)
        assert torch.equal(found.sequences, expected)
        sources.append(found.draft_stats.sources[0])
    assert sources == sources[:1] * 4 and sources[0].count("draft") > 5
    for weights in ("int4", None):
        first = model.bfloat16().optimize_for_generation(weights).generate(prompt, max_new_tokens=9, **ALONE)
        second = model.generate(first.sequences, max_new_tokens=16, **ALONE, **{CACHE: first[CACHE]})
        assert torch.equal(second.sequences, model.generate(prompt, max_new_tokens=25, drafting="off"))
        assert "draft" in second.draft_stats.sources[0]


def test_a_drafter_that_is_never_right_is_warned_of_once(tmp_path):
    target = target_model(vocab_size=2000)
    z_lab(tmp_path, target, vocab_size=2000)
    model = TiDARForCausalLM.from_backbone(target, drafter=tmp_path)
    with pytest.warns(UserWarning, match="first guess of the published drafter was right") as said:
        model.generate(noise(4, 5), max_new_tokens=30, do_sample=True, top_k=0, **ALONE)
    assert len(said) == 1


def test_a_drafter_that_names_its_target_is_a_model_for_the_commands(trained, tmp_path, capsys):
    folder, target, _ = trained
    PACKAGINGS["speculators, DFlash"](folder / "named", target)
    assert main(["generate", "a b c", "--model", str(folder / "named"), "--max-new-tokens", "9"]) == 0
    answer = capsys.readouterr().out
    assert main(["generate", "a b c", "--model", str(folder / "target"), "--max-new-tokens", "9"]) == 0
    assert answer == capsys.readouterr().out
    assert main(["generate", "a b c", "--model", str(folder / "drafter")]) == 1
    assert "is a drafter. Name its model" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"is a drafter\. Name its model"):
        TiDARForCausalLM.from_backbone(folder / "drafter")

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "odd", "auto_map": {"AutoConfig": "odd.Config"}}))
    verifier = {"speculators_config": {"verifier": {"name_or_path": str(tmp_path)}}}
    rewrite(folder / "named", lambda old: old | verifier)
    assert main(["generate", "a b c", "--model", str(folder / "named")]) == 1
    assert "has code of its own" in capsys.readouterr().err


def test_a_target_may_have_other_names_for_its_sizes(tmp_path):
    z_lab(tmp_path, target_model())
    target, prompt = target_model("gpt2"), noise(1, 5)
    found = TiDARForCausalLM.from_backbone(target, drafter=tmp_path).generate(prompt, max_new_tokens=6, drafting="tree")
    assert torch.equal(found, target.generate(prompt, max_new_tokens=6))


FROM_THE_HUB = """
import os, threading, time, pytest
from pathlib import Path
from hub_server import Hub
threading.Thread(target=(hub := Hub()).serve_forever, daemon=True).start()
os.environ["HF_ENDPOINT"], time.sleep = hub.url, lambda seconds: None
from modeling_tidar import TiDARForCausalLM as Model
for name in ("good", "bad"):
    hub.repos[f"me/{name}"] = {path.name: path.read_bytes() for path in Path(name).iterdir()}
with pytest.raises(ValueError, match="has the tensor 'odd'"):
    Model.from_backbone("target", drafter="me/bad")
assert not any(Path("hf").rglob("model.safetensors"))
Model.from_backbone("target", drafter="me/good").save_pretrained("saved")
hub.shutdown(), hub.server_close()
assert Model.from_pretrained("saved").runtime.draft_models[0].taps
"""


def test_on_the_hub_a_header_is_checked_before_the_download_and_the_cache_serves_in_an_outage(tmp_path):
    (target := target_model()).save_pretrained(tmp_path / "target")
    z_lab(tmp_path / "good", target), z_lab(tmp_path / "bad", target)
    rewrite(tmp_path / "bad", odd=torch.zeros(1))
    settings = {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    run_python("-c", FROM_THE_HUB, folder=tmp_path, **settings)


def nested(**more):
    return lambda settings: settings | {"dflash_config": settings["dflash_config"] | more}


REFUSALS = {
    "architecture 'DFlash2DraftModel'": lambda old: old | {"architectures": ["DFlash2DraftModel"]},
    "architecture 'Gemma4DSparkModel'": lambda old: old | {"architectures": ["Gemma4DSparkModel"]},
    "architecture 'LlamaForCausalLMEagle3'": lambda _: {"architectures": ["LlamaForCausalLMEagle3"]},
    "architecture 'gemma4_assistant'": lambda _: {"model_type": "gemma4_assistant"},
    "speculators_model_type 'eagle3'": lambda old: old | {"speculators_model_type": "eagle3"},
    "projector_type 'domino'": nested(projector_type="domino"),
    "setting 'causal_head'": nested(causal_head=True),
    "setting 'attention_sink_bias'": lambda old: old | {"attention_sink_bias": True},
    "markov_head_type 'lstm'": nested(markov_head_type="lstm"),
    "block_size=1000000": nested(block_size=10**6),
    "rope_parameters for each kind": lambda old: old | {"rope_parameters": {"full_attention": {"rope_theta": 1e4}}},
    "no mask_token_id": nested(mask_token_id=None),
    "mask_token_id=24": nested(mask_token_id=VOCAB),
    "model with num_hidden_layers=36, not 4": lambda old: old | {"num_target_layers": 36},
    "model with vocab_size=99": lambda old: old | {"vocab_size": 99},
    "reads the states after": nested(target_layer_ids=[0, 1, 4]),
    r"needs a tensor 'fc.weight' of the shape \(64, 128\)": nested(target_layer_ids=[0, 1]),
    "needs a tensor 'markov_head.markov_w1.weight'": nested(markov_rank=8),
    "the tensor 'layers.0.self_attn.g_proj.weight'": None,
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_is_not_known_is_refused_by_name_before_the_target_is_loaded(message, trained, tmp_path):
    z_lab(tmp_path / "drafter", trained[1])
    if change := REFUSALS[message]:
        rewrite(tmp_path / "drafter", change)
    else:
        rewrite(tmp_path / "drafter", **{message.split("'")[1]: torch.zeros(2)})
    trained[1].config.save_pretrained(tmp_path / "target")  # It has no weights.
    with pytest.raises(ValueError, match=f"The drafter .*{message}"):
        TiDARForCausalLM.from_backbone(tmp_path / "target", drafter=tmp_path / "drafter")


def test_a_drafters_files_run_no_code(trained, tmp_path):
    z_lab(tmp_path, trained[1])
    (tmp_path / "dflash.py").write_text("raise SystemExit('it ran')")
    rewrite(tmp_path, lambda old: old | {"auto_map": dict.fromkeys(["AutoModel", "AutoConfig"], "dflash.Draft")})
    model = TiDARForCausalLM.from_backbone(trained[0] / "target", drafter=tmp_path, trust_remote_code=True)
    assert json.loads(model.config.to_json_string())["draft_model"]["kind"] == "dflash"
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        TiDARForCausalLM.from_backbone(trained[0] / "target", drafter=tmp_path)
