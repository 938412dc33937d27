"""Turns a request's body into choices, and refuses what the model cannot honour."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

from ..data.chats import Chat, Turn
from ..data.rendering import Template
from ..internals import response_template_of
from .choice import Choice
from .errors import ApiError
from .fields import MOST_CHOICES, Body, ChatBody, CompletionBody, Message, Tool
from .grammars import MOST_SCHEMA_BYTES, Grammars
from .readers import ForcedCallReader, ParsingReader, Reader
from .sampling import Constraint, Sampling
from .service import Service

_SHARED = ("top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty", "seed")
_COMPLETION_TOKENS = 16  # OpenAI's default.


@contextlib.contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ApiError(f"{param}: {error}", param) from None


def _turn(message: Message, knows_developers: bool) -> Turn:
    """Returns a message as chat templates take it."""
    turn = message.model_dump(exclude_none=True, exclude={"refusal", "tool_calls"})
    turn["content"] = message.content or message.refusal or ""
    turn["role"] = "system" if message.role == "developer" and not knows_developers else message.role
    for call in message.tool_calls:
        turn.setdefault("tool_calls", []).append(own := call.model_dump(exclude_none=True))
        with contextlib.suppress(ValueError, RecursionError):
            own["function"]["arguments"] = json.loads(call.function.arguments or "{}")
    return turn


def _schema_of(tool: Tool) -> dict[str, Any]:
    return {"type": "object"} | (tool.function.parameters or {"additionalProperties": False})


def _check_size(schema: dict[str, Any], param: str) -> None:
    if (size := len(json.dumps(schema, ensure_ascii=False, separators=(",", ":")).encode())) > MOST_SCHEMA_BYTES:
        raise ApiError(f"{param} has a schema of {size:,} bytes, over the limit of {MOST_SCHEMA_BYTES:,}.", param)


class Intake:
    """Any thread may call it. Its methods raise `ApiError`.

    Args:
        service: The one that will write the choices.
        name: What requests call the model.
        max_length: The most tokens of a prompt and its answer.
        max_tokens: For requests that give none. None is as many as there is room for.
        temperature: For requests that give none.
    """

    def __init__(
        self, service: Service, name: str, max_length: int, max_tokens: int | None, temperature: float
    ) -> None:
        self.name, self.max_length, self.max_tokens, self.temperature = name, max_length, max_tokens, temperature
        self.tokenizer, self.vocabulary = service.tokenizer, service.limits.vocabulary
        self.grammars = Grammars(self.tokenizer, self.vocabulary, service.ends)
        self._response_template = response_template_of(self.tokenizer, service.model.backbone.config.model_type)
        self._source = str(self.tokenizer.chat_template)

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"There is no model {name!r:.200}. This server has {self.name!r}."
            raise ApiError(message, "model", 404, "model_not_found")

    def completion(self, body: CompletionBody) -> list[Choice]:
        self.check_name(body.model)
        if len(body.prompt) * body.n > MOST_CHOICES:
            raise ApiError(f"The number of prompts times n must be at most {MOST_CHOICES}.", "prompt")
        if body.best_of not in (None, body.n):
            raise ApiError("This server cannot honour a best_of that differs from n.", "best_of")
        if body.echo and body.logprobs is not None:
            raise ApiError("This server has no logprobs for a prompt, so echo cannot go with logprobs.", "echo")
        choices = []
        for given in body.prompt:
            prompt = self.tokenizer(given, verbose=False)["input_ids"] if isinstance(given, str) else given
            most = self._room(prompt, "prompt", body.max_tokens, self.max_tokens or _COMPLETION_TOKENS)
            for sampling in self._samplings(body, most, body.logprobs, None):
                choices.append(Choice(prompt, sampling, stops=body.stop, continues=True, streams=body.stream))
        return choices

    def chat(self, body: ChatBody) -> list[Choice]:
        self.check_name(body.model)
        if not self.tokenizer.chat_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        forces_call = body.tool_choice not in ("auto", "none")
        constraint = self._call_constraint(body) if forces_call else self._format_constraint(body)
        offered = [] if body.tool_choice == "none" else body.tools
        tools = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in offered] or None
        prompt = self._prompt(body, tools, Template(self.tokenizer, **self._variables(body, bool(constraint))))
        if tools and not forces_call:
            self._check_free_calls(body)
        most = self._room(prompt, "messages", body.max_completion_tokens or body.max_tokens, self.max_tokens)
        hint = self._hint(body.prediction.content) if body.prediction else []
        choices = []
        for sampling in self._samplings(body, most, body.top_logprobs if body.logprobs else None, constraint):
            reader = (
                ForcedCallReader() if forces_call else Reader() if constraint else self._reader(body, prompt, tools)
            )
            choices.append(Choice(prompt, sampling, reader, body.stop, streams=body.stream, hint=hint))
        return choices

    def _hint(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][: self.max_length]

    def _room(self, prompt: list[int], param: str, asked: int | None, default: int | None) -> int:
        """Checks a prompt, and returns the most tokens of its answer."""
        if not prompt:
            raise ApiError("The prompt is empty.", param)
        if (room := self.max_length - len(prompt)) < (asked or 1):
            raise ApiError(
                f"This model's maximum context length is {self.max_length} tokens. The prompt has {len(prompt)}, and "
                f"the answer needs room for {asked or 1}.",
                param,
                code="context_length_exceeded",
            )
        self._check_ids(prompt, param)
        return asked or min(room, default or room)

    def _check_ids(self, tokens: list[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
            raise ApiError(f"{param} holds an id outside the vocabulary of {self.vocabulary} tokens.", param)

    def _samplings(
        self, body: Body, most: int, logprobs: int | None, constraint: Callable[[int], Constraint] | None
    ) -> list[Sampling]:
        """Returns the settings of each of a prompt's choices. Their seeds count up from the request's."""
        bias = {int(token): value for token, value in body.logit_bias.items()}
        self._check_ids(list(bias), "logit_bias")
        temperature = self.temperature if body.temperature is None else body.temperature
        shared = {name: getattr(body, name) for name in _SHARED}
        first = Sampling(most, temperature, logit_bias=bias, logprobs=logprobs, constraint=constraint, **shared)
        return [first if body.seed is None else dataclasses.replace(first, seed=body.seed + i) for i in range(body.n)]

    def _format_constraint(self, body: ChatBody) -> Callable[[int], Constraint] | None:
        if (wanted := body.response_format).type == "text":
            return None
        if body.tools and body.tool_choice == "auto":
            raise ApiError("A response_format cannot go with tools that the model is free to call.", "response_format")
        schema = wanted.json_schema.body if wanted.json_schema else {"type": "object"}
        _check_size(schema, "response_format")
        with _blaming("response_format"):
            return self.grammars.for_json(schema)

    def _call_constraint(self, body: ChatBody) -> Callable[[int], Constraint]:
        tools = [tool for tool in body.tools if body.tool_choice in ("required", [tool.function.name])]
        if not tools:
            raise ApiError("tool_choice asks for a tool that is not among the tools.", "tool_choice")
        parameters = {tool.function.name: _schema_of(tool) for tool in tools}
        _check_size(parameters, "tools")
        with _blaming("tools"):
            return self.grammars.for_call(parameters)

    def _check_free_calls(self, body: ChatBody) -> None:
        advice = "Set tool_choice to 'required' or to one function."
        if "tool_calls" not in (self._response_template or {}).get("fields", ()):
            raise ApiError(f"This model's tokenizer has no response template for tool calls. {advice}", "tools")
        if any(tool.function.strict for tool in body.tools):
            raise ApiError(f"A strict tool cannot be honoured while the model is free not to call. {advice}", "tools")

    def _variables(self, body: ChatBody, is_constrained: bool) -> dict[str, Any]:
        """Returns what the chat template is told about reasoning. A grammar leaves no room for it."""
        effort = body.reasoning_effort
        if effort not in (None, "none"):
            if is_constrained or "reasoning_effort" not in self._source:
                why = "an answer that is held to a schema" if is_constrained else "this model's chat template"
                raise ApiError(f"reasoning_effort={effort!r} cannot go with {why}.", "reasoning_effort")
            return {"reasoning_effort": effort}
        has_switch = "enable_thinking" in self._source
        if effort and not (has_switch or is_constrained) and any(own in self._source for own in ("think", "reasoning")):
            raise ApiError("This model's chat template cannot switch reasoning off.", "reasoning_effort")
        return {"enable_thinking": False} if has_switch and (effort or is_constrained) else {}

    def _prompt(self, body: ChatBody, tools: list[Any] | None, template: Template) -> list[int]:
        turns = [_turn(message, "developer" in self._source) for message in body.messages]
        with _blaming("messages"):
            if any("tool_calls" in turn for turn in turns):
                if not (shown := template.showing_calls(Chat(turns, tools))):
                    raise ValueError("this model's chat template does not show tool calls.")
                turns = shown
            if tools and not template.shows_tools(turns, tools):
                raise ApiError("This model's chat template does not show tools, so it cannot use them.", "tools")
            for role in {turn["role"] for turn in turns} - {"user", "assistant"}:
                if not template.shows_role(turns, tools, role):
                    raise ValueError(f"this model's chat template does not show {role!r} messages.")
            return template.prompt(turns, tools)

    def _reader(self, body: ChatBody, prompt: list[int], tools: list[Any] | None) -> Reader:
        if (template := self._response_template) is None:
            return Reader()
        # Where no tool is offered, what looks like a call is text.
        fields = {name: field for name, field in template["fields"].items() if tools or name != "tool_calls"}
        with _blaming("messages"):
            parser = self.tokenizer.get_response_parser(template | {"fields": fields}, prefix=prompt, tools=tools)
        return ParsingReader(parser, one_call=not body.parallel_tool_calls)
