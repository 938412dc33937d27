"""Which tokens of a GGUF file are special, and which end an answer.

Many files state this in part or wrongly, so llama.cpp also knows tokens by their text. These are its rules.
"""

# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars.)

import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
# By tokenizer model, the ids that hold where a file states none.
_DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
# For each role that Transformers also has, its name there.
_NAMED_ROLES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
    "seperator": "sep_token",  # GGUF spells it so.
    "mask": "mask_token",
}
# The roles in filling in the middle, with the texts by which each is found where a file states no id.
_FIM_TEXTS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_OLDER_ROLES = {"prefix": "fim_pre", "suffix": "fim_suf", "middle": "fim_mid"}
_ROLES = (*_NAMED_ROLES, "eot", "eom", *_FIM_TEXTS, *_OLDER_ROLES)
ID_KEYS = {role: f"tokenizer.ggml.{role}_token_id" for role in _ROLES}

_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_END_TEXTS = (
    *("</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "[e~[", "<｜end▁of▁sentence｜>"),
    *("<|endoftext|>", "<|end_of_text|>", "<|end|>", "<|eot|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|im_end|>", "<|ifm|im_end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
)
# These are special in the originals. llama.cpp makes them user-defined only so that its parsers get to see them.
_HARMONY_MARKS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_GEMMA4_MARKS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')


class Tokens:
    """A file's tokens and their roles.

    Attributes:
        texts: The text of each id. The rows that only pad the embeddings are left out, as in the original.
        ids: The id of each text.
        roles: The id for each role that has one, such as "bos".
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        texts = metadata["tokenizer.ggml.tokens"]
        self._types = metadata.get("tokenizer.ggml.token_type") or [_NORMAL] * len(texts)
        defaults = _DEFAULT_IDS.get(metadata["tokenizer.ggml.model"], {})
        self.roles = {role: index for role, index in defaults.items() if index < len(texts)}
        for role, key in ID_KEYS.items():
            if metadata.get(key, -1) in range(len(texts)):
                self.roles[_OLDER_ROLES.get(role, role)] = metadata[key]

        count = len(texts)
        while count and self._types[count - 1] == _UNUSED and count - 1 not in self.roles.values():
            count -= 1
        self.texts = [text or f"[EMPTY_{index}]" for index, text in enumerate(texts[:count])]
        self.ids = {text: index for index, text in enumerate(self.texts)}

        self._found_fim = {}
        for role, candidates in _FIM_TEXTS.items():
            found = [self.ids[text] for text in candidates.split() if text in self.ids]
            if found and role not in self.roles:
                self._found_fim[role] = found[0]
        self.roles |= self._found_fim

    def _ids_of(self, *texts: str) -> set[int]:
        return {self.ids[text] for text in texts if text in self.ids}

    def _plain_words(self) -> set[int]:
        """In Gemma 4, `</s>` closes an HTML tag."""
        return self._ids_of("</s>") if "<|tool_response>" in self.ids else set()

    def ends(self) -> set[int]:
        """Returns the ids that end an answer."""
        ends = self._ids_of(*_END_TEXTS) | {self.roles[role] for role in _END_ROLES if role in self.roles}
        if self._ids_of("<|call|>", "<|calls|>") and self._ids_of("<|return|>", "<|flush|>"):
            ends -= self._ids_of("<|end|>")  # In harmony it ends one message, and an answer has several.
        return ends - self._plain_words()

    def _special(self) -> set[int]:
        special = {index for index in range(len(self.texts)) if self._types[index] in (_UNKNOWN, _CONTROL)}
        special |= self._ids_of(*_END_TEXTS, *_HARMONY_MARKS) | set(self._found_fim.values())
        special |= {index for index in self._ids_of(*_GEMMA4_MARKS) if self._types[index] == _USER_DEFINED}
        # A chat template writes these as text. Some old files give them the type of a word, and others have no types.
        stated = {self.roles[role] for role in _NAMED_ROLES if role in self.roles and ID_KEYS[role] in self._metadata}
        for index in stated:
            if self._types[index] == _USER_DEFINED or re.fullmatch(r"<.+>|\[.+\]", self.texts[index]):
                special.add(index)
        return special - self._plain_words()

    def added(self) -> list[AddedToken]:
        """Returns the tokens that are found in a text before it is cut into words."""
        special = self._special()
        user_defined = {index for index in range(len(self.texts)) if self._types[index] == _USER_DEFINED}
        # No key says which tokens swallow the white space after them. llama.cpp goes by the model's name.
        is_phi3 = bool(re.search("phi-?3", str(self._metadata.get("general.name", "")).lower()))
        added = []
        for index in sorted(special | (user_defined - self._plain_words())):
            text = self.texts[index]
            strips = is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(text, rstrip=strips, normalized=False, special=index in special))
        return added

    def named(self) -> dict[str, str]:
        """Returns `bos_token` and its like. A word gets no such name, as Transformers would make it special."""
        special = self._special()
        roles = (role for role in _NAMED_ROLES if self.roles.get(role) in special)
        return {_NAMED_ROLES[role]: self.texts[self.roles[role]] for role in roles}
