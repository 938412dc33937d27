"""A server whose tiny model says what a script tells it to, as far as any grammar lets it."""

import contextlib
import re

import pytest
import torch
from served import serving
from tiny import stock_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from modeling_tidar.chat import sampling
from modeling_tidar.chat.sampling import sampler_for

END = "<|end_of_answer|>"
CHATML = (
    "{% if tools %}<|im_start|>system\nCall with <tool_call>: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ mood }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
_TAGS = r"<\|[\w\"]+\|?>|<\w+\|>|</?(?:think|tool_call|arg_key|arg_value)>|\[/?[A-Z_]{4,}\]"


def byte_tokenizer(template):
    """Has a token for each byte, and one for each tag in the chat template."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tags = sorted({*re.findall(_TAGS, template), *["<|constrain|>"] * ("<|channel|>" in template)})
    backend.add_special_tokens([END, *(tag for tag in tags if "|" in tag or "[" in tag)])
    backend.add_tokens([tag for tag in tags if "|" not in tag and "[" not in tag])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, bos_token=END, chat_template=template)


@contextlib.contextmanager
def scripted(folder, template=CHATML, *flags):
    """Gives a `Served`. Its `script` takes a prompt's text and returns the answer's, and `prompts` lists those."""
    (tokenizer := byte_tokenizer(template)).save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192, "num_hidden_layers": 1}
    stock_model(**sizes, eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)

    def following_the_script(model, prompt, config, generator, first, **more):
        served.prompts.append(tokenizer.decode(prompt))
        wanted = tokenizer.encode(served.script(served.prompts[-1]) + END)

        def favour(ids, scores):
            place = min(ids.shape[1] - len(prompt), len(wanted) - 1)
            return scores + 1000 * (torch.arange(scores.shape[1]) == wanted[place])

        return sampler_for(model, prompt, config, generator, [favour, *first], **more)

    with pytest.MonkeyPatch.context() as patch, serving(folder, "--drafter", "none", *flags) as served:
        patch.setattr(sampling, "sampler_for", following_the_script)
        served.prompts, served.script, served.tokenizer = [], lambda _: "Hello.", tokenizer
        yield served
