"""Tries every causal LM that Transformers ships as a backbone, tiny and with random weights. Prints a table.

A backbone works if its logits, its AR loss and the logits of each generated token are the stock model's, also after
saving and loading, and a training step gives a block the logits that generation gives it. In bfloat16 it must get the
same verdict, and logits close to the stock model's. The exit status is 1 if any backbone is accepted and then wrong.
"""

import argparse
import contextlib
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import textwrap
import warnings
from collections import defaultdict
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.backbone.obstacles import UNKNOWN_LAYERS, other_layer_types
from modeling_tidar.drafting.plan import Plan
from modeling_tidar.drafting.tree import Guess, Tree
from modeling_tidar.model.blocks import hang_blocks
from modeling_tidar.model.scoring import run_rows
from modeling_tidar.runners.chain import plain_runner
from modeling_tidar.runners.compiled.preparation import CompiledRunners
from modeling_tidar.runners.probe import differ

VOCABULARY = 64
# Each size, and the names that it goes by. Windows are shorter than the text and longer than the model's own probe.
SIZES = {
    128: "max_position_embeddings n_positions max_seq_len",
    VOCABULARY: "vocab_size vocab_size_per_layer_input hidden_size n_embd d_model embedding_size "
    "word_embed_proj_dim emb_dim",
    48: "intermediate_size ffn_dim n_inner decoder_ffn_dim moe_intermediate_size ffn_hidden_size dff "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size",
    16: "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank kv_channels hidden_size_per_layer_input",
    20: "sliding_window attention_chunk_size window_size index_topk keep_window_size floor_scale",
    8: "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size linear_key_head_dim linear_value_head_dim "
    "linear_head_dim qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head n_heads "
    "decoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk",
    1: "n_group num_expert_group topk_group first_k_dense_replace",
}
# What some models need besides, to run at this size or to have the layers of their released checkpoints.
PARTICULAR: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
# The paper's model, and one with all parts of a drafter.
DRAFTERS: list[dict[str, Any]] = [{}, {"drafter_rank": 2, "previous_token_head": True}]
OPTIONS = {"max_new_tokens": 12, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def shrink(config: Any) -> Any:
    """Returns the settings that make `config` tiny."""
    given = config.to_dict()
    small: dict[str, Any] = {name: size for size, names in SIZES.items() for name in names.split() if name in given}
    small |= {name: 0 for name in ("pad_token_id", "bos_token_id", "num_kv_shared_layers") if given.get(name)}
    small |= {"is_decoder": True} if "is_decoder" in given else {}
    small |= {"head_dim": 8} if "qk_rope_head_dim" in given and "head_dim" in given else {}
    small |= {"qk_head_dim": 16} if "qk_head_dim" in given else {}
    small |= {"per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}}} if given.get("per_layer_config") else {}
    for name, value in given.items():
        if isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", None):
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            small[name] = (kinds * 4)[:4]
        elif name in config.sub_configs and value:
            small[name] = value | shrink(getattr(config, name))
    return small | PARTICULAR.get(config.model_type, {})


def tiny_model(kind: str) -> Any:
    config = AutoConfig.for_model(kind, **shrink(AutoConfig.for_model(kind)))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > 30e6:
            raise MemoryError("it stays large")
    stock = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    stock.generation_config = transformers.GenerationConfig(pad_token_id=0)
    with torch.no_grad():
        for weight in stock.parameters():
            # At their first values, some layers hardly act, and a fault in them would not show.
            weight += torch.randn_like(weight) * (0.1 if weight.is_floating_point() else 0)
    return stock


def faults(model: Any, stock: Any, ids: torch.Tensor, expected: Any) -> list[str]:
    """Returns the names of the results that are wrong."""
    output = model(input_ids=ids, labels=ids)
    output.loss.backward()
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        logits = stock(input_ids=ids).logits
        pairs = {"logits": (model(ids).logits, logits), "training logits": (output.logits, logits)}
        model.save_pretrained(folder)
        loaded = TiDARForCausalLM.from_pretrained(folder)
        pairs["reloaded loss"] = loaded(input_ids=ids, labels=ids).loss, output.loss
        tree = "linear" if model.parts.backbone.is_recurrent else "tree"
        for name, drafting, rows in (("tree", tree, 1), ("batch", "quadratic", 2), ("causal", "off", 1)):
            found = loaded.generate(ids.expand(rows, -1), drafting=drafting, prefix_cache=False, **OPTIONS).logits
            pairs[name] = torch.stack(found)[:, :1], torch.stack(expected.logits)
        layout, _ = hang_blocks(model.config, ids, None, None, training=False)
        block = model.parts.backbone.head()(
            run_rows(model.parts, model.parts.backbone.embed(ids), layout, ids)[1][0, -1]
        )
        *before, root = ids[0, : int(layout.anchors[0, -1]) + 1].tolist()
        runner = plain_runner(model.parts)
        (step,) = runner.run(Plan().add(runner.open(), Tree([Guess(root)], [-1], [0]), before))
        assert step.mask_logits is not None
        pairs["block"] = step.mask_logits[0], block
    return [name for name, pair in pairs.items() if differ(*pair) or not pair[0].isfinite().all()]


@torch.no_grad()
def fault_in_bfloat16(stock: Any, ids: torch.Tensor, is_refused: bool) -> str | None:
    try:
        model: Any = TiDARForCausalLM.from_backbone(stock, block_size=4, dtype="bfloat16")
    except ValueError as error:
        return None if is_refused else f"refused in bfloat16 alone: {error}"
    if is_refused:
        return "accepted in bfloat16 alone"
    # Near-ties flip, so the stock model reads our text. In a mixture of experts they flip the routing too.
    found = model.generate(ids, drafting="quadratic", **OPTIONS)
    expected = model.backbone(input_ids=found.sequences[:, :-1], use_cache=False).logits[0, ids.shape[1] - 1 :]
    far = [differ(*pair, 0.1) for pair in zip(torch.cat(found.logits), expected, strict=True)]
    return "logits in bfloat16" if sum(far) > len(far) / 2 else None


def runners_of(model: Any) -> str:
    """The compiled runner is checked without the compiler, which would take hours."""
    with contextlib.suppress(RuntimeError), torch.compiler.set_stance("force_eager"):
        CompiledRunners(model.parts)
        return "compiled, plain" if model.runtime.why_not_native() else "native, compiled, plain"
    plain = "plain, with chains" if model.parts.backbone.is_recurrent else "plain"
    return plain if model.runtime.why_not_native() else f"native, {plain}"


def reason_in(refusal: str) -> str:
    reason = refusal.partition("backbone: ")[2] or refusal
    return re.sub(r"its \w+_attention layers", "its indexed or compressed layers", re.split(r" \(|\. |\.$", reason)[0])


def try_backbone(kind: str) -> tuple[str, str]:
    """Returns a verdict and its cause."""
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("it takes over a minute"))
    signal.alarm(60)
    sys.stdout = sys.stderr  # Some models print, and the parent's standard output is for the table.
    torch.manual_seed(0)
    ids = torch.randint(3, VOCABULARY, (1, 10)).repeat(1, 3)
    verdict = "not tried: the stock model does not run at this size"
    try:
        stock = tiny_model(kind)
        expected = stock.generate(ids, **OPTIONS)
        verdict = "fails"
        for settings in DRAFTERS:
            try:
                model = TiDARForCausalLM.from_backbone(stock, block_size=4, **settings)
            except ValueError as error:
                if settings:
                    return "works with `drafter_rank=0`: plain", str(error)
                fault = fault_in_bfloat16(stock, ids, is_refused=True)
                return ("wrong", fault) if fault else (f"refused: {reason_in(str(error))}", str(error))
            if wrong := faults(model, stock, ids, expected):
                return "wrong", ", ".join(wrong)
        if fault := fault_in_bfloat16(stock, ids, is_refused=False):
            return "wrong", fault
        return f"works: {runners_of(model)}", ""
    except (Exception, SystemExit) as error:
        with contextlib.suppress(Exception):
            if verdict != "fails" and (kinds := other_layer_types(AutoConfig.for_model(kind).get_text_config())):
                return f"refused: {reason_in(UNKNOWN_LAYERS.format(kinds[0]))}", f"its config has {kinds} layers"
        return verdict, repr(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help="default: all")
    kinds = parser.parse_args().kinds or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    found = defaultdict(list)
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0)), maxtasksperchild=16) as pool:
        for kind, (verdict, cause) in zip(kinds, pool.imap(try_backbone, kinds), strict=True):
            print(f"{kind}: {verdict}. {textwrap.shorten(cause, 260)}", file=sys.stderr)
            found[verdict].append(kind)
    print(f"| transformers {transformers.__version__} | count | model types |\n| --- | --- | --- |")
    for verdict, own in sorted(found.items(), reverse=True):
        print(f"| {verdict} | {len(own)} | {', '.join(own)} |")
    sys.exit(bool(found.keys() & {"wrong", "fails"}))


if __name__ == "__main__":
    main()
