"""`drafter="mtp"`, against Transformers' own module for such a head."""

import copy

import pytest
import torch
from published import rewrite, target_model
from recording import texts_of_drafts
from tiny import ROLLS_BACK, make_tokenizer, noise
from transformers import AutoModel, AutoModelForCausalLM, modeling_layers
from writers import save_writer

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.chat.answer import Answer
from modeling_tidar.chat.sampling import Sampling
from modeling_tidar.chat.service import Service
from modeling_tidar.cli import main
from modeling_tidar.draft_models import mtp
from modeling_tidar.loading import default_small_model

pytestmark = [
    pytest.mark.skipif(not ROLLS_BACK, reason="needs a newer Transformers"),
    pytest.mark.filterwarnings("ignore:The first guess"),
]
QWEN = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2, "linear_num_key_heads": 2}
QWEN |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
FAMILIES = {
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "glm4_moe": EXPERTS | {"n_routed_experts": 4, "num_hidden_layers": 46, "hidden_size": 16, "head_dim": 8},
}
QWEN_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}


def write(folder, family):
    """Saves a model with a head, whose experts lie one by one. Returns Transformers' reading of both."""
    target_model(family, **FAMILIES[family]).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    stock = AutoModelForCausalLM.from_pretrained(folder)
    stock.config.update(
        {"num_mtp_layers": 1} | ({} if family == "glm4_moe" else {"mtp_layer_types": ["full_attention"]})
    )
    tensors = {}
    for name, empty in modeling_layers.MtpModel(copy.deepcopy(stock), 1).layers[0].state_dict().items():
        weight = torch.randn_like(empty) * 0.1 + (empty.ndim == 1 and family == "glm4_moe")
        part, _, rest = name.partition(".")
        if family == "glm4_moe":
            name = "model.layers.46." + {"mtp_block": rest, "post_norm": "shared_head.norm.weight"}.get(part, name)
        else:
            name = f"mtp.{QWEN_NAMES.get(part, 'layers.0')}.{rest}"
        if weight.ndim < 3:
            tensors[name] = weight.clone()
            continue
        start, _, kind = name.rpartition(".")
        for index, own in enumerate(weight):
            halves = (
                zip(("gate_proj", "up_proj"), own.chunk(2), strict=True) if kind == "gate_up_proj" else [(kind, own)]
            )
            tensors |= {f"{start}.{index}.{half}.weight": matrix.clone() for half, matrix in halves}
    rewrite(
        folder,
        lambda settings: settings | {"num_nextn_predict_layers": 1} if family == "glm4_moe" else settings,
        **tensors,
    )
    return stock, modeling_layers.MtpModel.from_pretrained(stock).eval()


@pytest.fixture
def recorded(monkeypatch):
    found, outputs_after, texts = [], mtp.MtpProposer.outputs_after, texts_of_drafts(monkeypatch, 3)

    def recording(self, chosen):
        results = outputs_after(self, chosen)
        for (draft, guesses), (tree, output) in zip(chosen.items(), results, strict=True):
            for guess in guesses:
                found.append((texts[draft], list(guess.branch), output.logits[tree.guesses.index(guess)].clone()))
        return results

    monkeypatch.setattr(mtp.MtpProposer, "outputs_after", recording)
    monkeypatch.setattr(mtp, "draft_precision", lambda *_: None)
    return found


@torch.no_grad()
def assert_logits(recorded, stock, head):
    for text, line, logits in recorded[::2]:
        states = stock.model(torch.tensor([text[:-1]]))[0]
        for count in range(len(line) + 1):
            ids = torch.tensor([text[1:] + line[:count]])
            last = head.forward_layer(0, states, torch.arange(1, ids.shape[1] + 1)[None], None, input_ids=ids)[:, -1:]
            states = torch.cat([states, last], 1)
        torch.testing.assert_close(logits, stock.lm_head(last)[0, 0], atol=1e-4, rtol=1e-4)
    recorded.clear()


@pytest.mark.parametrize("family", FAMILIES)
def test_draft_logits_are_those_of_transformers_head(family, recorded, tmp_path):
    stock, head = write(tmp_path, family)
    model = TiDARForCausalLM.from_backbone(tmp_path, drafter="mtp")
    for runner, prompt in (("native", noise(1, 140)), ("plain", noise(1, 7))):
        layout = "auto" if runner == "plain" and family != "glm4_moe" else "tree"
        found = model.generate(prompt, max_new_tokens=8, runner=runner, drafting=layout, draft_lookup=False)
        assert torch.equal(found, stock.generate(prompt, max_new_tokens=8))
        assert any(line for _, line, _ in recorded) if layout == "tree" else recorded
        assert_logits(recorded, stock, head)


