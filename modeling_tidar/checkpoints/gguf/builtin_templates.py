"""A file may hold the name of one of llama.cpp's chat templates in the place of a template. These are their texts."""

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# In Mistral's, `space` follows an opening mark and starts an answer, and `lead` comes before a mark.
_MISTRAL_V7 = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' %}{{ '[SYSTEM_PROMPT]' + space + message.content + '[/SYSTEM_PROMPT]' }}"
    "{% elif message.role == 'user' %}{{ '[INST]' + space + message.content + '[/INST]' }}"
    "{% elif message.role == 'assistant' %}{{ space + message.content + '</s>' }}"
    "{% else %}{{ raise_exception('This template has no role ' + message.role) }}{% endif %}"
    "{% endfor %}"
)
_EARLY_MISTRAL = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if loop.first or loop.previtem.role == 'assistant' %}{{ lead + '[INST]' + space }}{% endif %}"
    "{% if message.role == 'system' %}{{ message.content + '\\n\\n' }}"
    "{% elif message.role == 'user' %}{{ message.content + lead + '[/INST]' }}"
    "{% elif message.role == 'assistant' %}"
    "{{ space + (message.content | trim if trims else message.content) + '</s>' }}"
    "{% else %}{{ raise_exception('This template has no role ' + message.role) }}{% endif %}"
    "{% endfor %}"
)


def _with(template: str, **variables: str | bool) -> str:
    return "".join(f"{{% set {name} = {value!r} %}}" for name, value in variables.items()) + template


# The converter writes Mistral's names for a checkpoint in Mistral's own format.
BUILTIN_TEMPLATES = {
    "chatml": _CHATML,
    "mistral-v1": _with(_EARLY_MISTRAL, lead=" ", space=" ", trims=False),
    "mistral-v3": _with(_EARLY_MISTRAL, lead="", space=" ", trims=True),
    "mistral-v3-tekken": _with(_EARLY_MISTRAL, lead="", space="", trims=False),
    "mistral-v7": _with(_MISTRAL_V7, space=" "),
    "mistral-v7-tekken": _with(_MISTRAL_V7, space=""),
}
