"""Tiny stock models, and text on which a drafter is sometimes right and sometimes wrong."""

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Cache,
    DataCollatorForSeq2Seq,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

from modeling_tidar import TiDARForCausalLM

VOCAB = 24
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "mistral": {"sliding_window": 6},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"logits_scaling": 0.5, "embedding_multiplier": 3.0},
    "cohere": {"logit_scale": 2.0},
    "phi": {},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 4, "sliding_window": None},
}


# Whether Transformers is new enough for recurrent backbones.
ROLLS_BACK = hasattr(Cache, "get_recurrent_states_to_keep") and hasattr(Cache, "get_conv_state")


def stock_model(family="llama", attention="sdpa", **settings):
    sizes = {"vocab_size": VOCAB, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 160, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    if family != "gpt2":
        sizes |= {"intermediate_size": 96}
    if family not in ("gpt2", "gpt_neox"):
        sizes |= {"num_key_value_heads": 1, "head_dim": 32}
    config = AutoConfig.for_model(family, **sizes | FAMILIES.get(family, {}) | settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def convert(family="llama", attention="sdpa", **settings):
    """Returns a model whose drafter does something, though it is untrained."""
    model = TiDARForCausalLM.from_backbone(stock_model(family, attention), **{"block_size": 4} | settings)
    with torch.no_grad():
        for weight in model.drafter.parameters():
            weight.normal_(std=0.05)
    return model


@torch.no_grad()
def counter(**settings):
    """Returns a model whose weights are set so that it surely counts, and its previous-token head surely guesses so.

    After 23 comes 1, and 0 never comes.
    """
    model, table = convert(previous_token_head=True, **settings), torch.eye(VOCAB, 64)
    model.get_input_embeddings().weight.copy_(table)
    model.get_output_embeddings().weight.zero_().index_add_(0, torch.arange(VOCAB) % (VOCAB - 1) + 1, table)
    head = model.drafter.head
    head.mix.zero_()[:64, -64:] = torch.eye(64)  # It passes on the previous token's embedding, four times as large.
    head.out.zero_()[:, :64] = 4 * torch.eye(64)
    return model


def counting(first, length):
    """Returns a row of what `counter` writes."""
    return (torch.arange(length)[None] + first - 1) % (VOCAB - 1) + 1


def noise(rows, length):
    return torch.randint(1, VOCAB, (rows, length))


def text(rows, length):
    """Counts upwards, but jumps after each multiple of 5, by an amount that depends on the token three places back."""
    ids = noise(rows, length)
    for i in range(3, length):
        ids[:, i] = (ids[:, i - 1] + torch.where(ids[:, i - 1] % 5 == 0, ids[:, i - 3] * 7, 0)) % (VOCAB - 1) + 1
        ids[:, i] = torch.where(torch.rand(rows) < 0.1, noise(rows, 1)[:, 0], ids[:, i])
    return ids


def forcing(ids):
    """Returns the options that make `generate` go on as the rows of `ids` do. Its `logits` are still the model's."""

    def force(written, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, ids[:, written.shape[1], None], 0.0)

    return {"logits_processor": [force]}


def fit(model, batches, steps, rate=5e-3):
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], rate)
    model.train()
    for _ in range(steps):
        ids = batches()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def train_guesser(family):
    """Llama gets a low-rank update and the previous-token head, Qwen2 the update, and Qwen3 a head with a reach."""
    torch.manual_seed(0)
    settings = {"drafter_rank": 4 * (family in ("llama", "qwen2")), "previous_token_head": family == "llama"}
    settings |= {"previous_token_head": True, "head_reach": 2} if family == "qwen3" else {}
    model = TiDARForCausalLM.from_backbone(stock_model(family), block_size=4, **settings)
    rows = text(256, 32)
    return fit(model, lambda: rows[torch.randint(256, (8,))], 120 if family in ("llama", "gpt2") else 50)


def left_padded(prompts):
    width = max(map(len, prompts))
    ids = torch.stack([torch.nn.functional.pad(prompt, (width - len(prompt), 0)) for prompt in prompts])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def make_tokenizer(padding_side="right"):
    """Each of the letters a to t is a token, and each other word is "?". Words are split at spaces."""
    words = ["<pad>", "<end>", "?", ":", *"abcdefghijklmnopqrst"]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}: {{ m.content }} <end> {% endfor %}{% if add_generation_prompt %}: {% endif %}"
    special = {"pad_token": "<pad>", "eos_token": "<end>", "padding_side": padding_side, "chat_template": template}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def rows(lengths=(5, 17, 9, 12, 3, 20, 8, 11)):
    return [dict.fromkeys(("input_ids", "labels"), text(1, length)[0].tolist()) for length in lengths]


def trainer(model, folder, data, collator=None, **arguments):
    defaults = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "use_cpu": True, "disable_tqdm": True}
    args = TrainingArguments(folder, **defaults | {"save_strategy": "no"} | arguments)
    collator = collator or DataCollatorForSeq2Seq(make_tokenizer())
    return Trainer(model, args, data_collator=collator, train_dataset=data, eval_dataset=data)
