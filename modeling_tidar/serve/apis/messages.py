"""Anthropic's /v1/messages."""

import itertools
import json
import secrets
from collections.abc import Iterator
from typing import Any

from anthropic import types
from starlette.responses import JSONResponse, Response

from ...chat.parsers import Part
from ..errors import ApiError
from .blocks import BlockReply, Json, dumped, listed
from .completions import new_call_id

_ERRORS = {401: "authentication", 403: "permission", 404: "not_found", 429: "rate_limit", 500: "api"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Claude Code starts its system prompt with such a block. It varies, and so would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"
_SIGNATURE = "unsigned"  # Clients send reasoning back only with one.


def error_of(error: ApiError) -> Json:
    """Returns an error in Anthropic's shape. Claude Code shortens its history on these very words."""
    message = "prompt is too long: {} tokens > {} maximum".format(*error.overflow) if error.overflow else str(error)
    return {
        "type": "error",
        "error": {"type": f"{_ERRORS.get(error.status, 'invalid_request')}_error", "message": message},
    }


def error_response(error: ApiError) -> Response:
    return JSONResponse(error_of(error), error.status, error.headers)


def _blocks(content: Any, param: str) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else listed(content, param)


def _text_of(block: Json) -> str:
    if block["type"] == "tool_reference":  # A client's search for tools gives these. The model sees all tools anyway.
        return f"The tool {block['tool_name']} can be called."
    if block["type"] != "text":
        refusal = f"This server cannot honour a block of the type {block['type']!r:.80}."
        raise ApiError(f"{refusal} It reads text and images, and no audio, video or documents.", "messages")
    return block["text"]


def _image(source: Json) -> Json:
    url = "data:;base64," + source["data"] if source["type"] == "base64" else None
    return {"type": "image_url", "image_url": url}


def _parts(blocks: list[Json]) -> list[Json]:
    """Returns content as the chat endpoint takes it. An empty line stands between two texts."""
    parts: list[Json] = []
    for are_images, run in itertools.groupby(blocks, lambda block: block["type"] == "image"):
        if are_images:
            parts += [_image(block["source"]) for block in run]
        elif text := "\n\n".join(text for text in map(_text_of, run) if not text.startswith(_BILLING)):
            parts.append({"type": "text", "text": text})
    return parts


def _messages(role: str, blocks: list[Json]) -> Iterator[Json]:
    """Yields the chat messages that one message stands for."""
    by_kind: dict[str, list[Json]] = {kind: [] for kind in ("tool_result", "tool_use", "thinking", "redacted_thinking")}
    rest: list[Json] = []
    for block in blocks:
        by_kind.get(block["type"], rest).append(block)
    for result in by_kind["tool_result"]:
        parts = _parts(_blocks(result.get("content"), "messages"))
        if result.get("is_error"):
            parts.insert(0, {"type": "text", "text": "Error: "})
        yield {"role": "tool", "tool_call_id": result["tool_use_id"], "content": parts}
    calls = [
        {"id": call["id"], "function": {"name": call["name"], "arguments": json.dumps(call["input"])}}
        for call in by_kind["tool_use"]
    ]
    if rest or not by_kind["tool_result"]:
        reasoning = "".join(block["thinking"] for block in by_kind["thinking"]) or None
        yield {"role": role, "content": _parts(rest), "reasoning_content": reasoning, "tool_calls": calls}


class Messages(BlockReply):
    same = ("stream", "max_tokens", "temperature", "top_p", "top_k", "cache_salt", "chat_template_kwargs")
    known = ("model", "messages", "system", "tools", "tool_choice", "stop_sequences", "thinking", "output_config")
    known += ("output_format", "metadata", "context_management", "cache_control")  # type: ignore[assignment]

    def _as_chat(self) -> Json:
        given, config = self._given, self._given.get("output_config") or {}
        self._id, self._content, self._finish = f"msg_{secrets.token_hex(12)}", list[Json](), ""
        system = _parts(_blocks(given.get("system"), "system"))
        messages = [{"role": "system", "content": system}] if system else []
        for message in listed(given["messages"], "messages"):
            messages += _messages(message["role"], _blocks(message["content"], "messages"))
        # A tool without a schema is one that Anthropic defines, such as its web search.
        tools = [tool for tool in listed(given.get("tools"), "tools") if "input_schema" in tool]
        choice, wanted = given.get("tool_choice") or {}, config.get("format") or given.get("output_format")
        named = {"type": "function", "function": {"name": choice.get("name")}}
        thinks = (given.get("thinking") or {}).get("type", "disabled") != "disabled"
        return {
            "messages": messages,
            "tools": [{"type": "function", "function": self._function(tool)} for tool in tools],
            "tool_choice": {"any": "required", "tool": named}.get(choice.get("type", ""), choice.get("type")),
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
            "response_format": wanted and {"type": "json_schema", "json_schema": {"schema": wanted["schema"]}},
            "reasoning_effort": (config.get("effort") or "medium") if thinks else "none",
            "stop": given.get("stop_sequences"),
            "user": (given.get("metadata") or {}).get("user_id"),
        }

    @staticmethod
    def _function(tool: Json) -> Json:
        described = {"name": tool["name"], "description": tool.get("description") or ""}
        return described | {"parameters": tool["input_schema"], "strict": tool.get("strict")}

    def _whole(self) -> Json:
        answer, is_over = self._answer, bool(self._finish)
        cached = answer.cached if is_over else 0
        stop = answer.stop if self._finish == "stop" and answer.stop else None
        counts = {"input_tokens": len(answer.prompt) - cached, "output_tokens": len(answer.tokens) * is_over}
        message: Json = {"id": self._id, "type": "message", "role": "assistant", "model": self._model}
        message |= {"stop_reason": "stop_sequence" if stop else _STOP_REASONS.get(self._finish), "stop_sequence": stop}
        usage = counts | {"cache_read_input_tokens": cached}
        return dumped(types.Message.model_validate(message | {"content": self._content, "usage": usage}))

    def _start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._whole()}

    def _keep_alive(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def _event(self, stage: str, **fields: Any) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._content), **fields}

    @staticmethod
    def _block(kind: str, text: str) -> Json:
        if kind == "reasoning":
            return dumped(types.ThinkingBlock(type="thinking", thinking=text, signature=text and _SIGNATURE))
        return dumped(types.TextBlock(type="text", text=text))

    def _open(self, kind: str) -> Iterator[Json]:
        yield self._event("start", content_block=self._block(kind, ""))

    def _add(self, kind: str, text: str) -> Iterator[Json]:
        name = "thinking" if kind == "reasoning" else "text"
        yield self._event("delta", delta={"type": f"{name}_delta", name: text})

    def _close(self, kind: str, text: str) -> Iterator[Json]:
        if kind == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")
        self._content.append(self._block(kind, text))

    def _call(self, call: Part) -> Iterator[Json]:
        block = dumped(types.ToolUseBlock(type="tool_use", id=new_call_id(), name=call.name, input=call.arguments))
        yield self._event("start", content_block=block | {"input": {}})
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": json.dumps(block["input"])})
        yield self._event("stop")
        self._content.append(block)

    def _end(self, finish: str) -> Iterator[Json]:
        self._finish = finish
        message = self._whole()
        delta = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": delta, "usage": message["usage"]}
        yield {"type": "message_stop"}

    def _fail(self, error: ApiError) -> Iterator[Json]:
        yield error_of(error)