def test_a_conversation_in_the_server_goes_on_from_the_heads_cache(recorded, tmp_path):
    stock, head = write(tmp_path, "qwen3_5_text")
    model = TiDARForCausalLM.from_backbone(tmp_path, drafter="mtp")
    model.generation_config.drafting = "tree"
    service = Service(model, make_tokenizer(), max_rows=2, cache_bytes=1e9)
    service.rules.end_tokens, prompt = set(), noise(1, 30)[0].tolist()
    for cached in (0, 37):
        service.submit([answer := Answer(service.rules, prompt, Sampling(8, 0.0), streams=False)])
        while not service.step():
            pass
        assert answer.cached == cached and recorded
        assert_logits(recorded, stock, head)
        prompt = [*prompt, *answer.tokens, 3, 4]


def test_auto_takes_it_and_a_saved_model_keeps_it(tmp_path, capsys):
    write(tmp_path / "stock", "qwen3_5_text")
    model, prompt = TiDARForCausalLM.from_backbone(tmp_path / "stock", drafter="auto"), noise(1, 5)
    model.save_pretrained(tmp_path / "saved")
    options = {"max_new_tokens": 50, "drafting": "tree", "draft_lookup": False, "return_dict_in_generate": True}
    options |= {"do_sample": True, "temperature": 5.0}  # In so hot a text, any head is right now and then.
    sources = []
    for twin in (model, AutoModel.from_pretrained(tmp_path / "saved"), copy.deepcopy(model)):
        torch.manual_seed(1)
        sources.append(twin.generate(prompt, **options).draft_stats.sources[0])
    assert "draft" in sources[0] and sources == sources[:1] * 3
    assert main(["generate", "a b", "--model", str(tmp_path / "stock"), "--max-new-tokens", "3"]) == 0
    assert "guesses come from the model's MTP head" in capsys.readouterr().err


def test_auto_takes_its_small_model_beside_it(tmp_path, monkeypatch):
    stock, _ = write(tmp_path / "stock", "qwen3_5_text")
    make_tokenizer().save_pretrained(tmp_path / "stock")
    monkeypatch.setattr(default_small_model, "LEAST_ACTIVE_PARAMETERS", 0)
    monkeypatch.setattr(default_small_model, "fetch", lambda **_: str(save_writer("bpe", tmp_path / "small")))
    model, prompt = TiDARForCausalLM.from_backbone(tmp_path / "stock", drafter="auto"), noise(1, 5)
    model.save_pretrained(tmp_path / "saved")
    make_tokenizer().save_pretrained(tmp_path / "saved")
    for twin in (model, AutoModel.from_pretrained(tmp_path / "saved")):
        titles = [draft_model.title for draft_model in twin.runtime.draft_models]
        assert titles == ["the model's MTP head", default_small_model.NAME]
        found = twin.generate(prompt, max_new_tokens=30, drafting="tree")
        assert torch.equal(found, stock.generate(prompt, max_new_tokens=30))


def test_a_model_without_a_whole_head_is_refused(tmp_path):
    target_model("qwen3_5_text", **QWEN).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no MTP head"):
        TiDARForCausalLM.from_backbone(tmp_path, drafter="mtp")
    assert TiDARForCausalLM.from_backbone(tmp_path, drafter="auto").config.draft_model == {"name": "auto"}
    with pytest.raises(ValueError, match="Give its folder or Hub id"):
        TiDARForCausalLM.from_backbone(target_model(), drafter="mtp")
    for name, message in (("mtp.norm.weight", "lacks the tensor"), ("mtp.gate.weight", "has the tensor 'mtp.gate")):
        rewrite(tmp_path, **{name: torch.zeros(64)})
        with pytest.raises(ValueError, match=message):
            TiDARForCausalLM.from_backbone(tmp_path, drafter="mtp")
        assert TiDARForCausalLM.from_backbone(tmp_path, drafter="auto").config.draft_model == {"name": "auto"}


@pytest.mark.parametrize("name", ["mtp.fc.weight", "mtp.layers.0.self_attn.o_proj.weight"])
def test_a_head_in_other_shapes_is_refused_and_auto_passes_it_over(name, tmp_path):
    write(tmp_path, "qwen3_5_text")
    rewrite(tmp_path, **{name: torch.zeros(3, 3)})
    with pytest.raises(ValueError, match="in another shape"):
        TiDARForCausalLM.from_backbone(tmp_path, drafter="mtp")
    assert TiDARForCausalLM.from_backbone(tmp_path, drafter="auto").config.draft_model == {"name": "auto"}
