"""OpenAI's /v1/responses, without stored state."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from openai.types import responses as types
from starlette.responses import Response

from ...chat.parsers import Part
from ..errors import ApiError
from .blocks import BlockReply, Json, dumped, listed
from .completions import new_call_id

_STORED = "previous_response_id", "conversation", "prompt", "background"
_MORE_TOOLS = "additional_tools"  # Codex sends its tools as such an item of the input.
# The parameters that stand for a custom tool's free text.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def _part(part: Json) -> Json:
    if part["type"] == "input_image":
        return {"type": "image_url", "image_url": part.get("image_url")}
    return part | {"type": "text"} if part["type"].endswith("_text") else part


def _content(content: Any) -> Any:
    """Returns content as the chat endpoint takes it, which refuses any part that is no text and no image."""
    return list(map(_part, content)) if isinstance(content, list) else content


def _flat_name(item: Json) -> str:
    return "__".join(filter(None, [item.get("namespace"), item["name"]]))


def _messages(items: list[Json]) -> Iterator[Json]:
    """Yields a message for each item."""
    for item in items:
        kind = item.get("type") or "message"
        if kind == "message":
            yield {"role": item["role"], "content": _content(item["content"])}
        elif kind == "reasoning":
            text = "".join(part["text"] for part in item.get("content") or item.get("summary") or ())
            yield {"role": "assistant", "reasoning_content": text}
        elif kind in ("function_call", "custom_tool_call"):
            arguments = item["arguments"] if kind == "function_call" else json.dumps({"input": item["input"]})
            call = {"id": item["call_id"], "function": {"name": _flat_name(item), "arguments": arguments}}
            yield {"role": "assistant", "tool_calls": [call]}
        elif kind in ("function_call_output", "custom_tool_call_output"):
            yield {"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])}
        elif kind != _MORE_TOOLS:
            raise ApiError(f"This server cannot honour an item of the type {kind!r:.80}.", "input")


def _joined(messages: Iterator[Json]) -> Iterator[Json]:
    """Makes one turn of the assistant's reasoning, text and calls."""
    for is_answer, run in itertools.groupby(messages, lambda message: message["role"] == "assistant"):
        if not is_answer:
            yield from run
            continue
        turn: Json = {"role": "assistant", "content": [], "reasoning_content": "", "tool_calls": []}
        for message in run:
            if isinstance(text := message.get("content"), str):
                message["content"] = [{"type": "text", "text": text}]
            turn |= {name: turn[name] + value for name, value in message.items() if name != "role"}
        yield turn | {"reasoning_content": turn["reasoning_content"] or None}


