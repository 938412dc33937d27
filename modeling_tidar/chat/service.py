"""Writes answers with one engine: each becomes a request, and gets that request's tokens."""

import dataclasses
import logging
import queue
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..engine.request import Request
from ..engine.row import Prompt
from ..engine.sampler import Sampler
from ..engine.scheduler import Policy
from ..generation.batch import MAX_PREFILL
from ..generation.options import read_options
from ..modeling_tidar import TiDARForCausalLM
from .answer import Answer, Delta, TextRules
from .images import positions_up_to
from .prefixes import Prefixes
from .sampling import new_sampler

logger = logging.getLogger(__name__)
# On a CPU, a prefill of this many tokens holds up the rows that decode for about ten of their steps.
_CPU_MAX_PREFILL = 384
# While all rows are taken, an answer gives way to a request that has none after this many tokens.
_TURN_TOKENS = 256
# On Windows, Ctrl-C does not end a wait. Its handler runs once the wait has timed out.
_WAIT_SECONDS = 0.2


class Service:
    """Any thread may call `submit` and `wake`. One thread, the one that loaded the model, calls `step`.

    Args:
        model: Its generation config gives the way to draft, and the defaults of sampling.
        tokenizer: The model's.
        max_rows: The most answers that are written at once. Others wait.
        cache_bytes: The memory of the prefix cache, or None for the usual. With 0, no prompt reuses another's KV cache.
        cache_rows: The most finished rows that it keeps.
        response_template: Takes the place of the model's.

    Attributes:
        forwards: The number of steps so far.
    """

    def __init__(
        self,
        model: TiDARForCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        max_rows: int,
        cache_bytes: float | None,
        cache_rows: int = 256,
        response_template: dict[str, Any] | None = None,
    ) -> None:
        self.model, self.rules, self.max_rows = model, TextRules(model, tokenizer, response_template), max_rows
        self._options, self.runner_name = read_options(model.generation_config, model.config.block_size)
        self._cache_bytes, self._cache_rows = cache_bytes, cache_rows
        self._inbox: queue.SimpleQueue[list[Answer]] = queue.SimpleQueue()
        self._answers: dict[Request, Answer] = {}
        self._changed: list[Answer] = []
        self._suspects: set[Answer] = set()  # They were in a step that failed as a whole, and now run alone.
        self.forwards = 0
        self._start_engine()
        self.limits, self.runner_name = self._engine.runner.limits, self._engine.runner.name

    def _start_engine(self) -> None:
        is_shared_cpu = self.model.device.type == "cpu" and self.max_rows > 1
        # No client waits for another's answer, so a row that lags is favoured only in proportion.
        max_prefill = _CPU_MAX_PREFILL if is_shared_cpu else MAX_PREFILL
        self._policy = Policy(self.max_rows, max_prefill, fairness=1, turn_tokens=_TURN_TOKENS)
        self._engine = self.model.runtime.engine(self._options, self.runner_name, self._policy)
        scheduler = self._engine.scheduler
        self.prefixes = Prefixes(scheduler.store, self._answers, self._cache_bytes, self._cache_rows)
        if self._cache_bytes != 0:
            scheduler.prefix_cache = self.prefixes

    @property
    def running(self) -> int:
        return len(self._engine.running)

    def submit(self, answers: list[Answer]) -> None:
        """Takes the answers of one request, which share its turns."""
        for answer in answers:
            answer.group = id(answers[0])
        self._inbox.put(answers)

    def wake(self) -> None:
        """Ends the wait of `step`."""
        self._inbox.put([])

    def step(self) -> list[tuple[Answer, Delta]]:
        """Waits until there is work, and runs one forward. Returns the deltas that are due."""
        self._receive()
        self._suspects.intersection_update(self._answers.values())
        one_by_one = dataclasses.replace(self._policy, max_rows=1, turn_tokens=None)
        self._engine.scheduler.policy = one_by_one if self._suspects else self._policy
        try:
            requests = self._engine.step()
        except Exception as error:
            self._start_again(error)
        else:
            self.forwards += bool(requests)
            for request in requests:
                self._pass_tokens(request)
        changed, self._changed = self._changed, []
        return [(answer, delta) for answer in changed if (delta := answer.take())]

    def _receive(self) -> None:
        """Adds the answers that were submitted, and ends those that were cancelled."""
        must_wait = not self._answers
        while must_wait or not self._inbox.empty():
            try:
                answers = self._inbox.get(timeout=_WAIT_SECONDS)
            except queue.Empty:
                continue
            for answer in answers:
                self._add(answer)
            must_wait = False
        for request in [request for request, answer in self._answers.items() if answer.is_cancelled]:
            self._end(request)

    def _add(self, answer: Answer, sampler: Sampler | None = None) -> None:
        """Queues a request for the rest of an answer. One that has begun goes on with its `sampler`."""
        model, tokens = self.model, answer.prompt + answer.tokens
        try:
            sampler = sampler or new_sampler(model.parts, model.generation_config, answer.prompt, answer.sampling)
            positions = None if answer.positions is None else positions_up_to(len(tokens), answer.positions)
            prompt = Prompt(tokens, tokens, prediction=answer.prediction, spans=answer.spans, positions=positions)
            request = Request([prompt], sampler, self._options, group=answer.group)
            self._engine.add(request)
            self._answers[request] = answer
        except Exception as error:
            self._fail(answer, error)

    def _fail(self, answer: Answer, error: Exception) -> None:
        answer.delta.error = error
        self._changed.append(answer)

    def _pass_tokens(self, request: Request) -> None:
        """Hands a request's new tokens to its answer, and ends the request if the answer has ended."""
        answer, sampler = self._answers[request], request.sampler
        try:
            if request.error is not None:
                raise request.error
            if tokens := sampler.ids[0, len(answer.prompt) + len(answer.tokens) :].tolist():
                answer.add(tokens, sampler.logits, request.guesses)
                request.guesses, sampler.logits = 0, None if sampler.logits is None else []
        except Exception as error:
            answer.delta.error = error
        self._changed.append(answer)
        if answer.delta.is_last:
            self._end(request)

    def _end(self, request: Request) -> None:
        self._engine.abort(request)
        self._answers.pop(request).sources = request.stats.sources[0]

    def _start_again(self, error: Exception) -> None:
        """Goes on after a whole step has failed, as when memory runs out. An answer fails only if it does so alone."""
        suspects = [request for request in self._answers if request not in self._engine.waiting] or [*self._answers]
        unfinished = {request: self._answers[request] for request in (*suspects, *self._answers)}
        self._suspects.update(unfinished[request] for request in suspects)
        self._answers.clear()
        self._start_engine()
        if len(suspects) == 1:
            self._fail(unfinished.pop(suspects[0]), error)
        else:
            logger.warning("A step has failed (%r), so its requests go on one at a time.", error)
        for request, answer in unfinished.items():
            self._add(answer, request.sampler)
