"""Writes answers with one engine: each becomes a request, and gets that request's tokens."""

import dataclasses
import logging
import queue
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..engine.prefix_cache.cache import CacheSettings
from ..engine.request import Request
from ..engine.row import Prompt
from ..engine.sampler import Sampler
from ..engine.scheduler import Policy
from ..generation.batch import MAX_PREFILL
from ..generation.options import read_options
from ..generation.prefixes.folder import PrefixFolder
from ..modeling_tidar import TiDARForCausalLM
from .answer import Answer, Delta, TextRules
from .sampling import new_sampler

logger = logging.getLogger(__name__)
# On a CPU, a step prefills at most this many tokens, so that a new request need not wait long for its end.
_CPU_MAX_PREFILL = 240
# A chunk of a prompt holds up the rows that decode for about this many of their steps.
_MAX_PAUSE = 7
# A prefill of this many tokens is long enough to tell the user how to save it.
_LONG_PREFILL = 1024
_FOLDER_HINT = "A prompt had {tokens:,} tokens to prefill. With --cache-dir FOLDER, they would outlast a restart."
_SECRET_HINT = (
    "A prompt shared {tokens:,} more tokens with an earlier one than it could reuse, since without a secret only whole "
    "messages match. Start the server with --api-key, or have the client send a cache_salt."
)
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
        cache_folder: Where it keeps prefixes for later processes.

    Attributes:
        forwards: The number of steps so far.
        prefixes: The prefix cache.
    """

    def __init__(
        self,
        model: TiDARForCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        max_rows: int,
        cache_bytes: float | None,
        cache_rows: int = 256,
        response_template: dict[str, Any] | None = None,
        cache_folder: PrefixFolder | None = None,
    ) -> None:
        self.model, self.rules, self.max_rows = model, TextRules(model, tokenizer, response_template), max_rows
        self._options, self.runner_name = read_options(model.generation_config, model.config.block_size)
        self._cache = CacheSettings(
            spares_largest=True, max_rows=cache_rows, needs_same_bits=False, folder=cache_folder
        )
        if cache_bytes is not None:
            self._cache = dataclasses.replace(self._cache, max_bytes=cache_bytes, spares_largest=False)
        self._hints: list[str] = []
        self._hints_so_far: set[str] = set()
        self._inbox: queue.SimpleQueue[list[Answer]] = queue.SimpleQueue()
        self._answers: dict[Request, Answer] = {}
        self._changed: list[Answer] = []
        self._suspects: set[Answer] = set()  # They were in a step that failed as a whole, and now run alone.
        self.forwards = 0
        self._start_engine()
        self.limits, self.runner_name = self._engine.runner.limits, self._engine.runner.name
        if cache_folder is not None and self.prefixes.settings.folder is None:
            why = model.runtime.why_not_native() or f"this is the {self.runner_name} one"
            raise ValueError(f"--cache-dir needs the native runner, but {why}.")

    def _start_engine(self) -> None:
        is_shared_cpu = self.model.device.type == "cpu" and self.max_rows > 1
        # No client waits for another's answer, so a row that lags is favoured only in proportion.
        max_prefill = _CPU_MAX_PREFILL if is_shared_cpu else MAX_PREFILL
        self._policy = Policy(self.max_rows, max_prefill, fairness=1, turn_tokens=_TURN_TOKENS, max_pause=_MAX_PAUSE)
        self.model.runtime.prefixes.clear()
        settings = self._cache if self._reuses else None
        self._engine = self.model.runtime.engine(self._options, self.runner_name, self._policy, settings)
        self.prefixes = self._engine.scheduler.prefix_cache

    @property
    def _reuses(self) -> bool:
        return bool(self._cache.max_bytes or self._cache.folder)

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

    def take_hints(self) -> list[str]:
        """Returns new lines for the user on how to save prefills. Each kind comes once."""
        hints, self._hints = self._hints, []
        return hints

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
        model, tokens = self.model, answer.prompt
        try:
            sampler = sampler or new_sampler(model.parts, model.generation_config, answer.prompt, answer.sampling)
            privacy = answer.privacy if self._reuses else None
            prompt = Prompt(tokens, tokens, None, answer.prediction, answer.spans, answer.positions, privacy)
            request = Request([prompt], sampler, self._options, group=answer.group)
            request.rows[0].tokens += answer.tokens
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
        if not answer.tokens:
            answer.cached = request.cached[0]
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
        answer = self._answers.pop(request)
        for row in request.rows:
            row.cut(len(answer.tokens))  # A step may have gone on past the stop string that ended the answer.
        self._engine.abort(request)
        answer.sources = request.stats.sources[0]
        if answer.tokens and self.prefixes.settings.folder is None and self.runner_name == "native":
            self._hint(_FOLDER_HINT, len(answer.prompt) - answer.cached)
        self._hint(_SECRET_HINT, request.withheld)

    def _hint(self, hint: str, tokens: int) -> None:
        if tokens >= _LONG_PREFILL and hint not in self._hints_so_far:
            self._hints_so_far.add(hint)
            self._hints.append(hint.format(tokens=tokens))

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
