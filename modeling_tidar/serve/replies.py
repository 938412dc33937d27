"""Writes the deltas of a request's answers in OpenAI's dialect: whole, or as a stream of chunks."""

import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from .answer import Answer, Delta, Logprob
from .fields import Body, CompletionBody
from .parsers import Part

Json: TypeAlias = dict[str, Any]
_MIN_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends in its place.


def _finite(value: float) -> float:
    return value if value > _MIN_LOGPROB else _MIN_LOGPROB


def _call(call: Part) -> Json:
    # Mistral's chat template takes only ids of nine letters and digits.
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": {"name": call.name, "arguments": call.text}}


def usage(body: Body, answers: list[Answer]) -> Json:
    """Counts tokens, those of each prompt once. Call it after the last delta."""
    firsts = answers[:: body.n]
    prompt, completion = sum(len(answer.prompt) for answer in firsts), sum(len(answer.tokens) for answer in answers)
    accepted, guesses = sum(answer.accepted for answer in answers), sum(answer.guesses for answer in answers)
    details = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": guesses - accepted}
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(answer.cached for answer in firsts)},
        "completion_tokens_details": details,
    }


def head(body: Body, model: str) -> Json:
    """Returns the fields that a response, or each of its chunks, starts with."""
    if isinstance(body, CompletionBody):
        prefix, kind = "cmpl-", "text_completion"
    else:
        prefix, kind = "chatcmpl-", "chat.completion.chunk" if body.stream else "chat.completion"
    return {"id": prefix + secrets.token_hex(12), "object": kind, "created": int(time.time()), "model": model}


def choices(
    body: Body, answer: Answer, index: int, delta: Delta, is_first: bool, bytes_of: Callable[[int], bytes]
) -> Iterator[Json]:
    """Yields the choice of each chunk for a delta of the answer at `index`. Without a stream, that is one."""
    choice = {"index": index, "logprobs": None, "finish_reason": delta.finish}
    has_logprobs = answer.sampling.logprobs is not None
    if isinstance(body, CompletionBody):
        prompt = body.prompt[index // body.n]
        if not isinstance(prompt, str):
            prompt = answer.rules.tokenizer.decode(prompt) if has_logprobs or (body.echo and is_first) else ""
        logprobs = _completion_logprobs(delta.logprobs, len(prompt), bytes_of) if has_logprobs else None
        yield choice | {"text": prompt * (body.echo and is_first) + delta.content, "logprobs": logprobs}
        return
    logprobs = _chat_logprobs(delta.logprobs, bytes_of) if has_logprobs else None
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


def _chat_logprobs(logprobs: list[Logprob], bytes_of: Callable[[int], bytes]) -> Json:
    def item(token: int, value: float) -> Json:
        raw = bytes_of(token)
        return {"token": raw.decode(errors="backslashreplace"), "bytes": list(raw), "logprob": _finite(value)}

    content = [
        item(token, value) | {"top_logprobs": [item(*pair) for pair in top]} for token, _, value, top in logprobs
    ]
    return {"content": content, "refusal": None}


def _completion_logprobs(logprobs: list[Logprob], start: int, bytes_of: Callable[[int], bytes]) -> Json:
    def name(token: int) -> str:
        return bytes_of(token).decode(errors="backslashreplace")

    tops = [[*logprob.top, (logprob.token, logprob.value)] for logprob in logprobs]
    return {
        "tokens": [name(logprob.token) for logprob in logprobs],
        "token_logprobs": [_finite(logprob.value) for logprob in logprobs],
        "text_offset": [start + logprob.offset for logprob in logprobs],
        "top_logprobs": [{name(token): _finite(value) for token, value in top} for top in tops],
    }
