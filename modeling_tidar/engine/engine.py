"""The engine: requests join and leave between any two steps. A step guesses, plans, runs, walks and keeps."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..drafting.costs import Costs
from ..drafting.options import NO_GUESSES
from ..drafting.plan import Plan
from ..drafting.planner import Candidates, Prices, plan_trees, search_for
from ..drafting.tree import Guess, Tree
from ..runners.interface import Runner
from .request import Request
from .scheduler import Policy, PrefixCache, Scheduled, Scheduler


class _Planned(NamedTuple):
    """A request's part in a step, the tree of each of its rows there, and what the step costs by the table."""

    scheduled: Scheduled
    trees: list[Tree]
    seconds: float


class Engine:
    """Writes the texts of its requests. It serves one thread.

    Args:
        runner: Computes the model.
        costs: What its steps cost. Without them, requests with the layout "auto" are refused.
        policy: How it shares out its rows and its steps.
        prefix_cache: What keeps finished rows for later requests, if anything does.

    Attributes:
        forwards: The number of steps so far.
    """

    def __init__(self, runner: Runner, costs: Costs | None, policy: Policy, prefix_cache: PrefixCache | None) -> None:
        self.runner, self.costs, self.fairness = runner, costs, policy.fairness
        self.scheduler = Scheduler(runner, policy.max_rows, policy.max_prefill, prefix_cache)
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
        plan, lengths = Plan(), {request: request.rows[0].length for request in self.running}
        planned = [part for group in self.scheduler.schedule() if group for part in self._plan(group, plan)]
        outputs, drafts = self.runner.run(plan), any(part.drafts for part in plan.rows)
        paths: list[list[int]] = []
        for (request, counts, _), trees, seconds in planned:
            try:
                paths += request.advance(counts, trees, outputs[len(paths) :][: len(counts)], drafts, seconds)
            except Exception as error:
                request.error = error
                paths += [[] for _ in counts]
        self.runner.keep(paths)
        self.forwards += 1
        for part in planned:
            self._finish_step(part.scheduled.request, lengths[part.scheduled.request])
        return failed + [part.scheduled.request for part in planned]

    def _plan(self, group: list[Scheduled], plan: Plan) -> list[_Planned]:
        """Grows guesses for the rows that decode, or for those that prefill, and adds the best of them to `plan`."""
        limits = self.runner.limits
        rows = [(part, row, count) for part in group for row, count in part.counts.items()]
        states = [
            row.state(part.request.options if part.may_draft else NO_GUESSES, limits, part.request.sampler.tokens_left)
            for part, row, _ in rows
        ]
        prices = Prices.of(states, limits, self.costs, self.fairness)
        candidates = []
        for (_, row, count), state in zip(rows, states, strict=True):
            root = Guess(row.tokens[row.computed + count - 1])
            candidates.append(Candidates(state, root, row.guesser.grow(root, search_for(state, prices))))
        trees, seconds = plan_trees(candidates, prices)
        seconds += sum([source.seconds for _, row, _ in rows for source in row.guesser.sources])
        for (part, row, count), tree in zip(rows, trees, strict=True):
            row.add_to(plan, count, tree, part.request.sampler.params, part.request.options.beta)
        in_turn = iter(trees)
        return [_Planned(part, [next(in_turn) for _ in part.counts], seconds) for part in group]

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
