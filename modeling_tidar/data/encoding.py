"""Turns a chat into token ids, so that only the chat template can write a control token.

`apply_chat_template` renders one text and tokenizes it, so a message that spells `<|im_end|>` would end its turn. Here
such a spelling is *escaped*: a random number stands after its first character, and has it tokenized as ordinary text.
"""

import contextlib
import itertools
import re
import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jinja2
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

from .text import token_ids

Messages = Sequence[dict[str, Any]]
# The fields of an assistant's message that hold what a model wrote.
_GENERATED = ("content", "reasoning_content", "reasoning", "thinking")
# Such as `<think>` and `[/THINK]`. Some templates write them into each answer, but they mark no turn.
_THINKING_TAG = r"(?i)[<\[][^\s<>\[\]]*think[^\s<>\[\]]*[>\]]"


def _any_of(words: Collection[str]) -> str:
    """Returns a regex for the longest of the words. It is a trie, so that a thousand words are as quick as one."""
    groups = itertools.groupby(sorted(filter(None, words)), lambda word: word[0])
    branches = [re.escape(first) + _any_of([word[1:] for word in group]) for first, group in groups]
    return f"(?:{'|'.join(branches) or '(?!)'})" + "?" * ("" in words)


def _plain_chats(tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns the text of the short chats that the template takes. It shows what marks a turn, and what an image."""
    orders = ("system", "user"), ("user", "assistant", "user"), ("user", "assistant", "tool")
    chats: list[list[dict[str, Any]]] = [[{"role": role, "content": "a"} for role in roles] for roles in orders]
    chats.append([{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}])
    text = ""
    for turns in chats:
        with contextlib.suppress(jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError):
            text += str(tokenizer.apply_chat_template(turns, tokenize=False))
    return text


class ChatEncoder:
    """Escapes and tokenizes chats for one tokenizer. It never changes the tokenizer, and any thread may call it.

    Control tokens are the special tokens, and the added tags that mark a turn or that look like `<|name|>`. Other added
    tags, such as `<code>` and `<think>`, are words. An assistant's text keeps the control tokens that mark no turn.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self._added = tokenizer, tokenizer.added_tokens_decoder
        # Digits pass unchanged through a template's `trim`, `tojson` and `upper`.
        self._escape = f"{secrets.randbelow(10**16):016}"
        chats = re.sub(_THINKING_TAG, "", _plain_chats(tokenizer))
        template_text = f"{chats} {getattr(tokenizer, 'chat_control_tokens', '')}"
        self._controls = {
            token.content: index
            for index, token in self._added.items()
            if len(token.content) > 1
            if token.special
            or re.fullmatch(r"<[|\uff5c].+>", token.content)
            or (token.content in template_text and re.search(r"[^\w\s]", token.content))
        }
        self._control = re.compile(_any_of(self._controls))
        # A template may join two texts or delete a part of one, so each character that could open a tag is escaped.
        openers = {name[0] for name in self._controls if re.match(r"[^\w\s]", name)}
        self._in_input = re.compile(f"{_any_of(openers)}|(?={self._control.pattern}).", re.DOTALL)
        named = tokenizer.special_tokens_map.values()
        edges = [name for name in self._controls if name in chats or name in named]
        self._in_answer = re.compile(f"(?={_any_of(edges)}).", re.DOTALL)

    def _escaped(self, value: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(value, dict):
            return {self._escaped(key, pattern): self._escaped(item, pattern) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item, pattern) for item in value]
        return pattern.sub(rf"\g<0>{self._escape}", value) if isinstance(value, str) else value

    def is_control(self, token: int) -> bool:
        return token in self._added and self._added[token].content in self._controls

    def hiding(self, text: str, words: Collection[str]) -> str:
        """Returns a text in which a template cannot find these words. `encode` still gives their tokens."""
        return self._escaped(text, re.compile(f"(?={_any_of(words)}).", re.DOTALL))

    def escaped_message(self, message: dict[str, Any]) -> dict[str, Any]:
        """Returns a message with each of its texts escaped."""
        generated = _GENERATED if message.get("role") == "assistant" else ()
        answer = {key: self._escaped(message[key], self._in_answer) for key in generated if key in message}
        return self._escaped(message, self._in_input) | answer

    def render(self, template: Callable[[Messages, Any], str], messages: Messages, tools: Any) -> str:
        """Returns `template(messages, tools)`, with the control tokens escaped that came from those two."""
        inputs = list(map(self.escaped_message, messages)), self._escaped(tools, self._in_input)
        escaped = template(*inputs)
        if inputs == (messages, tools):
            return escaped
        # gpt-oss's template refuses a text that spells its control tokens, unless they are escaped.
        with contextlib.suppress(ValueError, jinja2.TemplateError):
            text = template(messages, tools)
            if self._control.findall(escaped) == self._control.findall(text):
                return text
        return self._rewritten(escaped, lambda name, is_text: name[0] + self._escape * is_text + name[1:])

    def _rewritten(self, text: str, rewrite: Callable[[str, bool], str]) -> str:
        """Removes all escapes, and replaces each control token by `rewrite(token, whether it was escaped)`."""
        parts = text.split(self._escape)
        escapes = set(itertools.accumulate(map(len, parts[:-1])))
        return self._control.sub(lambda found: rewrite(found[0], found.start() + 1 in escapes), "".join(parts))

    def encode(self, text: str) -> list[int]:
        """Returns the ids of a text from `render`. No special token is added."""
        if not self.tokenizer.is_fast:  # Cut in two, a token's text cannot be matched.
            return [index for part in text.split(self._escape) for index in token_ids(self.tokenizer, part).tolist()]
        if self._escape not in text:
            ids, controls = token_ids(self.tokenizer, text).tolist(), set(self._controls.values())
            # A normalizer can make a control token of other characters, such as full-width ones.
            if sum(index in controls for index in ids) <= len(self._control.findall(text)):
                return ids
        return self._ids_under_aliases(text)

    def _ids_under_aliases(self, text: str) -> list[int]:
        """Tokenizes with a twin of the tokenizer, which knows the control tokens only by names that no user can guess.

        The text stays in one piece, so spaces and merges around a control token come out as they do in the original.
        """
        stock = self.tokenizer.backend_tokenizer
        twin = Tokenizer(stock.model)
        twin.normalizer, twin.pre_tokenizer = stock.normalizer, stock.pre_tokenizer
        aliases = {name: f"<{self._escape}{index}>" for name, index in self._controls.items()}
        names = {index: aliases.get(token.content, token.content) for index, token in self._added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        twin.add_tokens([AddedToken(names[i], **{f: getattr(t, f) for f in flags}) for i, t in self._added.items()])
        meanings = {twin.token_to_id(name): [index] for index, name in names.items()}
        # A vocabulary may also hold a control token as an ordinary word. That is spelled letter by letter.
        for name, index in self._controls.items():
            if index != self.tokenizer.unk_token_id and stock.model.token_to_id(name) == index:
                meanings[index] = [token.id for letter in name for token in stock.model.tokenize(letter)]
        ids = twin.encode(self._rewritten(text, lambda name, is_text: name if is_text else aliases[name])).ids
        return [meant for index in ids for meant in meanings.get(index, [index])]
