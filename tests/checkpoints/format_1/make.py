"""Wrote the files in this folder, under commit c3d45d9, whose format version is 1. Tests import its settings.

    torchrun --nproc-per-node 2 make.py && python make.py  # With that commit and `tests/` on PYTHONPATH.

The copies of the code and Trainer's arguments, which that commit also saves, are left out.
"""

import copy
import json
import os
import shutil
import tempfile
from pathlib import Path

import torch
from processes import choose_fsdp_on_a_cpu
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from modeling_tidar import TiDARForCausalLM

HERE = Path(__file__).parent
IDS = [3, 9, 4, 1, 7, 7, 2, 8, 5, 6, 1, 2]
FSDP_RUNS = {"run-fsdp": "FULL_STATE_DICT", "run-fsdp-sharded": "SHARDED_STATE_DICT"}


def build(family):
    """Twelve or more updates, so that positions have two digits. OPT lists key and value before query."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 10, "hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 8} if family == "llama" else {"ffn_dim": 8, "word_embed_proj_dim": 8, "dropout": 0.0}
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, max_position_embeddings=32))
    model = TiDARForCausalLM.from_backbone(stock, block_size=4, freeze_backbone=True, drafter_rank=2)
    for weight in model.parameters():
        weight.data.normal_(std=0.5)
    return model


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    settings = {"r": 2, "target_modules": ["down_proj"], "modules_to_save": ["drafter"], "init_lora_weights": False}
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings))


def train(model, folder, resume=None, fsdp=None):
    """Takes four steps of AdamW on one row, and saves after the second."""
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.02, "optim": "adamw_torch", "use_cpu": True}
    settings |= {"fsdp": True, "fsdp_config": {"state_dict_type": fsdp}} if fsdp else {}
    args = TrainingArguments(folder, per_device_train_batch_size=1, disable_tqdm=True, **settings)
    trainer = Trainer(model, args, train_dataset=[{"input_ids": IDS, "labels": IDS}] * 8)
    trainer.train(resume and str(resume))
    return model


def loss_of(model):
    ids = torch.tensor([IDS])
    return model.eval()(input_ids=ids, labels=ids).diffusion_loss.item()


def record_run(model, name, fsdp=None):
    scratch = Path(tempfile.gettempdir()) / f"format-1-{name}"
    loss = loss_of(train(model, scratch, fsdp=fsdp))
    if os.environ.get("RANK", "0") == "0":
        shutil.copytree(scratch / "checkpoint-2", HERE / name, dirs_exist_ok=True)
    return loss


def main():
    if "RANK" in os.environ:
        choose_fsdp_on_a_cpu()
        for name, kind in FSDP_RUNS.items():
            record_run(build("llama"), name, kind)
        return
    losses = {}
    for family in ("llama", "opt"):
        model = build(family)
        model.save_pretrained(HERE / family, max_shard_size="6KB" if family == "llama" else "1GB")
        losses[family] = loss_of(model)
    model = build("llama")
    for name in ("drafter", "drafter-int8"):
        model.save_drafter(HERE / name, int8=name.endswith("int8"))
        losses[name] = loss_of(TiDARForCausalLM.from_backbone(model.backbone, drafter=HERE / name))
    losses["run"] = record_run(copy.deepcopy(model), "run")
    losses["run-lora"] = record_run(with_lora(copy.deepcopy(model)), "run-lora")
    adapted = with_lora(model)
    for weight in adapted.parameters():
        weight.data += torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained(HERE / "adapter")
    losses["adapter"] = loss_of(adapted)
    (HERE / "losses.json").write_text(json.dumps(losses, indent=2) + "\n")
    for pattern in ("*/*.py", "*/README.md", "*/training_args.bin"):
        for path in HERE.glob(pattern):
            path.unlink()


if __name__ == "__main__":
    main()
