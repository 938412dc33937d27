"""The rows of `tidar train-drafter`: the user's prompts, then prompts that the backbone writes, and its answers."""

import itertools
import random
import zlib
from pathlib import Path

from accelerate.utils import gather_object
from transformers import PreTrainedTokenizerBase, TrainingArguments

from ..data.batches import stops_of
from ..data.prompts import encode_prompt
from ..packaged.model import TiDARForCausalLM
from .answers import AnswerFile, answer, batch_size_on
from .logs import say
from .prompt_writer import PromptWriter
from .recipe import DataSettings
from .rows import Row, TrainingRows, answered

# The most prompts that are kept from training, to measure the drafter on. They are at most a fifth of the user's.
HELD_OUT = 16


def given_prompts(rows: TrainingRows, model: TiDARForCausalLM, tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    """Returns the different prompts of a user's file, in a random order that is always the same."""
    prompts = list(dict.fromkeys(tuple(row["input_ids"]) for row in rows.tokenized(tokenizer, stops_of(model))))
    rows.report(say)
    if not prompts:
        raise ValueError(f"{rows.data.source} gives no prompts.")
    random.Random(0).shuffle(prompts)
    return list(map(list, prompts))


class DrafterRows:
    """Writes rows in rounds, in all processes at once, and keeps them in the file at `path`.

    Attributes:
        held_out: Prompts that get no row. They are the user's, if there are enough to spare.
        answers: The answer to each prompt so far.
    """

    def __init__(
        self,
        model: TiDARForCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        given: list[list[int]],
        data: DataSettings,
        args: TrainingArguments,
        path: Path,
    ) -> None:
        self.model, self.tokenizer, self.data, self.args = model, tokenizer, data, args
        self.room = data.max_length - data.max_new_tokens
        self.writer = PromptWriter(model, tokenizer, self.room)
        count = min(HELD_OUT, len(given) // 5)
        with args.main_process_first(local=False):
            self.answers = AnswerFile(path)
        self.held_out = given[:count]
        waiting = [prompt for prompt in given[count:] if tuple(prompt) not in self.answers]
        self._waiting = iter(waiting[args.process_index :: args.world_size])
        # The seeds follow from the drafter, so that a job that goes on from it writes other rows than the last.
        first = 1 + zlib.crc32(str(model.drafter.mask_embeddings.weight.tolist()).encode()) // 2
        self._seeds = itertools.count(first + len(self.answers) * args.world_size + args.process_index, args.world_size)

    def _written_prompts(self, count: int, seed: int) -> list[list[int]]:
        prompts = (encode_prompt(self.tokenizer, text) for text in self.writer.write(count, seed))
        return [prompt for prompt in prompts if 0 < len(prompt) <= self.room]

    def unseen_prompts(self) -> list[list[int]]:
        """Returns prompts that were not trained on."""
        return self.held_out or [ids for ids in self._written_prompts(HELD_OUT, 0) if tuple(ids) not in self.answers]

    def write(self, count: int) -> int:
        """Has each process write up to `count` rows. Returns how many are new."""
        prompts = list(itertools.islice(self._waiting, count))
        if len(prompts) < count:
            prompts += self._written_prompts(count - len(prompts), next(self._seeds))
        written = answer(self.model, prompts, self.data.max_new_tokens, batch_size_on(self.model.device))
        pairs = gather_object(list(zip(map(tuple, prompts), written, strict=True)))
        new = {prompt: ids for prompt, ids in pairs if prompt not in self.answers and list(prompt) not in self.held_out}
        self.answers.add(new, self.args.should_save)
        return len(new)

    def rows(self) -> list[Row]:
        return [answered(list(prompt), ids) for prompt, ids in self.answers.items()]
