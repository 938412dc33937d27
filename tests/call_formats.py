"""A chat template for each way in which models write their calls, with the habits of the well-known ones."""

import re

_TOOLS = "{% if tools and not hides_tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}REASONING{{ m.content }}"
    "{% if m.tool_calls %}BEFORE{% for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}"
    "AFTER{% endif %}{% else %}{{ m.content }}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nPROMPT{% endif %}"
)
_THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
_EACH = "{% for key, value in f.arguments.items() %}"
_BARE = "{{ value if value is string else value | tojson }}"
_COMMA = "{{ '' if loop.last else ', ' }}"
_QUOTED_BY_A_TAG = (
    """{% macro spell(value) %}{% if value is string %}<|"|>{{ value }}<|"|>{% elif value is mapping %}{{ '{' }}"""
    "{% for key, item in value | dictsort %}{{ key }}:{{ spell(item) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif value is sequence %}[{% for item in value %}{{ spell(item) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
)
_CHANNELS = (
    "{% for m in messages %}{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% if m.thinking and m.content and m.tool_calls %}{{ raise_exception('Not both.') }}{% endif %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}{{ eos_token }}"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}{{ eos_token }}{% endif %}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_NEEDS_DESCRIPTIONS = "{% for tool in tools or [] %}{% set _ = '// ' + tool.function.description %}{% endfor %}"
_STRICT_TURNS = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 is even) or not m.content %}{{ raise_exception('Take turns.') }}"
    "{% endif %}{% endfor %}"
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('Too late.') }}{% endfor %}"
    "{% for m in messages %}{% for call in m.tool_calls or [] if call.id | length != 9 %}"
    "{{ raise_exception('Ids have nine characters.') }}{% endfor %}{% endfor %}"
)


def _template(call, before="", after="", reasoning=_THINK, prompt=""):
    parts = {"BEFORE": before, "AFTER": after, "REASONING": reasoning, "PROMPT": prompt, "CALL": call}
    return _TOOLS + re.sub("|".join(parts), lambda name: parts[name[0]], _TURNS)


_TEMPLATES = {
    # As Hermes and Qwen3.
    "json": _template("{{ '' if loop.first else '\\n' }}<tool_call>\n" + _OBJECT + "}\n</tool_call>"),
    # As Mistral NeMo, which also demands much of a history.
    "json list": _STRICT_TURNS
    + _template(_OBJECT + ', "id": "{{ call.id }}"}' + _COMMA, "[TOOL_CALLS][", "]", reasoning=""),
    # As Llama 3: no mark, one call, and no text beside it.
    "bare json": _template(
        "{% if not loop.first %}{{ raise_exception('One call.') }}{% endif %}"
        + _OBJECT.replace('"arguments"', '"parameters"')
        + "}",
        reasoning="",
    ).replace("{{ m.content }}{% if m.tool", "{{ '' if m.tool_calls else m.content }}{% if m.tool"),
    # As DeepSeek and Kimi. The arguments must be a text.
    "name and json": _template(
        "<|call▁begin|>{{ f.name }}:{{ loop.index0 }}<|sep|>{{ '' + f.arguments }}<▁end▁>",
        "<|calls|>",
        "<|calls_end|>",
    ),
    # As gpt-oss.
    "channels": _NEEDS_DESCRIPTIONS + _TOOLS + _CHANNELS,
    # As Qwen3.5, whose prompt opens the reasoning.
    "xml": _template(
        "<tool_call>\n<function={{ f.name }}>\n" + _EACH + "<parameter={{ key }}>\n"
        "{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>{{ '' if loop.last else '\\n' }}",
        reasoning="<think>\n{{ m.reasoning_content }}\n</think>\n\n",
        prompt="<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}",
    ),
    # As GLM.
    "tagged keys": _template(
        "<tool_call>{{ f.name }}" + _EACH + "<arg_key>{{ key }}</arg_key><arg_value>" + _BARE + "</arg_value>"
        "{% endfor %}</tool_call>"
    ),
    # As DeepSeek V4, which says whether a value is a string.
    "typed xml": _template(
        '<invoke name="{{ f.name }}">\n' + _EACH + '<arg name="{{ key }}" string="{{ value is string | tojson }}">'
        + _BARE
        + "</arg>\n{% endfor %}</invoke>\n",
        "<|calls|>\n",
        "<|calls_end|>",
    ),
    # As MiniCPM, with Python's spelling of all but strings.
    "xml with cdata": _template(
        '<function name="{{ f.name }}">' + _EACH + '<param name="{{ key }}">'
        "{{ '<![CDATA[' + value + ']]>' if value is string and '<' in value else value }}</param>"
        "{% endfor %}</function>"
    ),
    # As LFM2.
    "python": _template(
        "{{ f.name }}(" + _EACH + "{{ key }}={{ '%r' | format(value) }}" + _COMMA + "{% endfor %})" + _COMMA,
        "<|tool_call_start|>[",
        "]<|tool_call_end|>",
    ),
    # As Gemma 4.
    "quoted by a tag": _QUOTED_BY_A_TAG
    + _template("<|tool_call>call:{{ f.name }}{{ spell(f.arguments) }}<tool_call|>"),
}  # fmt: skip
# Transformers' Jinja drops a line break after a tag.
TEMPLATES = {name: text.replace("%}\n", "%}{{ '\\n' }}") for name, text in _TEMPLATES.items()}
# Its arguments end with their own key, which no syntax here describes.
UNREADABLE = _template("<call {{ f.name }}>" + _EACH + "<{{ key }}>{{ value }}</{{ key }}>{% endfor %}</call>")
