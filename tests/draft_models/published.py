"""Tiny drafters in each packaging, written by their makers' packages, with those packages' draft logits."""

import copy
import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import VOCAB, stock_model
from transformers import Qwen3Config

BODY = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "head_dim": 16}
BODY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
BLOCK, MASK, LAYERS = 5, 0, 4


def makers(module):
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip(module)


def shaken(module):
    with torch.no_grad():
        for weight in module.parameters():
            weight.copy_(weight.nan_to_num() + torch.randn_like(weight) * 0.1)
    return module.eval()


def target_model(family="qwen3", **settings):
    torch.manual_seed(0)
    return shaken(stock_model(family, **{"num_hidden_layers": LAYERS, "max_position_embeddings": 512} | settings))


def rewrite(folder, change=lambda settings: settings, **tensors):
    """Changes a saved config, and adds tensors."""
    (folder / "config.json").write_text(json.dumps(change(json.loads((folder / "config.json").read_text()))))
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    save_file(weights | tensors, folder / "model.safetensors")


def block_states(draft, target, text, slots, taps, embeddings=None, scale=1.0):
    """Runs z-lab's or SpecForge's module on a text that ends with its root."""
    states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    table = target.get_input_embeddings().weight if embeddings is None else embeddings
    block = table[[text[-1], *[MASK] * (slots - 1)]][None] * scale
    context, positions = torch.cat([states[tap] for tap in taps], -1), torch.arange(len(text) - 1 + slots)[None]
    return draft(position_ids=positions, noise_embedding=block, target_hidden=context)[0]


def z_lab_module(nested=None, **settings):
    nested = {"mask_token_id": MASK, "block_size": BLOCK, "target_layer_ids": [2, 0, 3]} | (nested or {})
    config = Qwen3Config(**BODY | settings, num_target_layers=LAYERS, dflash_config=nested)
    return makers("dflash.model").DFlashDraftModel(config)


# Each of the following writes a drafter, and returns a function. That takes a text with its root, a line of guesses
# after it, and the number of guesses of the block. It gives the logits of the next guess.


def z_lab(folder, target, nested=None, **settings):
    (draft := shaken(z_lab_module(nested, **settings))).save_pretrained(folder)
    scale, taps = (nested or {}).get("input_embedding_scale", 1), [at + 1 for at in draft.target_layer_ids]

    def logits(text, line, count):
        states = block_states(draft, target, text, count + 1, taps, scale=scale)
        return draft.compute_logits(states, target.lm_head)[1 + len(line)]

    return logits


def z_lab_old(folder, target):
    """Has its block size at the top, and the default taps."""
    config = Qwen3Config(**BODY, num_target_layers=LAYERS, block_size=BLOCK, dflash_config={"mask_token_id": MASK})
    (draft := shaken(makers("dflash.model").DFlashDraftModel(config))).save_pretrained(folder)
    taps = [at + 1 for at in draft.target_layer_ids]
    return lambda text, line, count: target.lm_head(block_states(draft, target, text, count + 1, taps))[1 + len(line)]


def specforge(folder, target, kind="vanilla", own=None):
    """`own` is a pair of embeddings and an output layer, to use in place of the target's."""
    nested = {"mask_token_id": MASK, "target_layer_ids": [0, 2], "markov_rank": 8, "markov_head_type": kind}
    nested |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
    sizes = BODY | {"num_target_layers": LAYERS, "block_size": BLOCK, "rope_parameters": copy.deepcopy(YARN)}
    config = Qwen3Config(**sizes, dflash_config=nested)
    (draft := shaken(makers("specforge.modeling.draft.dspark").DSparkDraftModel(config))).save_pretrained(folder)
    embeddings, head = own or (None, target.lm_head.weight)

    def logits(text, line, count):
        states = block_states(draft, target, text, count, [1, 3], embeddings)[None, : 1 + len(line)]
        before = torch.tensor([[text[-1], *line]])
        return draft.markov_head.apply_block_logits(states @ head.T, token_ids=before, hidden_states=states)[0, -1]

    return logits


def deepspec(folder, target):
    """No package of its makers is on PyPI. This is SpecForge's module with DeepSpec's config and tables."""
    logits = specforge(folder, target, own=(own := torch.randn(2, VOCAB, 64).unbind()))

    def flattened(settings):
        nested = {key: value for key, value in settings.pop("dflash_config").items() if key != "projector_type"}
        settings["rope_parameters"]["partial_rotary_factor"] = 0.25
        return settings | nested | {"architectures": ["Qwen3DSparkModel"]}

    rewrite(folder, flattened, **{"embed_tokens.weight": own[0].clone(), "lm_head.weight": own[1].clone()})
    return logits


