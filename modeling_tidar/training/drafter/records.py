"""Records: the model's answers, with the hidden state and the likeliest tokens from which each token was picked.

The previous-token head learns from these alone, so a pass over them takes its time and not the model's.
"""

import itertools
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...drafting.options import NO_GUESSES
from ...drafting.proposer import Outcome
from ...engine.prefix_cache.privacy import Privacy
from ...engine.request import Request
from ...engine.row import Prompt
from ...engine.scheduler import Policy
from ...generation.batch import sampler_for
from ...modeling_tidar import TiDARForCausalLM
from ..answers import greedy_config
from ..logs import say

_LIKELY = 8  # How many of the likeliest tokens are recorded.
_PREFILL = 512  # The most prompt tokens in a step. That keeps the progress bar moving.


def bytes_per_token(width: int) -> int:
    return 2 * width + 4 * (_LIKELY + 1) + 1


class _Answer:
    """What each step gave one request."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.states: list[Tensor] = []
        self.likely: list[list[int]] = []

    def add(self, outcome: Outcome) -> None:
        likely = [token for token, _ in outcome.output.likely[0]]
        self.tokens += outcome.new_tokens
        self.states.append(outcome.output.states[0].to("cpu", torch.bfloat16, copy=True))
        self.likely.append((likely + outcome.new_tokens * _LIKELY)[:_LIKELY])


class Records:
    """The records in a folder, which has a file for each batch of answers. They stay on disk, mapped into memory.

    Attributes:
        files: The tensors of each file, which have a line for each token: `tokens`, `states`, `likely`, and `goes_on`,
            which is whether the next line is of the same answer.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, list[dict[str, Tensor]]()
        for path in sorted(folder.glob("*.safetensors")):
            try:
                self.files.append(load_file(path))
            except SafetensorError:
                say(f"Passing over {path}: it is cut short or damaged.")

    @property
    def tokens(self) -> int:
        return sum(len(file["tokens"]) for file in self.files)

    @torch.no_grad()
    def write(
        self, model: TiDARForCausalLM, prompts: list[list[int]], max_new_tokens: int, goes_on: Callable[[int], bool]
    ) -> list[list[int]]:
        """Records and returns a greedy answer to each prompt.

        After each step, `goes_on` gets the tokens of all records. If it returns False, the answers end there.
        """
        config = greedy_config(model, max_new_tokens)
        answers = {}
        for prompt in prompts:
            sampler = sampler_for(model.parts, prompt, config, None)
            answers[Request([Prompt(prompt, prompt, privacy=Privacy())], sampler, NO_GUESSES, likely=_LIKELY)] = (
                _Answer()
            )
        engine = model.runtime.engine(NO_GUESSES, "auto", Policy(max_prefill=_PREFILL))
        before = self.tokens
        for request in answers:
            engine.add(request)
        while stepped := engine.step():
            for request in stepped:
                if request.error:
                    raise ValueError(f"The backbone could not answer a prompt: {request.error}")
                if request.outcomes:
                    answers[request].add(request.outcomes.pop())
            if not goes_on(before + sum(len(answer.tokens) for answer in answers.values())):
                break
        self._save([answer for answer in answers.values() if answer.tokens])
        return [answer.tokens for answer in answers.values()]

    def _save(self, answers: list[_Answer]) -> None:
        if not answers:
            return
        tensors = {
            "tokens": torch.tensor([token for answer in answers for token in answer.tokens], dtype=torch.int32),
            "states": torch.stack([state for answer in answers for state in answer.states]),
            "likely": torch.tensor([ids for answer in answers for ids in answer.likely], dtype=torch.int32),
            "goes_on": torch.cat([torch.arange(len(answer.tokens)).flip(0) > 0 for answer in answers]),
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        paths = (self.folder / f"{number:06}.safetensors" for number in itertools.count(len(self.files)))
        path = next(path for path in paths if not path.exists())
        save_file(tensors, unfinished := self.folder / "unfinished")
        self.files.append(load_file(unfinished.replace(path)))
