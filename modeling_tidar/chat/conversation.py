"""Puts a chat with tools into a form that a model's chat template takes, and of which it leaves nothing out."""

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..data.chats import Turn
from ..data.parts import image_mark, image_numbers, with_images_replaced, with_texts_changed
from ..data.rendering import MARK, Template, is_continued
from .known import GRANITE, HERMES
from .probe import CONTENT, NAMES, QUESTION, THOUGHT, USER, Probe, answer_with, result_with, tool_named
from .syntax import Syntax

logger = logging.getLogger(__name__)
Tools = list[Any] | None
_EXAMPLE = {"name": "the_name", "arguments": {"parameter": "value"}}
_BEFORE_A_GREETING: Turn = {"role": "user", "content": "Hello."}
_MOVED_IMAGE = "(The image follows.)"
_BEFORE_MOVED_IMAGES = "Let me see it."
# The efforts of reasoning, from the least. A template that takes one knows the middle three, and any that it names.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# How templates switch reasoning off, if not by `enable_thinking`.
NO_REASONING = {"thinking": False, "thinking_budget": 0}


@dataclass(frozen=True)
class Abilities:
    """What a chat template takes and shows. Without any, it still takes a user and an assistant who speak in turn."""

    system: bool = False
    later_system: bool = False
    developer: bool = False
    greeting: bool = False
    empty_answer: bool = False
    user_twice: bool = False
    assistant_twice: bool = False
    tools: bool = False
    tools_without_details: bool = False
    calls: bool = False
    several_calls: bool = False
    text_beside_calls: bool = False
    any_id: bool = False
    results: bool = False
    user_after_result: bool = False
    images_in_results: bool = False
    # Not an ability: Gemma 4 shows the text beside calls after their results, and then ends the model's turn.
    text_ends_turn: bool = False


def _abilities_of(probe: Probe) -> Abilities:
    shows, tools = probe.shows, probe.tools
    system, developer, user = ({"role": role, "content": MARK} for role in ("system", "developer", "user"))
    first = {"role": "system", "content": "a"}
    answer, call, result = answer_with(CONTENT), answer_with("", {}), result_with("a")
    renamed = call | {"tool_calls": [call["tool_calls"][0] | {"id": "call_1"}]}
    greeted = probe.prompt([answer_with(MARK), USER], tools)
    with_text = probe.prompt([USER, answer_with(CONTENT, {}), result_with(MARK)], tools)
    return Abilities(
        text_ends_turn=CONTENT in with_text.partition(MARK)[2]
        and shows([USER, answer_with("", {}, reasoning=MARK), result], tools),
        system=shows([system, USER]),
        later_system=shows([USER, answer, USER, system]) and shows([first, system, USER]),
        developer="developer" in probe.source and shows([first, USER, answer, developer, USER]),
        greeting=MARK in greeted and greeted != probe.prompt([user, USER], tools),  # Or it takes it for the user's.
        empty_answer=shows([USER, answer_with(""), user]),
        user_twice=shows([USER, user], None, QUESTION, MARK),
        assistant_twice=shows([USER, answer, answer_with(MARK), USER], None, CONTENT, MARK),
        tools=shows([USER], [tool_named(MARK)]),
        tools_without_details=shows([USER], [{"type": "function", "function": {"name": MARK}}]),
        calls=probe.shows_calls,
        several_calls=shows([USER, answer_with("", {}, {MARK: 1}), result, result_with("a", 1)], tools),
        text_beside_calls=shows(
            [USER, answer_with(CONTENT, {MARK: 1}, reasoning=THOUGHT), result, answer_with("a"), USER],
            *(tools, CONTENT, MARK),
        ),
        any_id=shows([USER, renamed, result | {"tool_call_id": "call_1"}], tools, QUESTION, NAMES[0]),
        results=shows([USER, call if probe.shows_calls else answer, result_with(MARK)], tools),
        user_after_result=shows([USER, call if probe.shows_calls else answer, result, user], tools),
    )


def _joined(first: Turn, second: Turn) -> Turn:
    """Returns one message for two of the same role."""
    texts = {
        name: "\n\n".join(filter(None, [first.get(name), second.get(name)]))
        for name in ("content", "reasoning_content")
        if name in first or name in second
    }
    return second | first | texts