def liquid(folder, target):
    """Nor is one of LiquidAI's. This is SpecForge's module, with rotary positions that pair neighbours."""
    logits, module = specforge(folder, target), makers("specforge.modeling.draft.dflash")
    rewrite(folder, lambda old: old | {"architectures": ["Lfm2DSparkDraftModel"], "rope_is_neox_style": False})

    def turn_neighbours(queries, keys, cosines, sines, *_, **__):
        angles = torch.complex(cosines, sines).chunk(2, -1)[0]
        pairs = (torch.view_as_complex(own.unflatten(-1, (-1, 2)).contiguous()) for own in (queries, keys))
        return [torch.view_as_real(own * angles[:, -own.shape[-2] :]).flatten(-2) for own in pairs]

    def patched(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, "apply_rotary_pos_emb", turn_neighbours)
            return logits(*arguments)

    return patched


def speculators(folder, target, kind="dflash", tokens=VOCAB, **settings):
    core, configs = makers(f"speculators.models.{kind}.core"), makers("speculators.config")
    model_class = core.DSparkDraftModel if kind == "dspark" else core.DFlashDraftModel
    is_shifted = settings.get("sample_from_anchor", kind == "dspark")
    method = makers("speculators.proposals.greedy").GreedyTokenProposalConfig(speculative_tokens=BLOCK - 1 + is_shifted)
    verifier = configs.VerifierConfig(name_or_path=str(folder.parent / "target"), architectures=["Qwen3ForCausalLM"])
    config = model_class.config_class(
        transformer_layer_config=Qwen3Config(**BODY, attn_implementation="eager"),
        speculators_config=configs.SpeculatorsConfig(
            algorithm=kind, proposal_methods=[method], default_proposal_method="greedy", verifier=verifier
        ),
        **{"draft_vocab_size": tokens, "block_size": BLOCK, "mask_token_id": MASK} | settings,
        aux_hidden_state_layer_ids=[0, 3],
    )
    draft = shaken(model_class(config))
    draft.embed_tokens.weight.data = target.get_input_embeddings().weight.data.clone()
    if tokens == VOCAB:
        draft.lm_head.weight.data = target.lm_head.weight.data.clone()
    else:
        draft.d2t.copy_(torch.randperm(VOCAB)[:tokens].sort().values - torch.arange(tokens))
    draft.save_pretrained(folder)

    def logits(text, line, count):
        """Its forward is for training: it gets room for one block, whose root is the only token that may have one."""
        draft.block_size, ids = count + 1 - is_shifted, torch.tensor([text + [0] * (BLOCK + 1)])
        states, may_have = target(ids, output_hidden_states=True).hidden_states, torch.zeros_like(ids)
        may_have[0, len(text) - 1] = 1
        taps = torch.cat([states[0], states[3]], -1)
        hidden, found, *_ = draft._backbone_forward(taps, ids, may_have, states[-1], ids * 0, max_anchors=1)
        slots = 2 - is_shifted + len(line)
        if kind == "dflash":
            return found[0, slots - 1]
        before = torch.tensor([[text[-1]] * (2 - is_shifted) + line])
        return (
            found[0, slots - 1]
            + draft.markov_head.block_bias(prev_token_ids=before, hidden_states=hidden[:, :slots])[0, -1]
        )

    return logits


def speculators_early(folder, target):
    """Lacks `sample_from_anchor`, and fills in, though the class is now shifted by default."""
    logits = speculators(folder, target, "dspark", markov_rank=8, sample_from_anchor=False)
    rewrite(folder, lambda old: {key: value for key, value in old.items() if key != "sample_from_anchor"})
    return logits


SCALED = {"input_embedding_scale": 3.0, "output_multiplier": 2.0, "final_logit_softcapping": 1.5}
PACKAGINGS = {
    "z-lab": z_lab,
    "z-lab, old": z_lab_old,
    "z-lab, sliding and scaled": lambda *given: z_lab(*given, SCALED, attention_bias=True, **SLIDING),
    "z-lab, sliding both ways": lambda *given: z_lab(*given, is_causal=False, **SLIDING),
    "SpecForge": specforge,
    "SpecForge, gated": lambda *given: specforge(*given, "gated"),
    "SpecForge, rnn": lambda *given: specforge(*given, "rnn"),
    "DeepSpec": deepspec,
    "LiquidAI": liquid,
    "speculators, DFlash": speculators,
    "speculators, DSpark": lambda *given: speculators(*given, "dspark", 16, markov_rank=8, markov_head_type="rnn"),
    "speculators, early DSpark": speculators_early,
}
