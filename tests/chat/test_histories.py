"""Any history that the APIs allow becomes a prompt with all of it, whatever the chat template demands."""

import os
import random
import re
from pathlib import Path

import pytest
from call_formats import TEMPLATES
from scripted import byte_tokenizer

from modeling_tidar.chat.format import ChatFormat

TOOLS = [
    {"type": "function", "function": {"name": "bare_tool"}},
    {"type": "function", "function": {"name": "other_tool", "parameters": {"properties": {"key": {}}}}},
]


class History:
    """Random messages. Each text in them is one of `words`."""

    def __init__(self, draw):
        self._draw, self.words, self.turns = draw, [], []
        for _ in range(draw.randint(0, 5)):
            self._add(draw.choice(["system", "developer", "user", "user", "assistant", "calls", "calls"]))
        self._add(draw.choice(["user", "calls"]))

    def _word(self):
        self.words.append(f"Word{len(self.words)}w")
        return self.words[-1]

    def _add(self, kind):
        draw = self._draw
        turn = {"role": "assistant" if kind == "calls" else kind}
        turn["content"] = "" if turn["role"] == "assistant" and draw.random() < 0.4 else self._word()
        if turn["role"] == "assistant" and draw.random() < 0.5:
            turn["reasoning_content"] = "Hm."
        self.turns.append(turn)
        if kind == "calls":
            ids = [f"toolu_{len(self.turns)}-{index}" for index in range(draw.randint(1, 2))]
            functions = [{"name": "other_tool", "arguments": {"key": self._word()}} for _ in ids]
            turn["tool_calls"] = [
                {"id": one, "type": "function", "function": function}
                for one, function in zip(ids, functions, strict=True)
            ]
            self.turns += [{"role": "tool", "tool_call_id": one, "content": self._word()} for one in reversed(ids)]


def format_of(source):
    tokenizer = byte_tokenizer(source)
    return ChatFormat(tokenizer, [tokenizer.eos_token_id])


def prompt_of(chat, turns, tools=TOOLS):
    return chat.template.render_unescaped(*chat.conversations.fitted(chat.template, turns, tools), opens=True)


def check_histories(chat, count):
    draw = random.Random(0)
    for _ in range(count):
        history = History(draw)
        prompt = prompt_of(chat, history.turns)
        assert not [word for word in [*history.words, "bare_tool"] if word not in prompt], history.turns


@pytest.mark.parametrize("kind", TEMPLATES)
def test_nothing_is_refused_or_dropped(kind):
    check_histories(format_of(TEMPLATES[kind]), 60)


