"""Reads prompts, and turns them into tokens the same way for training, generating and benchmarks."""

from transformers import PreTrainedTokenizerBase

from .files import file_format
from .rendering import Template
from .tables import cell_of, in_row, open_table, text_of


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str, chat: bool = True, **variables: bool) -> list[int]:
    """Returns the prompt as a user's turn, or as plain text where there is no chat template to get the `variables`."""
    if chat and tokenizer.chat_template:
        return Template(tokenizer, **variables).prompt([{"role": "user", "content": prompt}], None)
    return tokenizer(prompt, verbose=False)["input_ids"]


def read_prompts(source: str, column: str) -> list[tuple[str, str]]:
    """Returns the (category, prompt) of each row, empty ones too. A text file has a prompt on each line."""
    table = open_table(source, [column])
    column = "text" if file_format(source) == "text" else table.require(column)
    prompts = []
    for number, row in enumerate(table):
        with in_row(number):
            category, prompt = (text_of(cell_of(row, name), name) for name in ("category", column))
        prompts.append((category.strip().lower(), prompt))
    return prompts
