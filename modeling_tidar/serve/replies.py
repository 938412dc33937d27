"""Writes the deltas of a request's choices in OpenAI's types: whole, or as a stream of chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from openai import BaseModel
from openai.types import Completion, CompletionChoice, CompletionUsage
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from .choice import Choice
from .delta import Call, Delta, Logprob

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends in its place.


def _finite(value: float) -> float:
    return value if value > _LEAST_LOGPROB else _LEAST_LOGPROB


class Reply(ABC):
    """The answer to one request.

    Args:
        model: The model's name.
        choices: Those of each prompt follow each other.
        n: How many each prompt has.
        bytes_of: Returns the bytes of a token.
    """

    prefix: str

    def __init__(self, model: str, choices: list[Choice], n: int, bytes_of: Callable[[int], bytes]) -> None:
        self.choices, self._n, self._bytes_of = choices, n, bytes_of
        self._head: dict[str, Any] = {"id": self.prefix + secrets.token_hex(12), "created": int(time.time())}
        self._head["model"] = model

    def usage(self) -> CompletionUsage:
        """Counts each prompt once. Call it after the last delta."""
        firsts, all_ = self.choices[:: self._n], [choice.usage for choice in self.choices]
        read, written = sum(len(choice.prompt) for choice in firsts), sum(own.written for own in all_)
        guesses = {
            "accepted_prediction_tokens": sum(own.accepted for own in all_),
            "rejected_prediction_tokens": sum(own.rejected for own in all_),
        }
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        cached = {"cached_tokens": sum(choice.usage.cached for choice in firsts)}
        return CompletionUsage.model_validate(
            counts | {"prompt_tokens_details": cached, "completion_tokens_details": guesses}
        )

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> BaseModel:
        """Returns the answer, given the only delta of each choice."""

    @abstractmethod
    def chunks(self, index: int, delta: Delta, is_first: bool, **more: Any) -> Iterator[BaseModel]:
        """Yields the chunks for a delta of the choice at `index`. `more` goes into each."""

    @abstractmethod
    def usage_chunk(self) -> BaseModel: ...


def _call(call: Call) -> dict[str, Any]:
    # Mistral's chat template takes only ids of nine letters and digits.
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


class ChatReply(Reply):
    prefix = "chatcmpl-"

    def _token(self, token: int, value: float) -> dict[str, Any]:
        raw = self._bytes_of(token)
        return {"token": raw.decode(errors="backslashreplace"), "bytes": list(raw), "logprob": _finite(value)}

    def _logprobs(self, index: int, logprobs: list[Logprob]) -> dict[str, Any] | None:
        if self.choices[index].sampling.logprobs is None:
            return None
        content = [
            self._token(own.token, own.value) | {"top_logprobs": [self._token(*pair) for pair in own.top]}
            for own in logprobs
        ]
        return {"content": content, "refusal": None}

    def whole(self, deltas: list[Delta]) -> ChatCompletion:
        choices = []
        for index, delta in enumerate(deltas):
            message: dict[str, Any] = {"role": "assistant", "content": delta.content, "refusal": None}
            if delta.calls:
                message |= {"content": delta.content or None, "tool_calls": list(map(_call, delta.calls))}
            if delta.reasoning:
                message["reasoning_content"] = delta.reasoning
            logprobs = self._logprobs(index, delta.logprobs)
            choices.append({"index": index, "message": message, "logprobs": logprobs, "finish_reason": delta.finish})
        answer = {"object": "chat.completion", "choices": choices, "usage": self.usage()}
        return ChatCompletion.model_validate(self._head | answer)

    def _chunk(self, choices: list[dict[str, Any]], **more: Any) -> ChatCompletionChunk:
        chunk = {"object": "chat.completion.chunk", "choices": choices, **more}
        return ChatCompletionChunk.model_validate(self._head | chunk)

    def chunks(self, index: int, delta: Delta, is_first: bool, **more: Any) -> Iterator[ChatCompletionChunk]:
        calls = [_call(call) | {"index": call.number} for call in delta.calls]
        parts = {"content": delta.content, "reasoning_content": delta.reasoning, "tool_calls": calls}
        new = {name: part for name, part in parts.items() if part}
        choice = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
        if is_first:
            yield self._chunk([choice | {"delta": {"role": "assistant", "content": ""}}], **more)
        if new or delta.logprobs:
            yield self._chunk([choice | {"delta": new, "logprobs": self._logprobs(index, delta.logprobs)}], **more)
        if delta.finish:
            yield self._chunk([choice | {"finish_reason": delta.finish}], **more)

    def usage_chunk(self) -> ChatCompletionChunk:
        return self._chunk([], usage=self.usage())


class CompletionReply(Reply):
    """`prompts` has the text of each prompt. With `echo`, an answer starts with it."""

    prefix = "cmpl-"

    def __init__(self, *arguments: Any, prompts: list[str], echo: bool) -> None:
        super().__init__(*arguments)
        self._prompts, self._echo = prompts, echo

    def _name(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="backslashreplace")

    def _choice(self, index: int, delta: Delta, is_first: bool) -> CompletionChoice:
        prompt, logprobs = self._prompts[index // self._n], None
        if self.choices[index].sampling.logprobs is not None:
            logprobs = {
                "tokens": [self._name(own.token) for own in delta.logprobs],
                "token_logprobs": [_finite(own.value) for own in delta.logprobs],
                "text_offset": [len(prompt) + own.offset for own in delta.logprobs],
                "top_logprobs": [
                    {self._name(token): _finite(value) for token, value in [*own.top, (own.token, own.value)]}
                    for own in delta.logprobs
                ],
            }
        text = prompt * (self._echo and is_first) + delta.content
        choice = CompletionChoice.model_validate(
            {"index": index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish or "stop"}
        )
        # The type is that of a whole answer. Within a stream, the reason is null.
        return choice if delta.finish else choice.model_copy(update={"finish_reason": None})

    def _completion(self, choices: list[CompletionChoice], **more: Any) -> Completion:
        return Completion(object="text_completion", choices=choices, **self._head, **more)

    def whole(self, deltas: list[Delta]) -> Completion:
        choices = [self._choice(index, delta, is_first=True) for index, delta in enumerate(deltas)]
        return self._completion(choices, usage=self.usage())

    def chunks(self, index: int, delta: Delta, is_first: bool, **more: Any) -> Iterator[Completion]:
        yield self._completion([self._choice(index, delta, is_first)], **more)

    def usage_chunk(self) -> Completion:
        return self._completion([], usage=self.usage())
