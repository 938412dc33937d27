"""What /v1/responses and /v1/messages share: a request becomes a chat's, and its answer a run of blocks."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, Self

import pydantic
from starlette.responses import JSONResponse, Response

from ...chat.answer import Answer, Delta
from ...chat.parsers import Part
from ..errors import ApiError
from .fields import ChatBody, note_ignored

Json = dict[str, Any]


def listed(value: Any, param: str) -> list[Json]:
    """Returns a list of objects, or refuses what is none. Null is an empty one."""
    if not isinstance(value := value or [], list) or not all(isinstance(item, dict) for item in value):
        raise ApiError(f"{param} must be a list of objects.", param)
    return value


def dumped(value: pydantic.BaseModel) -> Json:
    return value.model_dump(mode="json", exclude_unset=True)


class BlockReply(ABC):
    """One request in such an API, and then its response.

    Attributes:
        body: The request for the chat endpoint that it stands for.
    """

    # The fields that the chat endpoint takes as they are, and the others that `_as_chat` reads or that change nothing.
    same: tuple[str, ...]
    known: tuple[str, ...]
    # The fields that the response repeats.
    echoed: tuple[str, ...] = ()

    def __init__(self, given: Json, model: str) -> None:
        self._given, self._model = given, model
        note_ignored(self._given.keys() - {*self.same, *self.known, *ChatBody.refused})
        same = {name: self._given.get(name) for name in (*self.same, *ChatBody.refused)}
        try:
            self.body = ChatBody.checked(same | self._as_chat())
        except (AttributeError, LookupError, TypeError) as error:
            raise ApiError(f"The request lacks a field, or has one of another type: {error}") from None
        self._given = {name: given[name] for name in given.keys() & self.echoed}  # The rest may hold large images.
        self._answer: Any = None

    def answering(self, answers: list[Answer]) -> Self:
        (self._answer,) = answers
        return self

    @abstractmethod
    def _as_chat(self) -> Json:
        """Returns the fields of the chat request that need translating."""

    # Each of these yields events. A block's kind is "reasoning" or "content".

    @abstractmethod
    def _start(self) -> Iterable[Json]: ...

    @abstractmethod
    def _open(self, kind: str) -> Iterable[Json]: ...

    @abstractmethod
    def _add(self, kind: str, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def _close(self, kind: str, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def _call(self, call: Part) -> Iterable[Json]: ...

    @abstractmethod
    def _end(self, finish: str) -> Iterable[Json]: ...

    @abstractmethod
    def _fail(self, error: ApiError) -> Iterable[Json]: ...

    @abstractmethod
    def _keep_alive(self) -> Iterable[Json]: ...

    @abstractmethod
    def _whole(self) -> Json:
        """Returns the response, once the answer has ended."""

    _kind, _texts = "", list[str]()

    def _events(self, delta: Delta) -> Iterator[Json]:
        for kind, text in (("reasoning", delta.reasoning), ("content", delta.content)):
            if text:
                yield from self._turn_to(kind)
                self._texts.append(text)
                yield from self._add(kind, text)
        if delta.calls or delta.finish:
            yield from self._turn_to("")
        for call in delta.calls.values():
            yield from self._call(call)
        if delta.finish:
            yield from self._end(delta.finish)

    def _turn_to(self, kind: str) -> Iterator[Json]:
        if kind != self._kind:
            yield from self._close(self._kind, "".join(self._texts)) if self._kind else ()
            self._kind, self._texts = kind, []
            yield from self._open(kind) if kind else ()

    def whole(self, deltas: dict[Answer, Delta]) -> Response:
        for _ in self._events(deltas[self._answer]):
            pass
        return JSONResponse(self._whole())

    async def events(self, deltas: AsyncIterator[tuple[Answer, Delta] | None]) -> AsyncIterator[str]:
        yield self._lines(self._start())
        try:
            async for item in deltas:
                yield self._lines(self._keep_alive() if item is None else self._events(item[1]))
        except ApiError as error:
            yield self._lines(self._fail(error))

    @staticmethod
    def _lines(events: Iterable[Json]) -> str:
        lines = []
        for event in events:
            data = json.dumps(event, separators=(",", ":"))
            lines.append(f"event: {event['type']}\ndata: {data}\n\n")
        return "".join(lines)

    def refusal(self, error: ApiError) -> Response:
        """Returns the response to a request that was understood, and cannot be answered."""
        raise error
