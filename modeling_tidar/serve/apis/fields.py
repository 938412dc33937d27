"""A request in OpenAI's dialect. A field that is not named here is ignored, and null is the same as leaving it out."""

import json
import logging
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core
from pydantic import Field

from ..errors import ApiError
from ..limits import check_json, too_deep
from .content import InlineImage, parts_of, text_of

logger = logging.getLogger(__name__)
_logged: set[str] = set()
_MOST_LOGGED = 256
MAX_CHOICES = 32
MAX_TOOLS = 1024
_Schema = dict[str, Any]
_Count = Annotated[int, Field(ge=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_TopCount = Annotated[int, Field(ge=0, le=20)]
_TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def note_ignored(names: Collection[str]) -> None:
    """Logs the name of each unknown field, the first time that it comes."""
    for name in names:
        if name[:100] not in _logged and len(_logged) < _MOST_LOGGED:
            _logged.add(name[:100])
            logger.warning("Ignoring the unknown field %r.", name[:100])


def _unlimited(value: Any) -> Any:
    return None if type(value) is int and value == -1 else value


_Limit = Annotated[_Count | None, pydantic.BeforeValidator(_unlimited)]


class _Object(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    # Fields that are known to change nothing, and so are not logged.
    ignored: ClassVar[tuple[str, ...]] = ()
    # Fields that would change the answer and that we cannot honour, with the values that ask for nothing.
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()} | cls.refused.keys()
        note_ignored(given.keys() - known - {*cls.ignored})
        active = ((name, given.get(name)) for name in sorted(known))
        return {name: value for name, value in active if value is not None and value not in cls.refused.get(name, ())}


class _Called(_Object):
    ignored = ("parsed_arguments",)
    name: str
    arguments: str


class _ToolCall(_Object):
    ignored = ("index",)
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Called


class Message(_Object):
    # Clients send an answer back as they got it.
    ignored = ("annotations", "parsed", "reasoning")
    refused = {"audio": (), "function_call": (), "images": ([],)}  # Ollama's clients send images so.
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[str | InlineImage], pydantic.PlainValidator(parts_of)] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: Annotated[list[_ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None

    @pydantic.model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise ValueError(f"a {self.role} message needs content, and cannot have tool_calls")
        if self.images and self.role not in ("user", "tool"):
            raise ValueError("only a user's message or a tool's result can hold an image")
        return self

    @property
    def images(self) -> list[InlineImage]:
        return [part for part in self.content or () if isinstance(part, InlineImage)]


class _Function(_Object):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
    description: str | None = None
    parameters: _Schema | None = None
    strict: bool = False


class Tool(_Object):
    type: Literal["function"]
    function: _Function


class _JsonSchema(_Object):
    ignored = ("name", "description", "strict")
    body: _Schema = Field({"type": "object"}, alias="schema")


class _ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @pydantic.model_validator(mode="after")
    def _has_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the field json_schema goes with the type 'json_schema', and only with it")
        return self


class _Prediction(_Object):
    type: Literal["content"]
    content: Annotated[str, pydantic.PlainValidator(text_of)]


class _StreamOptions(_Object):
    ignored = ("include_obfuscation",)
    include_usage: bool = False


class Body(_Object):
    """What both endpoints take. `top_k`, `min_p` and `repetition_penalty` are Transformers' settings."""

    refused = {
        # Those of llama.cpp and vLLM.
        **dict.fromkeys(("grammar", "json_schema", "regex", "ebnf", "structured_outputs", "structural_tag"), ("",)),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "chat_template"), ("",)),
        **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "bad_words", "logits_processors", "lora"), ([],)),
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "min_tokens"), (0,)),
        **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), (1,)),
        **{"use_beam_search": (False,), "truncate_prompt_tokens": (), "top_n_sigma": (0, -1), "n_predict": (-1,)},
    }
    model: str | None = None
    max_tokens: _Limit = None
    ignore_eos: bool = False
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None  # llama.cpp's name for it.
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    logit_bias: Annotated[dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[_Stop], Field(max_length=16, fail_fast=True), pydantic.BeforeValidator(_listed)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # Requests that differ in one of these share no cached prefix.
    user: str | None = None
    safety_identifier: str | None = None
    cache_salt: Annotated[str, Field(min_length=1)] | None = None

    @property
    def images(self) -> list[InlineImage]:
        return []

    @classmethod
    def checked(cls, given: dict[str, Any]) -> Self:
        """Raises `ApiError`, which names the first field at fault."""
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            raise _explained(error.errors(include_input=False)[0]) from None


def json_of(raw: bytes | bytearray) -> dict[str, Any]:
    """Returns a request's JSON object, or raises `ApiError`."""
    try:
        given = pydantic_core.from_json(raw, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep(None) from None
        hint = " It may hold half of a character, such as \\ud83d alone." * ("escape" in str(error))
        raise ApiError(f"The body is not JSON: {error}.{hint}") from None
    if not isinstance(given, dict):
        raise ApiError("The body must be a JSON object.")
    check_json(given | {"prompt": None})  # A prompt may have any number of token ids.
    return given


def _explained(fault: Any) -> ApiError:
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"])[1:200]
    if fault["type"] == "extra_forbidden":
        return ApiError(f"This server cannot honour the field {param!r}.", param, code="unsupported_parameter")
    if fault["type"] == "missing":
        return ApiError(f"The field {param!r} is missing.", param, code="missing_required_parameter")
    reason = "must be an object" if fault["type"] == "model_type" else fault["msg"].removeprefix("Value error, ")
    return ApiError(f"{param}: {reason}.", param, code="invalid_value")


def _tool_choice(value: Any) -> Any:
    """Returns one of the modes, or the name of the one tool in a list."""
    function = value.get("function") if isinstance(value, dict) and value.get("type") == "function" else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        return [function["name"]]
    if value not in ("none", "auto", "required"):
        raise ValueError(f"must be 'none', 'auto', 'required' or a function, got {json.dumps(value):.80}")
    return value


class ChatBody(Body):
    ignored = (
        *("metadata", "store", "service_tier"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    refused = Body.refused | {
        **{"best_of": (1,), "echo": (False,), "documents": ([],)},
        **dict.fromkeys(("audio", "moderation", "web_search_options"), ()),
        **{"modalities": (["text"],), "verbosity": ("medium",), "functions": ([],), "function_call": ("none",)},
    }
    messages: Annotated[list[Message], Field(min_length=1, max_length=4096, fail_fast=True)]
    max_completion_tokens: _Limit = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Annotated[str | list[str], pydantic.BeforeValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    prediction: _Prediction | None = None

    @property
    def images(self) -> list[InlineImage]:
        return [image for message in self.messages for image in message.images]


def _prompts(value: Any) -> Any:
    """Returns a list of prompts, each of them a text or a list of token ids."""
    is_one = not isinstance(value, list) or (value and type(value[0]) is int)
    prompts = [value] if is_one else value
    for prompt in prompts:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and {*map(type, prompt)} <= {int})):
            raise ValueError("must be a text, a list of token ids, or a list of either")
    return prompts


class CompletionBody(Body):
    ignored = ("metadata",)
    refused = Body.refused | {"suffix": ("",)}
    prompt: Annotated[list[Any], Field(min_length=1, max_length=MAX_CHOICES), pydantic.BeforeValidator(_prompts)]
    best_of: _Count | None = None
    echo: bool = False
    logprobs: _TopCount | None = None
