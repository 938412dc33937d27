"""Finds the tokens that a model would see before each answer of a chat, and those that it would write.

A chat template renders a finished chat, which is not what the model saw on the way: it may drop earlier reasoning,
move the system prompt, or leave out what the generation prompt ends with. So each answer is rendered by itself.
"""

import itertools
import json
import re
from collections.abc import Callable, Collection

from transformers import PreTrainedTokenizerBase

from .chats import ASKING, Chat, Turn
from .rendering import MARK, Template
from .text import special_tokens_around, token_ids

_THOUGHT_END = "</think>"


def _without_calls(turn: Turn) -> Turn:
    return {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": turn["content"] or ""}


def _shared_length(texts: list[str]) -> int:
    """Returns the length of what all texts start with. It does not end inside a tag."""
    same = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return len(re.sub(r"[<\[][^\s<>\[\]]*\Z", "", "".join(letters[0] for letters in same)))


class ChatTokens:
    """Applies a tokenizer's chat template.

    Args:
        tokenizer: Without a template it takes only one prompt and its answer, as plain text.
        stops: The tokens at which the model's `generate` ends, besides the tokenizer's end-of-text token.
        note: Is told whatever a user should know, as often as it comes up.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: Collection[int], note: Callable[[str], None]) -> None:
        self.tokenizer, self._note, self._template = tokenizer, note, Template(tokenizer)
        self._render, self._encode = self._template.render, self._template.encoder.encode
        self.end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._stops = {*stops, *self.end}
        self._markers = {*tokenizer.added_tokens_decoder, *self._stops}
        self._before, self._after = special_tokens_around(tokenizer)
        self._checked = {"user", "assistant"}

    def fitted(self, chat: Chat) -> Chat:
        """Returns the chat with its tool calls in a form that the template shows. Call it before the other methods."""
        if not self.tokenizer.chat_template:
            if chat.tools or [turn["role"] for turn in chat.turns] not in (["user"], ["user", "assistant"]):
                raise ValueError("the tokenizer has no chat template, so a row can hold only a prompt and its answer.")
            return chat
        if any("tool_calls" in turn for turn in chat.turns):
            chat = Chat(self._showing_calls(chat), chat.tools)
        self._check_shown(chat)
        return chat

    def _showing_calls(self, chat: Chat) -> list[Turn]:
        if turns := self._template.showing_calls(chat):
            return turns
        self._note("The chat template does not show tool calls, so the answers that make one are not trained on.")
        return [_without_calls(turn) | {"weight": 0} if "tool_calls" in turn else turn for turn in chat.turns]

    def _check_shown(self, chat: Chat) -> None:
        """Notes the tools and the roles that the template passes over. Each is tried once."""
        asked = [index + 1 for index, turn in enumerate(chat.turns) if turn["role"] != "assistant"]
        turns = chat.turns[: max(asked, default=1)]
        if chat.tools and "tools" not in self._checked:
            self._checked.add("tools")
            if not self._template.shows_tools(turns, chat.tools):
                self._note("The chat template does not show tools, so the model does not see them.")
        for role in {turn["role"] for turn in turns} - self._checked:
            self._checked.add(role)
            if not self._template.shows_role(turns, chat.tools, role):
                self._note(f"The chat template does not show {role!r} messages, so the model does not see them.")
            elif role not in (*ASKING, "system", "developer"):
                self._note(f"The role {role!r} is not known. Its messages are seen by the model, and not trained on.")

    def prompt(self, chat: Chat, index: int) -> list[int]:
        """Returns what the model sees when it is to write the turn at `index`."""
        if not self.tokenizer.chat_template:
            return self._before + token_ids(self.tokenizer, chat.turns[0]["content"]).tolist() + self._after
        return self._template.prompt(chat.turns[:index], chat.tools)

    def exchange(self, chat: Chat, index: int) -> tuple[list[int], list[int]]:
        """Returns the prompt of the answer at `index`, and that answer up to the token that ends it."""
        if not self.tokenizer.chat_template:
            return self.prompt(chat, index), self._encode(chat.turns[index]["content"]) + self.end
        before = self._render(chat.turns[:index], chat.tools, True)
        through = self._render(chat.turns[: index + 1], chat.tools)
        text = through[len(before) :] if through.startswith(before) else self._diverging(chat, index)
        answer = self._template.encoder.escaped_message(chat.turns[index])
        text = self._with_thoughts(before, text, answer)
        # Alone, a text may get a space in front. After the prompt, it may merge with the prompt's last token.
        prompt = self._encode(before)
        for lead in (before, "\n", self.tokenizer.eos_token or "", ""):
            start, ids = prompt if lead is before else self._encode(lead), self._encode(lead + text)
            if ids[: len(start)] == start:
                break
        return prompt, self._ended(ids[len(start) :], answer)

    def _diverging(self, chat: Chat, index: int) -> str:
        """Returns an answer's text where the finished chat does not start with the answer's prompt."""
        *earlier, asking, answer = chat.turns[: index + 1]
        earlier.append(asking | {"content": MARK})
        endings: tuple[list[Turn], ...] = ([], [answer], [{"role": "assistant", "content": MARK}])
        texts = [self._render(earlier + ending, chat.tools, not ending) for ending in endings]
        if not all(MARK in text for text in texts):
            raise ValueError(f"the chat template does not show the {asking['role']!r} message before an answer.")
        tails = [text.partition(MARK)[2] for text in texts]
        return tails[1][_shared_length(tails) :]

    def _with_thoughts(self, before: str, written: str, answer: Turn) -> str:
        """Puts back the reasoning that a template drops even from the newest answer, though the model writes it."""
        if _THOUGHT_END in written or _THOUGHT_END not in str(self.tokenizer.chat_template):
            return written
        if before.rstrip().endswith(_THOUGHT_END):  # Thinking is switched off.
            return written
        opening = "" if before.rstrip().endswith("<think>") else "<think>\n"
        thoughts, end, _ = (answer["content"] or "").rpartition(_THOUGHT_END)
        if end:
            return opening + thoughts.lstrip().removeprefix("<think>").lstrip("\n") + end + written
        if thoughts := answer.get("reasoning_content") or answer.get("thinking") or answer.get("reasoning"):
            return f"{opening}{thoughts}\n{_THOUGHT_END}\n\n{written}"
        if not opening:
            self._note("The generation prompt ends in <think>, and answers without reasoning follow it directly.")
        return written

    def _ended(self, answer: list[int], turn: Turn) -> list[int]:
        """Cuts off what a template adds after the token at which the model stops."""
        # The answer's text may spell a stop token that the template never writes, and that is therefore not escaped.
        spelled = sum(token in self._stops for token in self._encode(json.dumps(turn, ensure_ascii=False, default=str)))
        if stops := [index for index, token in enumerate(answer) if token in self._stops][spelled:]:
            return answer[: stops[0] + 1]
        last = len(answer)
        while last and (answer[last - 1] in self._markers or not self._text_of(answer[last - 1]).strip()):
            last -= 1
        if not (markers := [index for index in range(last, len(answer)) if answer[index] in self._markers]):
            return answer + self.end
        if answer[markers[-1]] not in self._stops:
            name = self._text_of(answer[markers[-1]])
            self._note(f"The chat template ends an answer with {name!r}, which is not among the model's eos_token_id.")
        return answer[: markers[-1] + 1]

    def _text_of(self, token: int) -> str:
        return str(self.tokenizer.decode(token, clean_up_tokenization_spaces=False))
