"""The engine: requests join and leave between any two steps. A step guesses, plans, runs, walks and keeps."""

from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import NamedTuple

import torch

from ..drafting.costs import Costs
from ..drafting.guesser import Guesser
from ..drafting.options import NO_GUESSES
from ..drafting.plan import Plan, RowOutput
from ..drafting.planner import Candidates, Prices, plan_trees, search_for
from ..drafting.proposer import Draft, Outcome, Proposer
from ..drafting.tree import Tree
from ..runners.interface import Runner
from .prefix_cache.cache import CacheSettings, PrefixCache
from .request import Request
from .row_store import RowStore
from .scheduler import Policy, Scheduled, Scheduler


class _Planned(NamedTuple):
    """A request's part in a step, the draft and the tree of each of its rows, and what the step costs by the table."""

    scheduled: Scheduled
    drafts: list[Draft]
    trees: list[Tree]
    seconds: float


class Engine:
    """Writes the texts of its requests. It serves one thread.

    Args:
        runner: Computes the model.
        costs: What its steps cost. Without them, requests with the layout "auto" are refused.
        policy: How it shares out its rows and its steps.
        draft_models: The proposers that it has besides those of every model.
        prefix_cache: Lets its rows start from earlier ones.

    Attributes:
        forwards: The number of steps so far.
    """

    def __init__(
        self,
        runner: Runner,
        costs: Costs | None,
        policy: Policy,
        draft_models: Sequence[Proposer] = (),
        prefix_cache: PrefixCache | None = None,
    ) -> None:
        self.runner = runner
        self.costs = costs
        self.guesser = Guesser(runner.limits, runner.head, draft_models)
        store = RowStore(runner, self.guesser.proposers)
        self.scheduler = Scheduler(store, policy, prefix_cache or PrefixCache(CacheSettings(max_bytes=0)))
        self.forwards = 0

    @property
    def waiting(self) -> Sequence[Request]:
        return self.scheduler.waiting

    @property
    def running(self) -> Sequence[Request]:
        return self.scheduler.running

    def add(self, request: Request) -> None:
        """Queues a request. One that cannot run raises `ValueError`, and changes nothing."""
        if request.options.layout == "auto" and self.costs is None:
            raise ValueError("drafting='auto' needs an engine with a table of costs.")
        request.check(self.runner)
        self.scheduler.waiting.append(request)

    @torch.no_grad()
    def abort(self, request: Request) -> None:
        """Ends a request and frees its rows. It keeps the tokens that it has. One that has ended stays as it is."""
        if request in self.running:
            self.scheduler.release(request, abort=True)
        elif request in self.waiting:
            self.scheduler.waiting.remove(request)
            request.rows = []

    @torch.no_grad()
    def step(self) -> list[Request]:
        """Admits requests and runs one step. Returns those that were in it or have failed: none if there is no work.

        A request that raises fails alone, with its `error` set.
        """
        failed = self.scheduler.admit()
        if not self.running:
            return failed
        began = perf_counter()
        lengths = {request: request.rows[0].length for request in self.running}
        decoding, prefilling = self.scheduler.schedule()
        prefilling = [part for part in prefilling if self._embed_spans(part, failed)]
        decoding = [part for part in decoding if self._embed_spans(part, failed)]
        if not (decoding or prefilling):
            return failed
        plan = Plan()
        planned = [part for group in (decoding, prefilling) if group for part in self._plan(group, plan)]
        outputs = iter(self._run(plan))
        has_guesses = any(part.drafts for part in plan.rows)
        outcomes = [outcome for part in planned for outcome in self._walk(part, outputs, has_guesses)]
        self.runner.keep([outcome.path for outcome in outcomes])
        self._pass_taps(plan, outcomes)
        self.forwards += 1
        self.scheduler.note_step(decoding, prefilling, perf_counter() - began)
        for part in planned:
            self._finish_step(part.scheduled.request, lengths[part.scheduled.request])
        return failed + [part.scheduled.request for part in planned]

    def _embed_spans(self, part: Scheduled, failed: list[Request]) -> bool:
        """Gets the embeddings that a request's part needs. If that raises, the request ends and joins `failed`."""
        try:
            for row, count in part.counts.items():
                if row.prompt.spans:
                    row.embed_spans(count, self.runner.limits)
        except Exception as error:
            part.request.error = error
            self.scheduler.release(part.request)
            failed.append(part.request)
            return False
        return True

    def _run(self, plan: Plan) -> list[RowOutput]:
        """Runs a plan, and tells the table of costs how long that took."""
        start = perf_counter()
        outputs = self.runner.run(plan)
        seconds = perf_counter() - start
        if self.costs is not None and self.costs.is_correctable:
            contexts = [self.runner.length(part.row) for part in plan.rows]
            slots = [part.slots(self.runner.limits.block_size) for part in plan.rows]
            pairs = sum(count * context for count, context in zip(slots, contexts, strict=True))
            self.costs.note_step(sum(slots), sum(contexts), pairs, seconds)
        return outputs

    def _plan(self, group: list[Scheduled], plan: Plan) -> list[_Planned]:
        """Grows guesses for the rows that decode, or for those that prefill, and adds the best of them to `plan`."""
        limits = self.runner.limits
        rows = [(part, row, count) for part in group for row, count in part.counts.items()]
        states = []
        for part, row, _ in rows:
            options = part.request.options if part.may_draft else NO_GUESSES
            has_fresh_block = self.guesser.has_fresh_block(row.number)
            states.append(row.state(options, limits, part.request.sampler.tokens_left, has_fresh_block))
        prices = Prices.of(states, limits, self.costs, self.scheduler.policy.fairness)
        drafts = [
            row.draft(count, search_for(state, prices), part.request.hints, part.request.sampler.tokens_left)
            for (part, row, count), state in zip(rows, states, strict=True)
        ]
        self.guesser.grow(drafts, [row.record for _, row, _ in rows])
        candidates = [Candidates(state, draft.root, draft.guesses) for state, draft in zip(states, drafts, strict=True)]
        trees, seconds = plan_trees(candidates, prices)
        seconds += sum([draft.seconds for draft in drafts])
        for ((request, _, _), row, count), draft, tree in zip(rows, drafts, trees, strict=True):
            likely = max(request.likely, self.guesser.likely_needed(draft))
            row.add_to(plan, count, tree, request.sampler.params, likely, request.options.beta)
        planned = []
        first = 0
        for part in group:
            its_rows = slice(first, first + len(part.counts))
            planned.append(_Planned(part, drafts[its_rows], trees[its_rows], seconds))
            first = its_rows.stop
        return planned

    def _walk(self, part: _Planned, all_outputs: Iterator[RowOutput], has_guesses: bool) -> list[Outcome]:
        """Has a request pick its tokens from the next of `all_outputs`, and tells the proposers what it wrote."""
        request, counts, _ = part.scheduled
        outputs = [next(all_outputs) for _ in counts]
        try:
            outcomes = request.advance(counts, part.trees, outputs, has_guesses, part.seconds)
            for row, draft, outcome in zip(counts, part.drafts, outcomes, strict=True):
                if outcome.new_tokens:
                    self.guesser.observe(draft, row.record, outcome)
        except Exception as error:
            request.error = error
            return [Outcome(tree, output, [], []) for tree, output in zip(part.trees, outputs, strict=True)]
        return outcomes

    def _pass_taps(self, plan: Plan, outcomes: list[Outcome]) -> None:
        """Hands the proposers the hidden states of the tokens that have joined the KV cache."""
        for part, outcome in zip(plan.rows, outcomes, strict=True):
            if outcome.output.taps is None or not outcome.path:
                continue
            kept = part.kept(outcome.path)
            tokens = [part.tokens[index] for index in kept]
            taps = outcome.output.taps[kept]
            for proposer in self.guesser.proposers:
                proposer.read_taps(part.row, tokens, taps)

    def _finish_step(self, request: Request, length_before: int) -> None:
        """Frees the rows that have finished, and deals with a text that has reached a limit of the positions."""
        self.scheduler.release(request)
        positions, length = self.runner.limits.positions, max([row.length for row in request.rows], default=0)
        if length > positions.limit and not positions.are_rotary:
            message = f"The text has outgrown the model's {positions.limit} positions. Lower max_new_tokens."
            request.error = ValueError(message)
            self.scheduler.release(request)
        elif length_before < length == positions.recomputes_at:
            self.scheduler.preempt(request)