def _without_repeats(turns: list[Turn], role: str) -> list[Turn]:
    """Joins the messages of a role that follow each other, unless calls stand between their texts."""
    result: list[Turn] = []
    for turn in turns:
        if result and result[-1]["role"] == turn["role"] == role and "tool_calls" not in result[-1]:
            result[-1] = _joined(result[-1], turn)
        else:
            result.append(turn)
    return result


def _from_the_user(turns: list[Turn], role: str, start: int = 0, form: str = "{}") -> list[Turn]:
    """Makes the messages of a role from index `start` on the user's, each joined with any of the user's beside it."""
    result, may_join = list(turns[:start]), False
    for turn in turns[start:]:
        is_moved = turn["role"] == role
        turn = {"role": "user", "content": form.format(turn["content"])} if is_moved else turn
        if (is_moved or may_join) and result and result[-1]["role"] == turn["role"] == "user":
            result[-1] = _joined(result[-1], turn)
        else:
            result.append(turn)
        may_join = is_moved
    return result


def _with_user_in_results(turns: list[Turn]) -> list[Turn]:
    """Adds what the user says right after a tool's result to that result."""
    result: list[Turn] = []
    for turn in turns:
        if result and result[-1]["role"] == "tool" and turn["role"] == "user":
            result[-1] = _joined(result[-1], {"content": turn["content"]})
        else:
            result.append(turn)
    return result


