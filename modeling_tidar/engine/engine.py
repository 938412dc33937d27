"""The engine: requests join and leave between any two steps, and each step is one forward."""

import itertools

import torch

from ..drafting.costs import Costs
from ..drafting.options import NO_GUESSES
from ..drafting.plan import Plan, RowOutput
from ..drafting.planner import BATCH_FAIRNESS, Candidates, Prices, plan_trees, search_for
from ..drafting.tree import Guess, Tree
from ..runners.interface import Runner
from .request import Request
from .schedule import Turn, schedule


class Engine:
    """Writes the texts of its requests. It serves one thread.

    Args:
        runner: Computes the model.
        costs: What its steps cost. Without them, requests with the layout "auto" are refused.
        chunk: The most tokens of a prompt that one step reads. Between two chunks, other requests get a step.
        prompt_slots: The most slots of a step that reads several prompts.
        fairness: How much the planner favours rows that lag behind. See `Prices`.

    Attributes:
        requests: Those that have not finished, starting with the one that has waited longest.
        forwards: The number of steps so far.
    """

    def __init__(
        self,
        runner: Runner,
        costs: Costs | None = None,
        chunk: int | None = None,
        prompt_slots: int | None = None,
        fairness: float = BATCH_FAIRNESS,
    ) -> None:
        self.runner, self.costs, self.chunk, self.prompt_slots = runner, costs, chunk, prompt_slots
        self.fairness = fairness
        self.requests: list[Request] = []
        self.forwards = 0

    @torch.no_grad()
    def add(self, request: Request) -> None:
        """Takes a request in. One that cannot run raises `ValueError`, and changes nothing."""
        if request.options.layout == "auto" and self.costs is None:
            raise ValueError("drafting='auto' needs an engine with a table of costs.")
        request.open(self.runner)
        self.requests.append(request)

    @torch.no_grad()
    def abort(self, request: Request) -> None:
        """Ends a request and frees its rows. It keeps the tokens that it has. One that has ended stays as it is."""
        if request in self.requests:
            self.requests.remove(request)
            request.close_rows(self.runner, abort=True)

    @torch.no_grad()
    def step(self) -> list[Request]:
        """Runs one forward, and returns the requests that were in it. Those that have no `rows` left have ended."""
        if not self.requests:
            return []
        turns = schedule(self.requests, self.chunk, self.prompt_slots)
        plan, trees, seconds = self._plan(turns)
        outputs = self.runner.run(plan)
        paths = self._walk(turns, trees, outputs, plan.drafts, seconds)
        self.runner.keep(paths)
        return self._finish(turns)

    def _plan(self, turns: list[Turn]) -> tuple[Plan, list[Tree], float]:
        """Grows each row's guesses and chooses among them. Returns the plan, its trees, and the seconds it costs."""
        rows = [(turn, row, count) for turn in turns for row, count in turn.counts.items()]
        states = [
            row.state(turn.request.options if turn.may_draft else NO_GUESSES, turn.request.sampler.most_at_once)
            for turn, row, _ in rows
        ]
        prices = Prices.of(states, self.runner.limits, self.costs, self.fairness)
        candidates = []
        for (_, row, count), state in zip(rows, states, strict=True):
            root = Guess(row.unread[count - 1])
            candidates.append(Candidates(state, root, row.guesser.grow(root, search_for(state, prices))))
        trees, seconds = plan_trees(candidates, prices)
        plan = Plan()
        for (turn, row, count), tree in zip(rows, trees, strict=True):
            row.add_to(plan, count, tree, turn.request.sampler.params)
        return plan, trees, seconds

    def _walk(
        self, turns: list[Turn], trees: list[Tree], outputs: list[RowOutput], drafts: bool, seconds: float
    ) -> list[list[int]]:
        """Lets each request pick its tokens, and returns the path of each row. A request that raises fails alone."""
        paths: list[list[int]] = []
        starts = itertools.accumulate((len(turn.counts) for turn in turns), initial=0)
        for turn, own in zip(turns, itertools.starmap(slice, itertools.pairwise(starts)), strict=True):
            try:
                paths += turn.request.advance(turn.counts, trees[own], outputs[own], drafts, seconds)
            except Exception as error:
                turn.request.error = error
                paths += [[] for _ in turn.counts]
        return paths

    def _finish(self, turns: list[Turn]) -> list[Request]:
        """Closes the rows that have finished, and sends the other requests of the step to the end of the line."""
        self.forwards += 1
        stepped = dict.fromkeys(turn.request for turn in turns)
        for request in stepped:
            request.close_rows(self.runner)
        self.requests = [request for request in self.requests if request not in stepped]
        self.requests += [request for request in stepped if request.rows]
        return list(stepped)
