"""Turns a request's body into answers to write, and refuses what the model cannot honour."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import pydantic_core

from ..data.chats import Turn
from ..data.rendering import Template, is_continued
from .answer import Answer
from .constraint import Constraint, Rules
from .conversation import Conversations
from .dialects import PLAIN, Dialect
from .errors import ApiError
from .fields import MAX_CHOICES, Body, ChatBody, CompletionBody, Message
from .grammars import Grammars
from .limits import check_json, too_deep
from .parsers import Parser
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


def _turn(message: Message) -> Turn:
    """Returns a message as chat templates take it."""
    turn = message.model_dump(exclude_none=True, exclude={"refusal"})
    turn["content"] = message.content or message.refusal or ""
    for call in turn["tool_calls"] or turn.pop("tool_calls"):
        call["function"]["arguments"] = _arguments(call["function"]["arguments"])
    return turn


def _turns(body: ChatBody) -> list[Turn]:
    turns = list(map(_turn, body.messages))
    check_json(turns, "messages")  # Now with the arguments of their calls.
    has_nothing_to_continue = len(turns) > 1 and turns[-1] == {"role": "assistant", "content": ""}
    return turns[:-1] if has_nothing_to_continue else turns


def _schema_of(parameters: dict[str, Any] | None) -> dict[str, Any]:
    return {"type": "object"} | (parameters or {"additionalProperties": False})


def _privacy(body: Body, key: str | None) -> Privacy:
    return Privacy((key, body.user, body.safety_identifier, body.cache_salt), has_secret=bool(key or body.cache_salt))


class Intake:
    """Any thread may call it. Its methods raise `ApiError`, and take the API `key` that a request came with.

    Args:
        service: The one that will write the answers.
        name: What responses call the model.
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
        self._template = Template(self.tokenizer)
        self._conversations = Conversations(self._template, self.rules.dialect)

    def completion(self, body: CompletionBody, key: str | None) -> list[Answer]:
        """Returns the `n` answers of each prompt in turn."""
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
        if not self.tokenizer.chat_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if not body.add_generation_prompt and body.messages[-1].role != "assistant":
            raise ApiError(
                "add_generation_prompt=false needs a last message from the assistant.", "add_generation_prompt"
            )
        offered = [] if body.tool_choice == "none" else body.tools
        tools = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in offered] or None
        with _blaming("chat_template_kwargs"):
            variables = self._conversations.variables_for(body.reasoning_effort) | body.chat_template_kwargs
            template = self._template.having(**variables)
        with _blaming("messages"):
            turns, shown = self._conversations.fitted(_turns(body), tools)
            self._check_text(template.render_unescaped(turns, shown, opens=True), "messages")
            prompt = template.prompt(turns, shown)
        max_tokens = self._room(prompt, "messages", body.max_completion_tokens or body.max_tokens, self.max_tokens)
        if not (privacy := _privacy(body, key)).has_secret:
            edges = message_edges(template, turns, shown, list(map(self.grammars.bytes_of, prompt)))
            privacy = dataclasses.replace(privacy, message_edges=edges)
        begun, dialect = turns[-1]["content"] if is_continued(turns) else "", self._dialect_for(body)
        new_parser = functools.partial(
            self.rules.chat_parser, prompt, tools, begun, dialect, body.response_format.type != "text"
        )
        rules = self._rules(body, dialect, "" if begun else self.rules.opening(prompt), new_parser(), bool(begun))
        shared: dict[str, Any] = {"stops": body.stop, "streams": body.stream, "privacy": privacy}
        prediction = self._prediction(body.prediction.content) if body.prediction else []
        shared |= {"max_calls": None if body.parallel_tool_calls else 1, "prediction": prediction}
        samplings = self._samplings(body, max_tokens, body.top_logprobs if body.logprobs else None, rules)
        return [Answer(self.rules, prompt, own, new_parser(), continues=bool(begun), **shared) for own in samplings]

    def _dialect_for(self, body: ChatBody) -> Dialect:
        """Where the model's own way to call is not known, a grammar can still force the plain one."""
        dialect, is_free = self.rules.dialect, body.response_format.type == "text" and body.tool_choice == "auto"
        if dialect.calls is not None or not body.tools or body.tool_choice == "none":
            return dialect
        if is_free and "tool_calls" in dialect.template["fields"]:
            return dialect
        fields = dialect.template["fields"] | {"tool_calls": PLAIN.template["fields"]["tool_calls"]}
        return dataclasses.replace(dialect, template=dialect.template | {"fields": fields}, calls=PLAIN.calls)

    def _rules(self, body: ChatBody, dialect: Dialect, opening: str, parser: Parser, is_begun: bool) -> Rules | None:
        """Returns what a chat's answers are held to. `opening` is as from `TextRules.opening`."""
        wanted, choice, is_parallel = body.response_format, body.tool_choice, body.parallel_tool_calls
        functions = [tool.function for tool in body.tools if choice in ("auto", "required", [tool.function.name])]
        tools = {own.name: (_schema_of(own.parameters), own.strict) for own in functions}
        if (must_call := choice not in ("auto", "none")) and not tools:
            raise ApiError("tool_choice asks for a tool that is not among the tools.", "tool_choice")
        if must_call or wanted.type != "text":
            if is_begun:
                raise ApiError(
                    "A last message from the assistant cannot go with a schema or a forced call.", "messages"
                )
            schema = None if must_call else wanted.json_schema.body if wanted.json_schema else {"type": "object"}
            is_over = opening and dialect.reasoning and opening == dialect.reasoning[1]
            is_over = is_over or (body.reasoning_effort == "none" and parser.is_in_content)
            is_reasoning = None if is_over else not parser.is_in_content
            with _blaming("tools" if must_call else "response_format"):
                is_parallel = is_parallel and not isinstance(choice, list)
                return self.grammars.for_answer(dialect, schema, tools, is_parallel, is_reasoning)
        if not tools:
            return None
        try:
            if dialect.calls is None:
                raise ValueError("a strict tool needs a response template whose calls are JSON between two marks.")
            return self.grammars.for_free_calls(dialect, tools, is_parallel, not parser.is_in_content)
        except ValueError as error:
            if any(own.strict for own in functions):
                raise ApiError(f"tools: {error}", "tools") from None
            return None

    def _prediction(self, text: str) -> list[int]:
        text = text[: _CHARACTERS_PER_TOKEN * self.max_length]
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][: self.max_length]

    def _too_long(self, param: str, count: int, details: str) -> ApiError:
        message = f"This model's maximum context length is {self.max_length} tokens. The prompt has {details}."
        error = ApiError(message, param, code="context_length_exceeded")
        error.overflow = count, self.max_length - 1
        return error

    def _check_text(self, text: str, param: str) -> None:
        """Refuses a text that is sure to be too long, having tokenized little more than `max_length` tokens of it."""
        count = 0
        for end in range(_PIECE, len(text), _PIECE):
            count += len(self.tokenizer(text[end - _PIECE : end], verbose=False)["input_ids"]) - _SLACK
            if count > self.max_length:
                raise self._too_long(param, count, "more than that")

    def _room(self, prompt: list[int], param: str, asked: int | None, default: int | None) -> int:
        """Checks a prompt, and returns the most tokens of its answer."""
        if not prompt:
            raise ApiError("The prompt is empty.", param)
        if (room := self.max_length - len(prompt)) < 1:
            raise self._too_long(param, len(prompt), f"{len(prompt)}, and the answer needs room for 1")
        self._check_ids(prompt, param)
        return min(room, asked or default or room)

    def _check_ids(self, tokens: list[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
            raise ApiError(f"{param} holds an id outside the vocabulary of {self.vocabulary} tokens.", param)

    def _samplings(self, body: Body, max_tokens: int, logprobs: int | None, rules: Rules | None) -> list[Sampling]:
        """Returns the sampling parameters of each of a prompt's answers. Their seeds count up from the request's."""
        bias = {int(token): value for token, value in body.logit_bias.items()}
        self._check_ids(list(bias), "logit_bias")
        temperature = self.temperature if body.temperature is None else body.temperature
        settings = body.model_dump(include=_CONFIG_FIELDS, exclude_none=True)
        settings |= {"top_k": 0} if body.top_k == -1 else {}
        settings = ({"repetition_penalty": body.repeat_penalty} if body.repeat_penalty else {}) | settings
        last = logprobs, functools.partial(Constraint, rules) if rules else None, body.ignore_eos
        offsets = body.frequency_penalty, body.presence_penalty, bias
        seeds = [None if body.seed is None else body.seed + index for index in range(body.n)]
        return [Sampling(max_tokens, temperature, settings, *offsets, seed, *last) for seed in seeds]
