"""All that one model's tokenizer tells about chats: how they become prompts, and how its answers are read."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing import ResponseParser

from ..data.rendering import Template
from .conversation import Conversations
from .discovery import Discovery
from .known import HERMES
from .parsers import CallCheck, Parser, SyntaxParser
from .probe import Probe
from .response_templates import ResponseTemplate, TemplateParser, calls_in, reasoning_in
from .scanner import Place, Scanner
from .schemas import Schema
from .syntax import Syntax

_ENDING_TOKENS = 64  # What a chat template writes of an answer's reasoning lies within this many.


def check_response_template(template: ResponseTemplate) -> None:
    """Raises `ValueError` for a faulty one."""
    ResponseParser(template, "")


class ChatFormat:
    """Any thread may call it.

    Args:
        tokenizer: The model's.
        end_tokens: Those at which the model stops.
        response_template: Takes the place of the tokenizer's, and of what the chat template shows.

    Attributes:
        syntax: How the model writes. Its `calls` are None if only a response template can read them, or nothing can.
        refusal: Why the model cannot be given tools, if it cannot.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        end_tokens: Collection[int],
        response_template: ResponseTemplate | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self.template = Template(tokenizer)
        probe = Probe(self.template)
        ids = set(tokenizer.get_vocab().values())
        end_marks = [self._decode([token]) for token in end_tokens if token in ids]
        self.syntax, self.refusal = Discovery(probe, end_marks).read()
        self._response_template = response_template or getattr(tokenizer, "response_template", None)
        if self._response_template:
            self._follow(self._response_template, may_stand_in=probe.shows_calls and not response_template)
        self.conversations = Conversations(probe, self.syntax)

    def _follow(self, template: ResponseTemplate, may_stand_in: bool) -> None:
        """Goes by a response template. Where that reads the syntax which the chat template shows, ours may stand in.

        Ours is then the safer, since a template's regexes cut a string at a mark that it holds.
        """
        check_response_template(template)
        shown = self.syntax
        self.syntax = replace(shown, reasoning=reasoning_in(template) or shown.reasoning)
        if "tool_calls" in template["fields"]:
            self.syntax = replace(self.syntax, calls=calls_in(template, shown.calls))
            self.refusal = ""
            if may_stand_in and shown.calls and self.syntax.calls is shown.calls:
                self._response_template = None

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def syntax_for(self, has_tools: bool, is_forced: bool = False) -> Syntax:
        """Returns the syntax of one answer. Where no tool is offered, what looks like a call is text.

        Where the model's way to call is not known, a grammar that `is_forced` on it can still have it use Hermes'.
        """
        if not has_tools:
            return replace(self.syntax, calls=None)
        return replace(self.syntax, calls=HERMES) if is_forced and not self.syntax.calls else self.syntax

    def has_closed_reasoning(self, prompt: list[int]) -> bool:
        return Scanner(self.syntax).has_closed_reasoning(self._decode(prompt[-_ENDING_TOKENS:]))

    def parser(
        self,
        prompt: list[int],
        tools: Mapping[str, Schema] | None = None,
        syntax: Syntax | None = None,
        begun: str = "",
        is_json: bool = False,
        allows: CallCheck | None = None,
    ) -> Parser:
        """Returns the parser for the answer to a prompt, which may end with text that the answer has `begun` with."""
        tools = tools or {}
        syntax = syntax or self.syntax_for(bool(tools))
        if template := self._response_template:
            reads_calls = "tool_calls" in template["fields"] and syntax.calls is self.syntax.calls
            if reads_calls or not tools:
                return TemplateParser(template, self._decode(prompt), tools, bool(begun), is_json)
        if syntax == Syntax() and not is_json:
            return Parser()
        scanner = Scanner(syntax)
        place = Place.START if begun else scanner.place_after(self._decode(prompt[-_ENDING_TOKENS:]))
        return SyntaxParser(scanner, tools, place, begun, is_json, allows)
