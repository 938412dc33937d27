"""Writes the deltas of a request's answers in OpenAI's dialect: whole, or as a stream of chunks."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeAlias

from starlette.responses import JSONResponse

from ...chat.answer import Answer, Delta, Logprob
from ...chat.parsers import Part
from ..errors import ApiError
from .fields import Body, CompletionBody

Json: TypeAlias = dict[str, Any]


class Reply:
    """The response to one request, from the `model` of that name. `bytes_of` returns what a token stands for."""

    def __init__(self, body: Body, answers: list[Answer], model: str, bytes_of: Callable[[int], bytes]) -> None:
        self._body, self._answers, self._bytes_of = body, answers, bytes_of
        if isinstance(body, CompletionBody):
            prefix, kind = "cmpl-", "text_completion"
        else:
            prefix, kind = "chatcmpl-", "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {"id": prefix + secrets.token_hex(12), "object": kind, "created": int(time.time()), "model": model}

    def whole(self, deltas: dict[Answer, Delta]) -> JSONResponse:
        """Returns the response without a stream, given the only delta of each answer."""
        choices = [choice for answer in self._answers for choice in self._choices(answer, deltas[answer], True)]
        return JSONResponse(self._head | {"choices": choices, "usage": self._usage()})

    async def events(self, deltas: AsyncIterator[tuple[Answer, Delta] | None]) -> AsyncIterator[str]:
        """Yields the server-sent events of a stream. A None among the deltas becomes a comment that keeps it alive."""
        has_usage, begun = self._body.stream_options.include_usage, set[Answer]()
        chunk = self._head | ({"usage": None} if has_usage else {})
        try:
            async for item in deltas:
                if item is None:
                    yield ": keep-alive\n\n"
                    continue
                answer, delta = item
                choices = self._choices(answer, delta, answer not in begun)
                yield "".join(_event(chunk | {"choices": [choice]}) for choice in choices)
                begun.add(answer)
        except ApiError as error:
            yield _event(error.body())
        else:
            yield (_event(chunk | {"choices": [], "usage": self._usage()}) if has_usage else "") + "data: [DONE]\n\n"

    def _usage(self) -> Json:
        """Counts tokens, those of each prompt once. Call it after the last delta."""
        answers, firsts = self._answers, self._answers[:: self._body.n]
        num_prompt_tokens = sum(len(answer.prompt) for answer in firsts)
        num_output_tokens = sum(len(answer.tokens) for answer in answers)
        accepted, guesses = sum(answer.accepted for answer in answers), sum(answer.guesses for answer in answers)
        details = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": guesses - accepted}
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_output_tokens,
            "total_tokens": num_prompt_tokens + num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(answer.cached for answer in firsts)},
            "completion_tokens_details": details,
        }

    def _choices(self, answer: Answer, delta: Delta, is_first: bool) -> Iterator[Json]:
        """Yields the choice of each chunk for a delta. Without a stream, that is one."""
        body, index = self._body, self._answers.index(answer)
        choice = {"index": index, "logprobs": None, "finish_reason": delta.finish}
        has_logprobs = answer.sampling.logprobs is not None
        if isinstance(body, CompletionBody):
            prompt = body.prompt[index // body.n]
            if not isinstance(prompt, str):
                prompt = answer.rules.tokenizer.decode(prompt) if has_logprobs or (body.echo and is_first) else ""
            logprobs = self._completion_logprobs(delta.logprobs, len(prompt)) if has_logprobs else None
            yield choice | {"text": prompt * (body.echo and is_first) + delta.content, "logprobs": logprobs}
            return
        logprobs = self._chat_logprobs(delta.logprobs) if has_logprobs else None
        calls = [_call(call) | ({"index": number} if body.stream else {}) for number, call in delta.calls.items()]
        parts = {"content": delta.content, "reasoning_content": delta.reasoning, "tool_calls": calls}
        new = {name: part for name, part in parts.items() if part}
        if not body.stream:
            message = {"role": "assistant", "content": None if calls else "", "refusal": None} | new
            yield choice | {"message": message, "logprobs": logprobs}
            return
        if is_first:
            yield choice | {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        if new or delta.logprobs:
            yield choice | {"delta": new, "logprobs": logprobs, "finish_reason": None}
        if delta.finish:
            yield choice | {"delta": {}}

    def _name(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="backslashreplace")

    def _chat_logprobs(self, logprobs: list[Logprob]) -> Json:
        def item(token: int, value: float) -> Json:
            return {"token": self._name(token), "bytes": list(self._bytes_of(token)), "logprob": value}

        content = [item(one.token, one.value) | {"top_logprobs": [item(*top) for top in one.top]} for one in logprobs]
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, logprobs: list[Logprob], start: int) -> Json:
        tops = [[*logprob.top, (logprob.token, logprob.value)] for logprob in logprobs]
        return {
            "tokens": [self._name(logprob.token) for logprob in logprobs],
            "token_logprobs": [logprob.value for logprob in logprobs],
            "text_offset": [start + logprob.offset for logprob in logprobs],
            "top_logprobs": [{self._name(token): value for token, value in top} for top in tops],
        }


def new_call_id() -> str:
    return secrets.token_hex(5)[:9]  # Mistral's chat template takes only ids of nine letters and digits.


def _call(call: Part) -> Json:
    return {"id": new_call_id(), "type": "function", "function": {"name": call.name, "arguments": call.text}}


def _event(chunk: Json) -> str:
    # It stays ASCII, since a client that splits lines as Python does would split an event at U+2028.
    return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"