def loop(content="", after=(), count=1):
    calls = [
        {"id": f"call_{index}", "type": "function", "function": {"name": "other_tool", "arguments": {"key": index}}}
        for index in range(count)
    ]
    answer = {"role": "assistant", "content": content, "reasoning_content": "Hm.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"Of {call['id']}."} for call in calls[::-1]]
    return [{"role": "user", "content": "Go."}, answer, *results, *after]


def test_a_history_that_the_template_takes_is_left_as_it_is():
    chat, turns = format_of(TEMPLATES["json"]), loop("I look.", [{"role": "user", "content": "More."}], count=2)
    in_order = [*turns[:2], turns[3], turns[2], turns[4]]  # The results came in the other order than their calls.
    for given in (in_order, turns):
        assert prompt_of(chat, given) == chat.template.render_unescaped(in_order, TOOLS, opens=True)


CUTTING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.reasoning_content and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize(
    ("answer", "after", "expected"),
    [
        ("Cut at </think> here.", ["Why?"], "assistant\nCut at </think> here.<|im_end|>"),
        ("<think>Hm.</think>Cut at </think> here.", ["Why?"], "assistant\nCut at </think> here.<|im_end|>"),
        ("<think>Hm.</think>So", [], "assistant\n<think>Hm.</think>So"),
    ],
)
def test_an_answer_is_not_cut_at_a_mark_of_reasoning(answer, after, expected):
    chat = format_of(CUTTING)
    turns = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": answer}]
    turns += [{"role": "user", "content": text} for text in after]
    ids = chat.template.prompt(*chat.conversations.fitted(chat.template, turns, None))
    assert expected in chat.template.tokenizer.decode(ids)


def test_text_beside_a_call_does_not_end_the_turn_where_a_template_shows_it_last():
    chat = format_of(
        "{{ tools | tojson }}{% for m in messages if m.role != 'tool' %}<|turn>{{ m.role }}"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>"
        "{% for r in messages if r.tool_call_id == call.id %}({{ r.content }}){% endfor %}{% endfor %}"
        "{% if m.content %}{{ m.content }}<turn|>{% endif %}{% endfor %}"
    )
    prompt = prompt_of(chat, loop("I look."))
    assert "<think>Hm.\n\nI look.</think><tool_call>" in prompt and prompt.endswith("(Of call_0.)")


@pytest.mark.parametrize("switch", ["enable_thinking is false", "thinking is false", "thinking_budget == 0"])
def test_reasoning_is_switched_off_by_any_usual_name(switch):
    chat = format_of(CUTTING + f"{{% if {switch} %}}Off.{{% endif %}}")
    for effort in ("none", "low", None):
        template = chat.template.having(**chat.conversations.variables_for(effort))
        assert template.text_to_measure([{"role": "user", "content": "a"}], None).endswith("Off.") == (effort == "none")


def test_an_answer_that_spells_marks_which_the_template_forbids_stays_text():
    spelled = "<|channel|>final<|message|>"
    guard = f"{{% for m in messages if '{spelled}' in m.content %}}{{{{ raise_exception('No marks.') }}}}{{% endfor %}}"
    chat = format_of(guard + TEMPLATES["channels"])
    tokenizer, prompts = chat.template.tokenizer, []
    for answer in (spelled, "plain"):
        turns = [
            {"role": role, "content": text} for role, text in (("user", "a"), ("assistant", answer), ("user", "b"))
        ]
        fitted = chat.conversations.fitted(chat.template, turns, None)
        assert chat.template.text_to_measure(*fitted)
        prompts.append(chat.template.prompt(*fitted))
    assert tokenizer.decode(prompts[0]) == tokenizer.decode(prompts[1]).replace("plain", spelled)
    channel = tokenizer.convert_tokens_to_ids("<|channel|>")
    assert prompts[0].count(channel) == prompts[1].count(channel)


def test_calls_stay_calls_with_their_own_results_where_a_template_takes_less():
    prompt = prompt_of(format_of(TEMPLATES["channels"]), loop("I look.", count=2))
    order = r'final<\|message\|>I look.*analysis<\|message\|>Hm.*"key": 0.*tool<\|message\|>Of call_0.*"key": 1.*call_1'
    assert re.search(order, prompt, re.DOTALL)
    prompt = prompt_of(format_of(TEMPLATES["json list"]), loop(after=[{"role": "user", "content": "Stop."}]))
    assert re.search(r'"id": "\w{9}".*tool\nOf call_0.\n\nStop.', prompt, re.DOTALL)


@pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="needs llama.cpp's source")
def test_no_real_template_refuses_or_drops_anything():
    failed, count = {}, 0
    for path in sorted(Path(os.environ["LLAMA_CPP_SOURCE"], "models/templates").glob("*.jinja")):
        chat = format_of(path.read_text(encoding="utf-8"))
        try:
            chat.template.render_unescaped([{"role": "user", "content": "a"}], None, opens=True)
        except ValueError:
            if not chat.syntax.calls or "tool_calls" not in chat.template.tokenizer.chat_template:
                continue  # It is for speech, or needs a variable that no client sends.
        try:
            check_histories(chat, 25)
            count += 1
        except (AssertionError, ValueError) as error:
            failed[path.stem] = str(error)[:700]
    print(count, *failed.items(), sep="\n\n")
    assert not failed and count >= 60
