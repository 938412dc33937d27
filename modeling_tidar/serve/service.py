"""Writes choices with one engine: lets them in, shares their prefixes, and hands out their deltas."""

import logging
import queue
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..data.batches import stops_of
from ..engine.engine import Engine
from ..engine.request import Request
from ..engine.row import Prompt
from ..engine.sampler import Sampler
from ..generation.batch import MAX_PREFILL
from ..packaged.model import TiDARForCausalLM
from .choice import Choice
from .delta import Delta
from .prefixes import Prefixes, shared_length
from .sampling import new_sampler

logger = logging.getLogger(__name__)
# On a CPU, reading this many tokens of a prompt holds up the rows that are writing for about ten steps.
_CPU_CHUNK = 384
# A choice waits for another to read their common start, if that saves it this many tokens.
_WORTH_WAITING = 32


@dataclass(eq=False)
class _Job:
    """A choice within the service. One that `runs_alone` was in a step that failed as a whole."""

    choice: Choice
    text: np.ndarray
    sampler: Sampler | None = None
    guesses: int = 0
    runs_alone: bool = False


class Service:
    """Any thread may call `submit` and `wake`. One thread, the one that loaded the model, calls the rest.

    Args:
        model: Its generation config gives the end-of-text tokens, the way to draft and the defaults of sampling.
        tokenizer: Its end-of-text token ends an answer too.
        rows: The most choices that are written at once. Others wait.
        cache_bytes: The memory for finished rows. With 0, no prompt reuses another's cache.
        cache_rows: The most finished rows to keep.

    Attributes:
        forwards: The number of steps so far.
    """

    def __init__(
        self,
        model: TiDARForCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        rows: int,
        cache_bytes: float,
        cache_rows: int = 256,
    ) -> None:
        self.model, self.tokenizer, self.rows = model, tokenizer, rows
        self.options, self.runner_name = model._read_options(model.generation_config)
        self.ends = stops_of(model) | ({tokenizer.eos_token_id} - {None})
        added = tokenizer.added_tokens_decoder
        self._special = {*tokenizer.all_special_ids, *(token for token, own in added.items() if own.special)}
        self._cache_bytes, self._cache_rows = cache_bytes, cache_rows
        self._inbox: queue.SimpleQueue[list[Choice]] = queue.SimpleQueue()
        self._waiting: list[_Job] = []
        self._running: dict[Request, _Job] = {}
        self._ended: list[Choice] = []
        self.forwards = 0
        self._start_engine()
        self.limits, self.runner_name = self._engine.runner.limits, self._engine.runner.name

    def _start_engine(self) -> None:
        model = self.model
        runner = model._runners.new(model._parts, self.runner_name)
        chunk = _CPU_CHUNK if model.device.type == "cpu" else MAX_PREFILL
        # No client waits for another's answer, so a row that lags is favoured only in proportion.
        self._engine = Engine(runner, model._costs(runner, self.options), chunk, chunk, fairness=1)
        self.prefixes = Prefixes(runner, self._cache_bytes, self._cache_rows)

    @property
    def running(self) -> int:
        return len(self._running)

    def submit(self, choices: Iterable[Choice]) -> None:
        self._inbox.put(list(choices))

    def wake(self) -> None:
        """Ends the wait of `step`."""
        self._inbox.put([])

    def step(self) -> list[tuple[Choice, Delta]]:
        """Waits until there is work, and runs one forward. Returns the deltas that are due."""
        self._receive()
        self._admit()
        stepped = self._run() if self._running else []
        choices, self._ended = dict.fromkeys(stepped + self._ended), []
        return [(choice, delta) for choice in choices if (delta := choice.take())]

    def _receive(self) -> None:
        """Takes in what was submitted, and lets go of what was cancelled."""
        must_wait = not (self._waiting or self._running)
        while must_wait or not self._inbox.empty():
            self._waiting += [_Job(choice, np.array(choice.prompt)) for choice in self._inbox.get()]
            must_wait = False
        self._waiting = [job for job in self._waiting if not job.choice.is_cancelled]
        for request in [request for request, job in self._running.items() if job.choice.is_cancelled]:
            self._release(request)

    def _admit(self) -> None:
        for job in list(self._waiting):
            jobs = self._running.values()
            if len(jobs) >= self.rows or (jobs and any(own.runs_alone for own in (job, *jobs))):
                break
            try:
                if not self._open(job):
                    continue
            except Exception as error:
                self._fail(job, error)
            self._waiting.remove(job)

    def _open(self, job: _Job) -> bool:
        """Gives a job a row, unless it had better wait for a prefix that is being read."""
        choice, model = job.choice, self.model
        (length, row), coming = self._prefix(job.text[:-1]) if self._cache_bytes else ((0, 0), 0)
        if coming >= length + _WORTH_WAITING:
            return False
        if job.sampler is None:
            job.sampler = new_sampler(model._parts, model.generation_config, choice.prompt, choice.sampling)
            choice.start(self.tokenizer, self._special, self.ends)
            choice.usage.cached = length
        text = job.text.tolist()
        prompt = Prompt(choice.hint + text, text[length:], copied=(row, length) if length else None)
        request = Request([prompt], job.sampler, self.options, spares_rows=self._cache_bytes > 0)
        self._engine.add(request)
        self._running[request], job.guesses = job, 0
        return True

    def _prefix(self, tokens: np.ndarray) -> tuple[tuple[int, int], int]:
        """Returns the most of `tokens` that a row holds, with that row, and the most that one is going to hold."""
        best, coming = self.prefixes.find(tokens), 0
        for request, job in self._running.items():
            shared, row = shared_length(tokens, job.text), request.rows[0].number
            best = max(best, (self.prefixes.usable(shared, self._engine.runner.length(row)), row))
            coming = max(coming, 0 if self.limits.is_recurrent else shared)
        return best, coming

    def _run(self) -> list[Choice]:
        try:
            requests = self._engine.step()
        except Exception as error:
            self._start_again(error)
            return []
        self.forwards += 1
        choices = [self._running[request].choice for request in requests]
        for request in requests:
            self._read(request)
        return choices

    def _read(self, request: Request) -> None:
        """Hands a request's new tokens to its choice, and lets it go if that has ended."""
        job, sampler = self._running[request], request.sampler
        choice = job.choice
        try:
            if request.error is not None:
                raise request.error
            if tokens := sampler.ids[0, len(choice.prompt) + len(choice.tokens) :].tolist():
                choice.add(tokens, sampler.logits, request.guesses - job.guesses)
                job.guesses, sampler.logits = request.guesses, None if sampler.logits is None else []
        except Exception as error:
            self._fail(job, error)
        if choice.delta.is_last:
            self._release(request)

    def _release(self, request: Request) -> None:
        self._engine.abort(request)
        choice = self._running.pop(request).choice
        choice.sources = request.stats.sources[0][: len(choice.tokens)]
        for row in request.spared:
            self.prefixes.keep(row, request.sampler.ids[0].cpu().numpy())

    def _fail(self, job: _Job, error: Exception) -> None:
        logger.error("A request has failed.", exc_info=error)
        job.choice.delta.error = error
        self._ended.append(job.choice)

    def _start_again(self, error: Exception) -> None:
        """Goes on after a whole step has failed, as when memory runs out. A choice fails only if it does so alone."""
        jobs = list(self._running.values())
        self._running = {}
        self._start_engine()
        if len(jobs) == 1:
            return self._fail(jobs[0], error)
        logger.warning("A step of %d requests has failed (%r), so they go on one at a time.", len(jobs), error)
        for job in jobs:
            job.text, job.runs_alone = np.array(job.choice.prompt + job.choice.tokens), True
        self._waiting[:0] = jobs
