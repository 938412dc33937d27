"""Chat templates with the habits of well-known ones, and tokenizers in which tokens merge across a turn's edge."""

import functools

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

_CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
TEMPLATES = {
    # A start token, and a header that ends in two line breaks.
    "llama3": "<s>" + _TOOLS + "{% for m in messages %}<turn>{{ m.role }}<body>\n\n{{ m.content }}"
    "{% if 'tool_calls' in m and m.tool_calls | length != 1 %}{{ raise_exception('One call.') }}{% endif %}"
    + _CALLS
    + "<eot>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant<body>\n\n{% endif %}",
    # Only the newest answer has a place for thoughts.
    "qwen3": _TOOLS + "{% for m in messages %}<turn>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n{% endif %}{{ m.content }}" + _CALLS + "<eot>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}",
    # The system prompt joins the first question. A line break follows each turn.
    "gemma3": "<s>{% for m in messages if m.role != 'system' %}<turn>{{ 'model' if m.role == 'assistant' else 'user' }}"
    "\n{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content | trim }}<eot>\n{% endfor %}{% if add_generation_prompt %}<turn>model\n{% endif %}",
    # A finished chat ends with a second stop token.
    "phi3": "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content + '<eot>' }}\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% else %}</s>{% endif %}",
    # No generation prompt. The system prompt goes into the last message, if that is a question.
    "mistral": "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<turn>"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}{{ m.content }}<body>"
    "{% else %}{{ ' ' + m.content }}</s>{% endif %}{% endfor %}",
    # The generation prompt is always there.
    "cohere": "<s>{% for m in messages %}<turn>{{ m.role }}<body>{{ m.content }}<eot>{% endfor %}<turn>assistant<body>",
    # The generation prompt opens a thought, which no finished chat shows. A call has None as content, and text as
    # arguments.
    "r1": "<s>{% for m in messages %}{% if m.role != 'assistant' %}<turn>{{ m.content }}{% elif m.content is none %}"
    "<body><call>{{ m.tool_calls[0].function.name + m.tool_calls[0].function.arguments }}</s>"
    "{% else %}<body>{{ m.content.split('</think>')[-1] }}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<body><think>\n{% endif %}",
}
# What a model of each kind writes for an answer.
WRITTEN = {
    **dict.fromkeys(("llama3", "gemma3", "phi3", "cohere"), "{}<eot>"),
    "qwen3": "<think>\n\n</think>\n\n{}<eot>",
    "mistral": " {}</s>",
    "r1": "{}</s>",
}
WORDS = ["a", "pear", "the oak", "4", "2024-03-05", "1.50", "NA", "007", "é", "<b>", '"so"', "x,y;z", "a\tb", "a\n\nb"]


@functools.cache
def _backend(adds_a_space):
    backend = Tokenizer(models.BPE())
    if adds_a_space:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder, alphabet = decoders.Replace("▁", " "), [*map(chr, range(9, 127)), "é"]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    special = ["<s>", "</s>", "<eot>", "<turn>", "<body>", "<call>"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*WORDS, "\n\npear", "\n4", "assistant", "user"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return backend.to_str()


def chat_tokenizer(family, adds_a_space=False):
    """Like SentencePiece, one that `adds_a_space` puts it before any text. The token <eot> has the id 2."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_backend(adds_a_space)),
        bos_token="<s>",
        eos_token="</s>",
        # Transformers' Jinja drops a line break after a tag.
        chat_template=family and TEMPLATES[family].replace("%}\n", "%}{{ '\\n' }}"),
    )
