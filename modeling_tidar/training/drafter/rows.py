"""The rows of `tidar train-drafter`: the user's prompts, then prompts that the backbone writes, and its answers."""

import itertools
import random
import zlib
from collections.abc import Callable
from pathlib import Path

from accelerate.utils import gather_object
from transformers import PreTrainedTokenizerBase, TrainingArguments

from ...data.batches import stops_of
from ...data.prompts import encode_prompt
from ...modeling_tidar import TiDARForCausalLM
from ..answers import AnswerFile
from ..logs import say
from ..recipe import DataSettings
from ..rows import Row, TrainingRows, answered
from .prompt_writer import PromptWriter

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

    The first process calls `after_round` at the end of each.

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
        after_round: Callable[[], None],
    ) -> None:
        self.model, self.tokenizer, self.data, self.args = model, tokenizer, data, args
        self._after_round = after_round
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
        """Every other prompt has the model think first, if its template has that switch."""
        texts = enumerate(self.writer.write(count, seed))
        prompts = (encode_prompt(self.tokenizer, text, enable_thinking=index % 2 == 0) for index, text in texts)
        return [prompt for prompt in prompts if 0 < len(prompt) <= self.room]

    def unseen_prompts(self) -> list[list[int]]:
        """Returns prompts that were not trained on."""
        return self.held_out or [ids for ids in self._written_prompts(HELD_OUT, 0) if tuple(ids) not in self.answers]

    def write(self, count: int, answer: Callable[[list[list[int]]], list[list[int]]]) -> int:
        """Has each process write up to `count` rows, by a function that answers prompts. Returns how many are new."""
        prompts = list(itertools.islice(self._waiting, count))
        if len(prompts) < count:
            prompts += self._written_prompts(count - len(prompts), next(self._seeds))
        unseen = [prompt for prompt in dict.fromkeys(map(tuple, prompts)) if prompt not in self.answers]
        prompts = [prompt for prompt in map(list, unseen) if prompt not in self.held_out]
        pairs = gather_object(list(zip(map(tuple, prompts), answer(prompts), strict=True)))
        new = {prompt: ids for prompt, ids in pairs if ids}
        self.answers.add(new, self.args.should_save)
        if self.args.should_save:
            self._after_round()
        return len(new)

    def check_not_empty(self) -> None:
        if not self.answers:
            raise ValueError(
                f"The model wrote no prompt that fits its {self.data.max_length} positions. Give --prompts."
            )

    def rows(self) -> list[Row]:
        return [answered(list(prompt), ids) for prompt, ids in self.answers.items()]
