"""Turns a request's body into answers to write, and refuses what the model cannot honour."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import pydantic_core

from ..chat.answer import Answer
from ..chat.call_grammar import Tool
from ..chat.constraint import Constraint, Rules
from ..chat.conversation import NO_REASONING
from ..chat.grammars import Grammars, Trials
from ..chat.images import ChatPrompt, ImageReader
from ..chat.message_edges import message_edges
from ..chat.sampling import Sampling
from ..chat.scanner import Place
from ..chat.service import Service
from ..chat.syntax import Syntax
from ..chat.vocabulary import Vocabulary
from ..data.chats import Turn
from ..data.images import ImageFile, check_count
from ..data.parts import image_mark
from ..data.rendering import Template, is_continued
from ..engine.prefix_cache.privacy import Privacy
from .apis.fields import MAX_CHOICES, Body, ChatBody, CompletionBody, Message
from .errors import ApiError
from .limits import check_json, too_deep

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
    """Returns the arguments of a tool call as chat templates take them: parsed, if they are a JSON object."""
    try:
        parsed = pydantic_core.from_json(text or "{}")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep("messages") from None
        return text
    if isinstance(parsed, list):
        check_json(parsed, "messages")  # It stays text, which `_turns` does not look into.
    return parsed if isinstance(parsed, dict) else text


def _turn(message: Message, image_numbers: Iterator[int]) -> Turn:
    """Returns a message as chat templates take it, but with a mark in the place of each image."""
    turn = message.model_dump(exclude_none=True, exclude={"content", "refusal"})
    texts = [part if isinstance(part, str) else image_mark(next(image_numbers)) for part in message.content or ()]
    turn["content"] = "".join(texts) or message.refusal or ""
    for call in turn["tool_calls"] or turn.pop("tool_calls"):
        call["function"]["arguments"] = _arguments(call["function"]["arguments"])
    return turn


def _turns(body: ChatBody) -> list[Turn]:
    image_numbers = itertools.count()
    turns = [_turn(message, image_numbers) for message in body.messages]
    check_json(turns, "messages")  # Now with the arguments of their calls.
    has_nothing_to_continue = len(turns) > 1 and turns[-1] == {"role": "assistant", "content": ""}
    return turns[:-1] if has_nothing_to_continue else turns


def _image_files(body: ChatBody) -> list[ImageFile]:
    images = body.images
    check_count(len(images))
    return [ImageFile.from_base64(image.take(), f"image {number}") for number, image in enumerate(images, 1)]


def _offered_tools(body: ChatBody) -> dict[str, Tool]:
    """Returns the tools that the model is shown, by their names."""
    functions = [] if body.tool_choice == "none" else [tool.function for tool in body.tools]
    no_arguments = {"additionalProperties": False}
    return {
        function.name: Tool((function.parameters or no_arguments) | {"type": "object"}, function.strict)
        for function in functions
    }


def _is_forced(body: ChatBody) -> bool:
    """Whether the answer must be a call or JSON."""
    return body.tool_choice not in ("auto", "none") or body.response_format.type != "text"


class _Chat(NamedTuple):
    """A request's chat as its `template` takes it, and the `files` of its images."""

    template: Template
    turns: list[Turn]
    tools: list[Any] | None
    files: list[ImageFile]

    @property
    def text(self) -> str:
        """It is for measuring, and is not safe to tokenize."""
        return self.template.text_to_measure(self.turns, self.tools)


def _privacy(body: Body, key: str | None) -> Privacy:
    return Privacy((key, body.user, body.safety_identifier, body.cache_salt), has_secret=bool(key or body.cache_salt))


