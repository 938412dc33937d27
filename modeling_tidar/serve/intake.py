"""Turns a request's body into answers to write, and refuses what the model cannot honour."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import pydantic_core

from ..data.chats import Chat, Turn
from ..data.rendering import Template
from .answer import Answer
from .errors import ApiError
from .fields import MAX_CHOICES, Body, ChatBody, CompletionBody, Message, Tool
from .grammars import Grammars, NewConstraint
from .limits import check_json, too_deep
from .parsers import ForcedCallParser, Parser
from .privacy import Privacy, message_edges
from .sampling import Sampling
from .service import Service

_CONFIG_FIELDS = {"top_p", "top_k", "min_p", "repetition_penalty"}
_COMPLETION_TOKENS = 16  # OpenAI's default.
_CHARACTERS_PER_TOKEN = 6  # More than prose has. It bounds the work on a prediction, which only gives guesses.
# A long text is counted in pieces of this many characters. A cut through a word adds a few tokens, at most the slack.
_PIECE, _SLACK = 16_384, 16


@contextlib.contextmanager
def _blaming(param: str) -> Iterator[None]:
    """Turns a `ValueError` into a 400 that names the field `param`."""
    try:
        yield
    except ValueError as error:
        raise ApiError(f"{param}: {error}", param) from None


def _arguments(text: str) -> Any:
    """Returns the arguments of a tool call as chat templates take them: parsed, if they are JSON."""
    try:
        return pydantic_core.from_json(text or "{}")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep("messages") from None
        return text


def _turn(message: Message, knows_developers: bool) -> Turn:
    """Returns a message as chat templates take it."""
    turn = message.model_dump(exclude_none=True, exclude={"refusal"})
    turn["content"] = message.content or message.refusal or ""
    turn["role"] = "system" if message.role == "developer" and not knows_developers else message.role
    for call in turn["tool_calls"] or turn.pop("tool_calls"):
        call["function"]["arguments"] = _arguments(call["function"]["arguments"])
    return turn


def _schema_of(tool: Tool) -> dict[str, Any]:
    return {"type": "object"} | (tool.function.parameters or {"additionalProperties": False})


def _privacy(body: Body, key: str | None) -> Privacy:
    return Privacy((key, body.user, body.safety_identifier, body.cache_salt), has_secret=bool(key or body.cache_salt))


class Intake:
    """Any thread may call it. Its methods raise `ApiError`, and take the API `key` that a request came with.

    Args:
        service: The one that will write the answers.
        name: What requests call the model.
        max_length: The most tokens of a prompt and its answer.
        max_tokens: For requests that give none. None is as many as there is room for.
        temperature: For requests that give none.
    """

    def __init__(
        self, service: Service, name: str, max_length: int, max_tokens: int | None, temperature: float
    ) -> None:
        self.name, self.max_length, self.max_tokens, self.temperature = name, max_length, max_tokens, temperature
        self.rules, self.tokenizer, self.vocabulary = service.rules, service.rules.tokenizer, service.limits.vocabulary
        self.grammars = Grammars(self.tokenizer, self.vocabulary, self.rules.end_tokens)
        self._template = functools.cache(functools.partial(Template, self.tokenizer))
        self._template()  # The first requests would otherwise all build it at once.
        self._source = str(self.tokenizer.chat_template)

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"There is no model {name!r:.200}. This server has {self.name!r}."
            raise ApiError(message, "model", 404, "model_not_found")

    def completion(self, body: CompletionBody, key: str | None) -> list[Answer]:
        """Returns the `n` answers of each prompt in turn."""
        self.check_name(body.model)
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise ApiError(f"The number of prompts times n must be at most {MAX_CHOICES}.", "prompt")
        if body.best_of not in (None, body.n):
            raise ApiError("This server cannot honour a best_of that differs from n.", "best_of")
        if body.echo and body.logprobs is not None:
            raise ApiError("This server has no logprobs for a prompt, so echo cannot go with logprobs.", "echo")
        shared: dict[str, Any] = {"stops": body.stop, "streams": body.stream, "privacy": _privacy(body, key)}
        answers = []
        for prompt in body.prompt:
            if isinstance(prompt, str):
                self._check_text(prompt, "prompt")
                prompt = self.rules.encode(prompt)
            max_tokens = self._room(prompt, "prompt", body.max_tokens, self.max_tokens or _COMPLETION_TOKENS)
            for sampling in self._samplings(body, max_tokens, body.logprobs, None):
                answers.append(Answer(self.rules, prompt, sampling, continues=True, **shared))
        return answers

    def chat(self, body: ChatBody, key: str | None) -> list[Answer]:
        """Returns the `n` answers to a chat."""
        self.check_name(body.model)
        if not self.tokenizer.chat_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        forces_call = body.tool_choice not in ("auto", "none")
        constraint = self._call_constraint(body) if forces_call else self._format_constraint(body)
        offered = [] if body.tool_choice == "none" else body.tools
        tools = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in offered] or None
        template = self._template(**self._template_variables(body, bool(constraint)))
        with _blaming("messages"):
            turns = self._turns(body, tools, template)
            prompt = template.prompt(turns, tools)
        if tools and not forces_call:
            self._check_free_calls(body)
        max_tokens = self._room(prompt, "messages", body.max_completion_tokens or body.max_tokens, self.max_tokens)
        if not (privacy := _privacy(body, key)).has_secret:
            edges = message_edges(template, turns, tools, list(map(self.grammars.bytes_of, prompt)))
            privacy = dataclasses.replace(privacy, message_edges=edges)
        shared: dict[str, Any] = {"stops": body.stop, "streams": body.stream, "privacy": privacy}
        prediction = self._prediction(body.prediction.content) if body.prediction else []
        shared |= {"max_calls": None if body.parallel_tool_calls else 1, "prediction": prediction}
        samplings = self._samplings(body, max_tokens, body.top_logprobs if body.logprobs else None, constraint)
        free_parser = functools.partial(self.rules.chat_parser, prompt, tools)
        new_parser = ForcedCallParser if forces_call else Parser if constraint else free_parser
        with _blaming("messages"):
            return [Answer(self.rules, prompt, sampling, new_parser(), **shared) for sampling in samplings]

    def _turns(self, body: ChatBody, tools: list[Any] | None, template: Template) -> list[Turn]:
        """Returns the messages in a form of which the chat template leaves nothing out, and that is not too long."""
        turns = [_turn(message, "developer" in self._source) for message in body.messages]
        check_json(turns, "messages")  # Now with the arguments of their calls.
        if any("tool_calls" in turn for turn in turns):
            if not (shown := template.showing_calls(Chat(turns, tools))):
                raise ValueError("this model's chat template does not show tool calls.")
            turns = shown
        self._check_text(template.render_unescaped(turns, tools, opens=True), "messages")
        if tools and not template.shows_tools(turns, tools):
            raise ApiError("This model's chat template does not show tools, so it cannot use them.", "tools")
        for role in {turn["role"] for turn in turns} - {"user", "assistant"}:
            if not template.shows_role(turns, tools, role):
                raise ValueError(f"this model's chat template does not show {role!r} messages.")
        return turns

    def _prediction(self, text: str) -> list[int]:
        text = text[: _CHARACTERS_PER_TOKEN * self.max_length]
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][: self.max_length]

    def _too_long(self, param: str, details: str) -> ApiError:
        message = f"This model's maximum context length is {self.max_length} tokens. The prompt has {details}."
        return ApiError(message, param, code="context_length_exceeded")

    def _check_text(self, text: str, param: str) -> None:
        """Refuses a text that is sure to be too long, having tokenized little more than `max_length` tokens of it."""
        count = 0
        for end in range(_PIECE, len(text), _PIECE):
            count += len(self.tokenizer(text[end - _PIECE : end], verbose=False)["input_ids"]) - _SLACK
            if count > self.max_length:
                raise self._too_long(param, "more than that")

    def _room(self, prompt: list[int], param: str, asked: int | None, default: int | None) -> int:
        """Checks a prompt, and returns the most tokens of its answer."""
        if not prompt:
            raise ApiError("The prompt is empty.", param)
        if (room := self.max_length - len(prompt)) < (asked or 1):
            raise self._too_long(param, f"{len(prompt)}, and the answer needs room for {asked or 1}")
        self._check_ids(prompt, param)
        return asked or min(room, default or room)

    def _check_ids(self, tokens: list[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
            raise ApiError(f"{param} holds an id outside the vocabulary of {self.vocabulary} tokens.", param)

    def _samplings(
        self, body: Body, max_tokens: int, logprobs: int | None, constraint: NewConstraint | None
    ) -> list[Sampling]:
        """Returns the sampling parameters of each of a prompt's answers. Their seeds count up from the request's."""
        bias = {int(token): value for token, value in body.logit_bias.items()}
        self._check_ids(list(bias), "logit_bias")
        temperature = self.temperature if body.temperature is None else body.temperature
        settings = body.model_dump(include=_CONFIG_FIELDS, exclude_none=True)
        offsets = body.frequency_penalty, body.presence_penalty, bias
        seeds = [None if body.seed is None else body.seed + index for index in range(body.n)]
        return [Sampling(max_tokens, temperature, settings, *offsets, seed, logprobs, constraint) for seed in seeds]

    def _format_constraint(self, body: ChatBody) -> NewConstraint | None:
        if (wanted := body.response_format).type == "text":
            return None
        if body.tools and body.tool_choice == "auto":
            raise ApiError("A response_format cannot go with tools that the model is free to call.", "response_format")
        with _blaming("response_format"):
            return self.grammars.for_json(wanted.json_schema.body if wanted.json_schema else {"type": "object"})

    def _call_constraint(self, body: ChatBody) -> NewConstraint:
        tools = [tool for tool in body.tools if body.tool_choice in ("required", [tool.function.name])]
        if not tools:
            raise ApiError("tool_choice asks for a tool that is not among the tools.", "tool_choice")
        with _blaming("tools"):
            return self.grammars.for_call({tool.function.name: _schema_of(tool) for tool in tools})

    def _check_free_calls(self, body: ChatBody) -> None:
        advice = "Set tool_choice to 'required' or to one function."
        if "tool_calls" not in (self.rules.response_template or {}).get("fields", ()):
            raise ApiError(f"This model's tokenizer has no response template for tool calls. {advice}", "tools")
        if any(tool.function.strict for tool in body.tools):
            raise ApiError(f"A strict tool cannot be honoured while the model is free not to call. {advice}", "tools")

    def _template_variables(self, body: ChatBody, is_constrained: bool) -> dict[str, Any]:
        """Returns what the chat template is told about reasoning. A grammar leaves no room for it."""
        effort = body.reasoning_effort
        if effort not in (None, "none"):
            if is_constrained or "reasoning_effort" not in self._source:
                why = "an answer that is held to a schema" if is_constrained else "this model's chat template"
                raise ApiError(f"reasoning_effort={effort!r} cannot go with {why}.", "reasoning_effort")
            return {"reasoning_effort": effort}
        has_switch = "enable_thinking" in self._source
        if effort and not (has_switch or is_constrained) and re.search("think|reasoning", self._source):
            raise ApiError("This model's chat template cannot switch reasoning off.", "reasoning_effort")
        return {"enable_thinking": False} if has_switch and (effort or is_constrained) else {}