def _with_system_text(turns: list[Turn], text: str) -> list[Turn]:
    if turns[0]["role"] in ("system", "developer"):
        return [_joined(turns[0], {"content": text}), *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def _with_ids(turns: list[Turn], any_id: bool) -> list[Turn]:
    """Gives each call an id that the template takes, and each result the id and the name of its call."""

    def fitting(given: str) -> str:
        is_taken = any_id or re.fullmatch("[A-Za-z0-9]{9}", given)
        return given if is_taken else hashlib.sha256(given.encode()).hexdigest()[:9]

    result, unanswered = list[Turn](), dict[str, str]()
    for index, turn in enumerate(turns):
        if "tool_calls" in turn:
            calls = [
                call | {"id": fitting(call.get("id") or f"call_{index}_{number}")}
                for number, call in enumerate(turn["tool_calls"])
            ]
            turn = turn | {"tool_calls": calls}
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
        elif turn["role"] == "tool":
            call_id = fitting(turn.get("tool_call_id") or next(iter(unanswered), f"call_{index}"))
            name = {"name": unanswered.pop(call_id)} if call_id in unanswered else {}
            turn = name | turn | {"tool_call_id": call_id}
        result.append(turn)
    return result


def _results_in_order(turns: list[Turn]) -> Iterator[Turn]:
    """Puts results in the order of their calls. Most templates show no id by which the model could match them."""
    places: dict[str, int] = {}
    for are_results, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            yield from sorted(run, key=lambda turn: places.get(turn["tool_call_id"], len(places)))
            continue
        for turn in run:
            places = {call["id"]: index for index, call in enumerate(turn.get("tool_calls", ()))}
            yield turn


def _images_after_results(turns: list[Turn], needs_answer_between: bool) -> Iterator[Turn]:
    """Moves the images of tools' results to a message from the user after them."""
    for are_results, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        if not are_results:
            yield from run
            continue
        results = list(run)
        for result in results:
            yield result | {"content": with_images_replaced(result["content"], _MOVED_IMAGE)}
        if numbers := image_numbers(results):
            if needs_answer_between:
                yield answer_with(_BEFORE_MOVED_IMAGES)
            yield {"role": "user", "content": "".join(map(image_mark, numbers))}


def _last_texts_as_reasoning(turns: list[Turn]) -> list[Turn]:
    """Makes the text beside each call since the user's last message a part of the reasoning before that call."""
    start = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    result = turns[:start]
    for turn in turns[start:]:
        if "tool_calls" in turn and turn["content"]:
            turn = _joined(turn | {"content": ""}, {"reasoning_content": turn["content"]})
        result.append(turn)
    return result


def _one_call_at_a_time(turns: list[Turn]) -> Iterator[Turn]:
    """Gives each call a message of its own, with its result after it."""
    index = 0
    while index < len(turns):
        turn = turns[index]
        index += 1
        if len(turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results: dict[str, list[Turn]] = {}
        while index < len(turns) and turns[index]["role"] == "tool":
            results.setdefault(turns[index]["tool_call_id"], []).append(turns[index])
            index += 1
        for number, call in enumerate(turn["tool_calls"]):
            yield (answer_with() if number else turn) | {"tool_calls": [call]}
            yield from results.pop(call["id"], ())
        for others in results.values():
            yield from others


def _text_before_calls(turns: list[Turn]) -> Iterator[Turn]:
    """Gives the text beside calls a message of its own."""
    for turn in turns:
        if "tool_calls" in turn and turn["content"]:
            yield answer_with(turn["content"])
            yield turn | {"content": ""}
        else:
            yield turn


def _with_details(tool: dict[str, Any]) -> dict[str, Any]:
    """Gives a tool parameters, and it and each of those a description, if they have none."""
    function = {"description": ""} | tool["function"]
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    if isinstance(properties := parameters["properties"], dict):
        parameters["properties"] = {
            key: {"description": ""} | schema if isinstance(schema, dict) else schema
            for key, schema in properties.items()
        }
    return tool | {"function": function | {"parameters": parameters}}


def _shows_all(template: Template, turns: list[Turn], tools: Tools, image_token: str | None) -> bool:
    """Whether a template shows each text, call and image of a chat. It raises `ValueError` if it refuses the chat."""
    marks: list[str] = []

    def new_mark() -> str:
        marks.append(f"{MARK}{len(marks)}Z")
        return marks[-1]

    marked = [dict(turn) for turn in turns]
    for turn in marked:
        if turn["content"]:
            turn["content"] = with_texts_changed(turn["content"], lambda _: new_mark())
        if "tool_calls" in turn:
            calls = turn["tool_calls"]
            turn["tool_calls"] = [call | {"function": call["function"] | {"name": new_mark()}} for call in calls]
    text = template.render_unescaped(marked, tools, opens=True)
    if image_token and template.render(marked, tools, opens=True).count(image_token) != len(image_numbers(turns)):
        return False
    return set(re.findall(rf"{MARK}[0-9]+Z", text)) >= set(marks)


class Conversations:
    """Fits chats to one model's template. Any thread may call it."""

    def __init__(self, probe: Probe, syntax: Syntax) -> None:
        self._probe, self._calls, self._reasoning = probe, syntax.calls or HERMES, syntax.reasoning

    @functools.cached_property
    def _abilities(self) -> Abilities:
        return _abilities_of(self._probe)

    @functools.cached_property
    def _marks_that_cut(self) -> tuple[str, str] | None:
        """The marks of reasoning, if the template cuts an answer's text at them."""
        if not self._reasoning:
            return None
        opening, closing = (mark.strip() for mark in self._reasoning)
        sample = answer_with(f"{CONTENT}{closing}{THOUGHT}{opening}{MARK}")
        return None if self._probe.shows([USER, sample, USER], None, CONTENT, THOUGHT, MARK) else (opening, closing)

    def _with_marks_kept(self, turns: list[Turn]) -> Iterator[Turn]:
        """Keeps the template from taking a mark within an answer for the end of reasoning."""
        for index, turn in enumerate(turns):
            if not (self._marks_that_cut and turn["role"] == "assistant"):
                yield turn
                continue
            opening, closing = self._marks_that_cut
            reasoning, is_closed, answer = turn["content"].lstrip().partition(closing)
            if is_closed and answer.strip() and reasoning.startswith(opening):
                turn = turn | {"content": answer.lstrip()}
                turn = _joined(turn, {"reasoning_content": reasoning.removeprefix(opening).strip()})
            is_begun = index == len(turns) - 1 and is_continued(turns)  # The parser reads that text too.
            if not (is_begun or turn["content"].lstrip().startswith(opening)):
                turn = turn | {"content": self._probe.template.encoder.hiding(turn["content"], self._marks_that_cut)}
            yield turn

    def fitted(
        self, template: Template, turns: list[Turn], tools: Tools, image_token: str | None = None
    ) -> tuple[list[Turn], Tools]:
        """Returns the messages and the tools to give the `template`, which has the request's variables.

        No sample tells all that a template demands. So each form is tried, and a plainer one follows if it fails.
        For a chat with images, `image_token` is what the template must write for each.
        """
        known, turns = self._abilities, list(self._with_marks_kept(turns))
        plain = Abilities(system=known.system, tools=known.tools, tools_without_details=known.tools_without_details)
        ladder = [known, replace(known, tools=False), plain, replace(plain, tools=False), Abilities()]
        if image_numbers(turn for turn in turns if turn["role"] == "tool"):
            ladder = [replace(step, images_in_results=takes) for step in ladder for takes in (True, False)]
        forms, refusals = [], []
        for abilities in ladder:
            form = self._form(turns, tools, abilities)
            try:
                if _shows_all(template, *form, image_token):
                    return form
                forms.append(form)
            except ValueError as error:
                refusals.append(error)
        if not forms:
            raise refusals[0]
        logger.warning("The chat template leaves out or changes a part of this chat, in whatever form it gets it.")
        return forms[0]

    def _form(self, turns: list[Turn], tools: Tools, able: Abilities) -> tuple[list[Turn], Tools]:
        if not able.developer:
            turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
        if tools:
            turns, tools = self._with_tools_told(turns, tools, able)
        turns = self._with_roles_fitted(self._with_calls_fitted(turns, able), able)
        if able.calls and able.results and not able.text_beside_calls:
            turns = list(_text_before_calls(turns))
        if able.text_ends_turn:
            turns = _last_texts_as_reasoning(turns)
        return list(map(self._probe.shaped, turns)), tools

    def _with_tools_told(self, turns: list[Turn], tools: list[Any], able: Abilities) -> tuple[list[Turn], Tools]:
        how = f"To call a tool, answer in this form, and wait for its result:\n{self._calls.write([_EXAMPLE])}"
        if not able.tools:
            described = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            return _with_system_text(turns, f"You may use these tools:\n{described}\n\n{how}"), None
        if self._calls is GRANITE and turns[0]["role"] == "system":
            turns = _with_system_text(turns, f"You have access to the following tools. {how}")
        return turns, tools if able.tools_without_details else list(map(_with_details, tools))

    def _with_calls_fitted(self, turns: list[Turn], able: Abilities) -> list[Turn]:
        turns = list(_results_in_order(_with_ids(turns, able.any_id or not able.calls)))
        if not (able.calls and able.results):
            return list(map(self._with_calls_written, turns))
        return turns if able.several_calls else list(_one_call_at_a_time(turns))

    def _with_calls_written(self, turn: Turn) -> Turn:
        if "tool_calls" not in turn:
            return turn
        text = self._calls.write([call["function"] for call in turn["tool_calls"]])
        content = f"{turn['content']}\n{text}" if turn["content"] else text
        return {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": content}

    @staticmethod
    def _with_roles_fitted(turns: list[Turn], able: Abilities) -> list[Turn]:
        if not able.empty_answer:
            turns = [turn for turn in turns if turn["role"] != "assistant" or turn["content"] or "tool_calls" in turn]
        if not able.later_system:
            turns = _from_the_user(_without_repeats(turns, "system"), "system", start=int(able.system))
        if not able.results:
            turns = _from_the_user(turns, "tool", form="<tool_response>\n{}\n</tool_response>")
        if not able.images_in_results:
            turns = list(_images_after_results(turns, needs_answer_between=not able.user_after_result))
        if not able.user_after_result:
            turns = _with_user_in_results(turns)
        if not able.user_twice:
            turns = _without_repeats(turns, "user")
        if not able.assistant_twice:
            turns = _without_repeats(turns, "assistant")
        first = next((index for index, turn in enumerate(turns) if turn["role"] not in ("system", "developer")), None)
        if not turns or (first is not None and turns[first]["role"] == "assistant" and not able.greeting):
            turns = [*turns[:first], _BEFORE_A_GREETING, *turns[first:]]
        return turns

    def variables_for(self, effort: str | None) -> dict[str, Any]:
        """Returns what tells the template of an effort of reasoning, or else of the nearest one that it takes."""
        if effort is None:
            return {}
        variables: dict[str, Any] = {"enable_thinking": effort != "none"}
        if effort == "none":
            variables |= NO_REASONING
        source = self._probe.source.replace('"', "'")
        if "reasoning_effort" not in source:
            return variables

        def distance(other: str) -> tuple[bool, int]:
            return (other == "none") != (effort == "none"), abs(EFFORTS.index(other) - EFFORTS.index(effort))

        named = [other for other in EFFORTS if other in EFFORTS[2:5] or f"'{other}'" in source]
        for other in sorted(named, key=distance):
            with contextlib.suppress(ValueError):
                self._probe.template.having(reasoning_effort=other).render_unescaped([USER], None, opens=True)
                return variables | {"reasoning_effort": other}
        return variables