class Intake:
    """Any thread may call it. Its methods raise `ApiError`, and take the API `key` that a request came with.

    Only one chat with images may be in it at a time.

    Args:
        service: The one that will write the answers.
        name: What responses call the model.
        max_length: The most tokens of a prompt and its answer.
        max_tokens: For requests that give none. None is as many as there is room for.
        temperature: For requests that give none.
        reasoning_effort: For requests that say nothing of reasoning. None leaves it to the chat template.

    Attributes:
        no_images: A sentence on why the model reads no images, or None if it reads them.
    """

    def __init__(
        self,
        service: Service,
        name: str,
        max_length: int,
        max_tokens: int | None,
        temperature: float,
        reasoning_effort: str | None = None,
    ) -> None:
        self.name, self.max_length, self.max_tokens, self.temperature = name, max_length, max_tokens, temperature
        self.rules, self.tokenizer, self._format = service.rules, service.rules.tokenizer, service.rules.chat
        self._reasoning_effort = reasoning_effort
        self._images = ImageReader(service.model, self._format.template)
        self.no_images = self._images.refusal
        self._vocabulary_size = service.limits.vocabulary
        self.vocabulary = Vocabulary(self.tokenizer, self._vocabulary_size, self.rules.end_tokens)
        self._trials = Trials()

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
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        chat = self._fitted(body)
        privacy = _privacy(body, key)
        with _blaming("messages"):
            whole = self._prompt(chat, privacy.owner)
        prompt = whole.tokens
        max_tokens = self._room(prompt, "messages", body.max_completion_tokens or body.max_tokens, self.max_tokens)
        if not privacy.has_secret:
            edges = message_edges(chat.template, chat.turns, chat.tools, self._as_rendered(whole))
            privacy = dataclasses.replace(privacy, message_edges=edges)
        begun = chat.turns[-1]["content"] if is_continued(chat.turns) else ""
        if begun and _is_forced(body):
            raise ApiError("A last message from the assistant cannot go with a schema or a forced call.", "messages")
        tools = {name: tool.parameters for name, tool in _offered_tools(body).items()}
        syntax = self._format.syntax_for(bool(tools), _is_forced(body))
        new_parser = functools.partial(
            self._format.parser, prompt, tools, syntax, begun, is_json=body.response_format.type != "text"
        )
        rules = self._rules(body, privacy.owner, syntax, prompt, new_parser().place)
        shared: dict[str, Any] = {"stops": body.stop, "streams": body.stream, "privacy": privacy}
        prediction = self._prediction(body.prediction.content) if body.prediction else []
        shared |= {"max_calls": None if body.parallel_tool_calls else 1, "prediction": prediction}
        shared |= {"spans": whole.spans, "positions": whole.positions}
        samplings = self._samplings(body, max_tokens, body.top_logprobs if body.logprobs else None, rules)
        allows = rules.allows if rules else None
        return [
            Answer(self.rules, prompt, sampling, new_parser(allows=allows), continues=bool(begun), **shared)
            for sampling in samplings
        ]

    def count_tokens(self, body: ChatBody) -> int:
        """Returns the length of a chat's prompt. One that is far too long is counted in pieces, and so only nearly."""
        chat = self._fitted(body)
        with _blaming("messages"):
            text = chat.text
            of_images = self._images.least_tokens(chat.files) if chat.files else 0
            if of_images > self.max_length or self._tokens_past_the_limit(text) is not None:
                return sum(self._tokens_by_piece(text)) + of_images
            if chat.files:
                return self._images.count_tokens(*chat)
            return len(chat.template.prompt(chat.turns, chat.tools))

    def _prompt(self, chat: _Chat, owner: Hashable) -> ChatPrompt:
        """One that is sure to be too long is refused before it is tokenized, and before any image is decoded."""
        text = chat.text
        self._check_text(text, "messages")
        if not chat.files:
            return ChatPrompt(chat.template.prompt(chat.turns, chat.tools))
        of_images = self._images.least_tokens(chat.files)
        least = of_images - len(chat.files) + len(chat.template.prompt(chat.turns, chat.tools))
        if least >= self.max_length:
            raise self._too_long("messages", least, f"about {least}, of which its images take {of_images}")
        return self._images.prompt(*chat, owner)

    def _as_rendered(self, prompt: ChatPrompt) -> list[bytes]:
        """Returns what the chat template has written for each token. The first of an image stands for all of it."""
        written = list(map(self.vocabulary.bytes_of, prompt.tokens))
        for place in prompt.images:
            written[place.start : place.stop] = [self._images.image_token.encode()] + [b""] * (len(place) - 1)
        return written

    def _effort(self, body: ChatBody) -> str | None:
        has_switch = body.chat_template_kwargs.keys() & {"enable_thinking", "reasoning_effort", *NO_REASONING}
        return body.reasoning_effort or (None if has_switch else self._reasoning_effort)

    def _fitted(self, body: ChatBody) -> _Chat:
        if body.images and self.no_images:
            raise ApiError(self.no_images, "messages")
        if not self.tokenizer.chat_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        if not body.add_generation_prompt and body.messages[-1].role != "assistant":
            raise ApiError(
                "add_generation_prompt=false needs a last message from the assistant.", "add_generation_prompt"
            )
        offered = [] if body.tool_choice == "none" else body.tools
        if offered and self._format.refusal:
            advice = "Start the server with --response-template, or send no tools."
            raise ApiError(f"This model's tool calls cannot be read: {self._format.refusal}. {advice}", "tools")
        tools = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in offered] or None
        conversations = self._format.conversations
        with _blaming("chat_template_kwargs"):
            variables = conversations.variables_for(self._effort(body)) | body.chat_template_kwargs
            template = self._format.template.having(**variables)
        with _blaming("messages"):
            files = _image_files(body)
            image_token = self._images.image_token if files else None
            return _Chat(template, *conversations.fitted(template, _turns(body), tools, image_token), files)

    def _rules(self, body: ChatBody, owner: Hashable, syntax: Syntax, prompt: list[int], place: Place) -> Rules | None:
        """Returns what a chat's answers are held to. They begin in this `place`."""
        wanted, choice = body.response_format, body.tool_choice
        tools = {name: tool for name, tool in _offered_tools(body).items() if choice in ("auto", "required", [name])}
        must_call = choice not in ("auto", "none")
        if must_call and not tools:
            raise ApiError("tool_choice asks for a tool that is not among the tools.", "tool_choice")
        grammars = Grammars(self.vocabulary, self._trials, owner, syntax)
        if place is Place.CALLS or (place is Place.REASONING and not syntax.reasoning):
            place = Place.CONTENT  # Only a response template can tell where that ends.
        if _is_forced(body):
            schema = wanted.json_schema.body if wanted.json_schema else {"type": "object"}
            is_off = self._effort(body) == "none" or self._format.has_closed_reasoning(prompt)
            may_reason = place is Place.REASONING or not is_off
            is_parallel = body.parallel_tool_calls and not isinstance(choice, list)
            with _blaming("tools" if must_call else "response_format"):
                return grammars.for_answer(None if must_call else schema, tools, is_parallel, place, may_reason)
        if not tools:
            return None
        try:
            if syntax.calls is None:
                raise ValueError("a strict tool needs a response template whose calls are JSON between two marks.")
            return grammars.for_free_calls(tools, body.parallel_tool_calls, place)
        except ValueError as error:
            if any(tool.is_strict for tool in tools.values()):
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

    def _tokens_by_piece(self, text: str) -> Iterator[int]:
        for start in range(0, len(text), _PIECE):
            yield len(self.tokenizer(text[start : start + _PIECE], verbose=False)["input_ids"])

    def _tokens_past_the_limit(self, text: str) -> int | None:
        """If a text is sure to be too long, returns its tokens up to little more than `max_length`. It stops there."""
        whole_pieces = text[: len(text) - len(text) % _PIECE]
        counts = itertools.accumulate(count - _SLACK for count in self._tokens_by_piece(whole_pieces))
        return next((count for count in counts if count > self.max_length), None)

    def _check_text(self, text: str, param: str) -> None:
        if (count := self._tokens_past_the_limit(text)) is not None:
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
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary_size:
            raise ApiError(f"{param} holds an id outside the vocabulary of {self._vocabulary_size} tokens.", param)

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
