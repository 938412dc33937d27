"""Reads prompts, and turns them into tokens the same way for training, generating and benchmarks."""

from typing import cast

from transformers import PreTrainedTokenizerBase

from .tables import columns_of, file_format, find_column, open_table, require_column, text_of


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str, chat: bool = True) -> list[int]:
    """Returns the prompt as a user's turn, or as plain text where there is no chat template."""
    if chat and tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        return cast(list[int], tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False))
    return tokenizer(prompt, verbose=False)["input_ids"]


def read_prompts(source: str, column: str) -> list[tuple[str, str]]:
    """Returns the (category, prompt) of each row, empty ones too. A text file has a prompt on each line."""
    rows = open_table(source, [column])
    column = "text" if file_format(source) == "text" else require_column(rows, column, source)
    category = find_column(columns_of(rows), "category")
    return [
        (text_of(row.get(category), "category", number).strip().lower(), text_of(row[column], column, number))
        for number, row in enumerate(rows)
    ]