class Responses(BlockReply):
    same = ("stream", "temperature", "top_p", "parallel_tool_calls", "user", "safety_identifier", "cache_salt")
    same += ("top_k", "min_p", "seed", "chat_template_kwargs")  # type: ignore[assignment]
    known = ("model", "input", "instructions", "tools", "tool_choice", "text", "reasoning", "max_output_tokens")
    known += ("store", "include", "metadata", "prompt_cache_key", "service_tier", *_STORED)  # type: ignore[assignment]
    echoed = ("tools", "tool_choice")

    def _as_chat(self) -> Json:
        given = self._given
        for name in filter(given.get, _STORED):
            message = f"This server stores nothing, so it cannot honour the field {name!r}. Send the whole input."
            raise ApiError(message, name, code="unsupported_parameter")
        self._id, self._began = f"resp_{secrets.token_hex(12)}", int(time.time())
        self._numbers, self._output, self._finish = itertools.count(), list[Json](), ""
        items = (
            [{"role": "user", "content": text}] if isinstance(text := given["input"], str) else listed(text, "input")
        )
        holders = [given, *(item for item in items if item.get("type") == _MORE_TOOLS)]
        tools = [tool for holder in holders for tool in listed(holder.get("tools"), "tools")]
        self._tools = {_flat_name(tool): tool for tool in self._callable(tools)}
        first = [{"role": "system", "content": given["instructions"]}] if given.get("instructions") else []
        wanted, choice = (given.get("text") or {}).get("format"), given.get("tool_choice")
        if wanted and wanted["type"] == "json_schema":
            wanted = {"type": "json_schema", "json_schema": {"schema": wanted["schema"]}}
        if isinstance(choice, dict) and choice["type"] in ("function", "custom"):
            choice = {"type": "function", "function": {"name": _flat_name(choice)}}
        return {
            "messages": [*first, *_joined(_messages(items))],
            "tools": [{"type": "function", "function": self._function(*tool)} for tool in self._tools.items()],
            "tool_choice": choice,
            "response_format": wanted,
            "reasoning_effort": (given.get("reasoning") or {}).get("effort"),
            "max_tokens": given.get("max_output_tokens"),
        }

    def _callable(self, tools: list[Json], namespace: str | None = None) -> Iterator[Json]:
        """Yields the tools that the client runs. Those that OpenAI would run, such as its web search, are left out."""
        for tool in tools:
            if tool["type"] == "namespace":
                yield from self._callable(listed(tool["tools"], "tools"), tool["name"])
            elif tool["type"] in ("function", "custom"):
                yield tool | {"namespace": namespace}

    @staticmethod
    def _function(name: str, tool: Json) -> Json:
        parameters = _FREE_TEXT if tool["type"] == "custom" else tool.get("parameters")
        described = {"name": name, "description": tool.get("description") or "", "parameters": parameters}
        return described | {"strict": tool.get("strict")}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _whole(self, status: str | None = None) -> Json:
        status = status or ("incomplete" if self._finish == "length" else "completed")
        echoed = {"tools": self._given.get("tools") or [], "tool_choice": self._given.get("tool_choice") or "auto"}
        response = {"id": self._id, "object": "response", "created_at": self._began, "model": self._model} | echoed
        response |= {"status": status, "output": [*self._output], "parallel_tool_calls": self.body.parallel_tool_calls}
        if status in ("completed", "incomplete"):
            answer = self._answer
            response["usage"] = {
                "input_tokens": len(answer.prompt),
                "output_tokens": len(answer.tokens),
                "total_tokens": len(answer.prompt) + len(answer.tokens),
                "input_tokens_details": {"cached_tokens": answer.cached, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": sum(bool(thought) for thought, _ in answer.pieces)},
            }
        return response | {"incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None}

    def _start(self) -> Iterator[Json]:
        yield self._event("created", response=self._whole("in_progress"))
        yield from self._keep_alive()

    def _keep_alive(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self._whole("in_progress"))

    @property
    def _place(self) -> Json:
        """Where the open item is."""
        return {"item_id": f"{self._id}_{len(self._output)}", "output_index": len(self._output)}

    def _item(self, kind: str, text: str | None) -> Json:
        """Returns the open item, with its `text` once that is whole."""
        fields: Json = {"id": self._place["item_id"], "status": "in_progress" if text is None else "completed"}
        fields["content"] = [] if text is None else [self._part(kind, text)]
        if kind == "reasoning":
            return dumped(types.ResponseReasoningItem(type="reasoning", summary=[], **fields))
        return dumped(types.ResponseOutputMessage(type="message", role="assistant", **fields))

    @staticmethod
    def _part(kind: str, text: str) -> Json:
        if kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return dumped(types.ResponseOutputText(type="output_text", text=text, annotations=[]))

    def _open(self, kind: str) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=len(self._output), item=self._item(kind, None))
        yield self._event("content_part.added", **self._place, content_index=0, part=self._part(kind, ""))

    def _of_text(self, kind: str, stage: str, **fields: Any) -> Json:
        fields |= {} if kind == "reasoning" else {"logprobs": []}
        return self._event(f"{self._part(kind, '')['type']}.{stage}", **self._place, content_index=0, **fields)

    def _add(self, kind: str, text: str) -> Iterator[Json]:
        yield self._of_text(kind, "delta", delta=text)

    def _close(self, kind: str, text: str) -> Iterator[Json]:
        yield self._of_text(kind, "done", text=text)
        yield self._event("content_part.done", **self._place, content_index=0, part=self._part(kind, text))
        yield self._done(self._item(kind, text))

    def _done(self, item: Json) -> Json:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _call(self, call: Part) -> Iterator[Json]:
        tool = self._tools.get(call.name, {"type": "function", "name": call.name, "namespace": None})
        fields = {"id": self._place["item_id"], "call_id": new_call_id(), "name": tool["name"]}
        fields |= {"namespace": tool["namespace"]} if tool["namespace"] else {}
        if tool["type"] == "custom":
            key, stem, text = "input", "custom_tool_call_input", str(call.arguments.get("input", ""))
            item = dumped(types.ResponseCustomToolCall(type="custom_tool_call", input=text, **fields))
        else:
            key, stem, text = "arguments", "function_call_arguments", call.text
            item = dumped(types.ResponseFunctionToolCall(type="function_call", arguments=text, **fields))
        yield self._event("output_item.added", output_index=len(self._output), item=item | {key: ""})
        yield self._event(f"{stem}.delta", **self._place, delta=text)
        yield self._event(f"{stem}.done", **self._place, name=tool["name"], **{key: text})
        yield self._done(item | {"status": "completed"})

    def _end(self, finish: str) -> Iterator[Json]:
        self._finish = finish
        yield self._event((response := self._whole())["status"], response=response)

    def _fail(self, error: ApiError) -> Iterator[Json]:
        told = {"code": error.code or "server_error", "message": str(error)}
        yield self._event("failed", response=self._whole("failed") | {"error": told})

    def refusal(self, error: ApiError) -> Response:
        """Codex knows that it must shorten its history only from such an event."""
        if not (self.body.stream and error.overflow):
            raise error
        return Response(self._lines([*self._start(), *self._fail(error)]), media_type="text/event-stream")
