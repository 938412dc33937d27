"""The proposer that has a causal LM guess: a 4-bit copy of the model, or a smaller model with any tokens."""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..drafting.constants import (
    DRAFT_CANDIDATES,
    DRAFT_HOST_SECONDS,
    DRAFT_LEAST_CHANCE,
    DRAFT_LOOKAHEAD,
    DRAFT_WINDOW,
    MOST_CHANCE,
    MOST_DRAFT_STEPS_PER_LEVEL,
)
from ..drafting.plan import Plan, RowOutput
from ..drafting.proposer import Draft, Offer, Outcome, Prefix, Proposer, RowStart
from ..drafting.tree import Guess, Tree
from ..runners.interface import Growth, Parked
from .base import Target
from .lookahead import lookahead
from .payoff import Payoff, Tally
from .pooling import pooled, under_noise
from .readers import Line, Prediction, Reader, Reading

# The positions that a draft model keeps free for guesses.
_SPARE_POSITIONS = 4 * DRAFT_LOOKAHEAD


class _Favourites(NamedTuple):
    """The likeliest token after a guess with the draft model, its chance, and the likeliest token without."""

    token: int | None
    claim: float
    elsewhere: int | None


class _Row:
    """What the proposer holds for one row of the model.

    Attributes:
        text: The model's tokens.
        payoff: The record that decides whether the draft model takes a step.
        shift: `RowPlan.shift` for the draft model. A copy goes on from the model's rotary positions.
        window: The draft model reads between this many of the last tokens and twice as many.
        first: The index of the first token that it reads.
        reader: The text from there on, once it has been needed.
        number: The row of the draft model's runner, once it has one.
        held: Its KV cache holds this many of the settled tokens, and then those of `ahead`, which may be guesses.
        family: It is the same for rows that may share the draft model's KV cache, such as the choices of one call.
        tally: What it has done for the present root.
        favourites: For the guesses of the present draft that it has looked past.
    """

    def __init__(self, text: list[int], payoff: Payoff, shift: int) -> None:
        self.shift = shift
        self.text = list(text)
        self.payoff = payoff
        self.window = DRAFT_WINDOW
        self.first = 0
        self.reader: Reader | None = None
        self.number: int | None = None
        self.held = 0
        self.ahead: list[int] = []
        self.family = object()
        self.tally = Tally()
        self.favourites: dict[Guess, _Favourites] = {}

    @property
    def cached_tokens(self) -> list[int]:
        """The tokens in the draft model's KV cache."""
        return [] if self.reader is None else self.reader.settled[: self.held] + self.ahead

    @property
    def has_run(self) -> bool:
        return self.tally.steps > 0


class _ParkedWindow(NamedTuple):
    """The draft model's KV cache of its `tokens`. `_Row` explains the rest."""

    window: int
    first: int
    family: object
    tokens: list[int]
    kv: Parked | None

    def bytes(self) -> int:
        return 0 if self.kv is None else self.kv.bytes()


@dataclass
class _Step:
    """A row's part in a step of the draft model: its `tree` follows the tokens `before`, and holds these `lines`."""

    draft: Draft
    state: _Row
    before: list[int]
    tree: Tree
    lines: list[Line]


class LanguageModelProposer(Proposer[_Row]):
    """Takes a step for a level whose likeliest guess it has not seen, in one forward for all rows that need one.

    That step also holds what is expected to follow. Where that is right, the next levels need none.

    Args:
        target: The model, and the draft model's own runner.
        new_reader: Makes a reader from the model's tokens.
        payoff: The draft model's record over all calls.
        sharpness: The power that turns its probabilities into those of being picked.
        is_copy: Whether it is a copy of the model. A copy reads the model's KV cache, so it needs no prefill.
    """

    name = "draft"
    revises = True

    def __init__(
        self, target: Target, new_reader: Callable[[list[int]], Reader], payoff: Payoff, sharpness: float, is_copy: bool
    ) -> None:
        super().__init__()
        self._target = target
        self._new_reader = new_reader
        self._payoff = payoff
        self._sharpness = sharpness
        self._is_copy = is_copy

    @property
    def key(self) -> Hashable:
        return self._payoff  # Each draft model has its own.

    def open(self, row: int, start: RowStart) -> None:
        self.states[row] = _Row(start.text, self._payoff.for_row(), start.shift if self._is_copy else 0)

    def copy(self, row: int, start: RowStart, prefix: Prefix) -> None:
        self.open(row, start)
        state = self.states[row]
        original: _ParkedWindow | None = prefix.state
        if original is None:
            return
        if prefix.is_trusted:
            state.family = original.family
        if original.kv is not None and self._target.network.runner.can_copy(original.kv):
            state.window = original.window
            reader = self._reader(state)
            if state.first == original.first:
                allowed = self._new_reader(start.text[state.first : start.text_within(prefix.length)]).settled
                state.held = min(_common_length(reader.settled, original.tokens), len(allowed))
                state.number = self._target.network.runner.copy(original.kv, state.held)

    def park(self, row: int) -> _ParkedWindow | None:
        state = self.states[row]
        if self._is_copy:
            return None
        kv = None if state.number is None else self._target.network.runner.park(state.number)
        return _ParkedWindow(state.window, state.first, state.family, state.cached_tokens, kv)

    def close(self, row: int) -> None:
        self._close_network_row(self.states.pop(row))

    def _close_network_row(self, state: _Row) -> None:
        if state.number is not None:
            self._target.network.runner.close(state.number)
        state.number = None
        state.held = 0
        state.ahead = []

    def _reader(self, state: _Row) -> Reader:
        """Returns a row's reader. When the text outgrows its window, it starts again later in the text."""
        while True:
            first = 0 if self._is_copy else max(0, len(state.text) // state.window - 1) * state.window
            if state.reader is None or first != state.first:
                self._close_network_row(state)
                state.first = first
                state.reader = self._new_reader(state.text[first:])
            if self._is_copy or self._has_room(state.reader, state.reader.line) or state.window == 1:
                return state.reader
            state.window //= 2

    def _has_room(self, reader: Reader, line: Line, spare: int = _SPARE_POSITIONS) -> bool:
        return len(reader.settled) + len(line) + spare < self._target.network.runner.limits.positions.drafting_limit

    def propose(self, drafts: Sequence[Draft]) -> list[list[Offer]]:
        in_turn = [draft for draft in drafts if self._has_turn(draft)]
        readings = {draft: self._read(draft, 0) for draft in in_turn}
        if len(self.states) > 1:
            in_turn = self._share_prefills(in_turn)
        have_run: set[Draft] = set()
        for _ in range(MOST_DRAFT_STEPS_PER_LEVEL):
            lines = {draft: self._line_to_run(draft, *readings[draft], len(readings)) for draft in in_turn}
            in_turn = [draft for draft in in_turn if lines[draft]]
            if not in_turn:
                break
            self._run([self._step(draft, lines[draft], readings[draft][0], len(in_turn)) for draft in in_turn])
            have_run.update(in_turn)
            readings |= {draft: self._read(draft, 0) for draft in in_turn}
        offers = {draft: self._offers(draft, offer, draft in have_run) for draft, (_, offer) in readings.items()}
        return [offers.get(draft) or draft.nothing for draft in drafts]

    def _share_prefills(self, drafts: list[Draft]) -> list[Draft]:
        """Has each row without a KV cache start from that of its family, and returns the drafts that may take a step.

        Where the family has none yet, that is only one of its rows.
        """
        starting = [draft for draft in drafts if self.states[draft.row].number is None]
        if self._is_copy or not starting:
            return drafts
        leaders = {(state.family, state.first): state for state in self.states.values() if state.number is not None}
        waiting = []
        for draft in starting:
            state = self.states[draft.row]
            leader = leaders.setdefault((state.family, state.first), state)
            if leader.number is not None:
                runner = self._target.network.runner
                state.held = _common_length(self._reader(state).settled, leader.cached_tokens)
                state.number = runner.copy(runner.park(leader.number), state.held)
            elif leader is not state:
                waiting.append(draft)
        return [draft for draft in drafts if draft not in waiting]

    def _has_turn(self, draft: Draft) -> bool:
        """It has none in the prompt's step, so that its own prefill does not delay the first token."""
        if draft.search.slot_cost is None or not draft.is_prefilled or draft.depth < len(draft.forced):
            return False
        return self.states[draft.row].has_run or draft.depth == len(draft.forced)

    def _read(self, draft: Draft, index: int) -> tuple[Reading, Offer]:
        """Returns what the draft model knows of the token after a guess in the level, and the pooled offer."""
        state = self.states[draft.row]
        reading = self._reader(state).read(draft.level[index].branch)
        if not reading.offer:
            return reading, {}
        shares = under_noise(reading.offer, draft.hints.noise(draft.depth), self._target.runner.limits.vocabulary)
        offer = pooled(shares, draft.offers[index], self._sharpness)
        trust = state.payoff.trust.value
        return reading, {token: min(MOST_CHANCE, trust * chance) for token, chance in offer.items()}

    def _offers(self, draft: Draft, first: Offer, has_run: bool) -> list[Offer]:
        """`first` is the offer after the likeliest guess. If there is none though it `has_run`, that is a miss."""
        state = self.states[draft.row]
        state.tally.levels += has_run or bool(first)
        offers = [first]
        for index, guess in enumerate(draft.level[1:], 1):
            offers.append(self._read(draft, index)[1] if guess.chance >= DRAFT_LEAST_CHANCE else {})
        for guess, offer, others in zip(draft.level, offers, draft.offers, strict=True):
            if offer or (has_run and guess is draft.level[0]):
                claim = max(offer.values(), default=0.0) / state.payoff.trust.value
                state.favourites[guess] = _Favourites(_favourite(offer), claim, _favourite(others))
        return offers

    def _line_to_run(self, draft: Draft, reading: Reading, offer: Offer, rows: int) -> Line:
        """Returns the line for which a step is expected to pay, or an empty one. `rows` may share that step."""
        state = self.states[draft.row]
        reader = self._reader(state)
        chance, depth = draft.level[0].chance, draft.depth
        if reading.unread is not None:
            line, elsewhere = reading.unread, max(draft.offers[0].values(), default=0.0)
        else:
            # The step that the next level needs also tells whether the favourite of this one is a whole token.
            favourite = _favourite(offer)
            if favourite is None or favourite not in reading.unfinished:
                return ()
            line, elsewhere = reading.unfinished[favourite], None
            chance *= offer[favourite]
            depth += 1
        has_room = self._is_copy or self._has_room(reader, line, DRAFT_LOOKAHEAD)
        if chance < DRAFT_LEAST_CHANCE or depth >= draft.search.depth or not has_room:
            return ()
        costs, context = self._target.network.costs, self._context(draft, reader)
        step_seconds = costs(rows, rows * context, rows * context) / rows + DRAFT_HOST_SECONDS
        missing = 0 if self._is_copy else len(reader.settled) - state.held - len(state.ahead)
        prefill_seconds = 0.0
        if missing > 2 * DRAFT_LOOKAHEAD:
            if not self._target.network.runner.has_room([Growth(0, missing)] * rows):
                return ()
            prefill_seconds = costs(missing, 0, missing * context // 2)
        return line if state.payoff.pays(draft, depth, chance, elsewhere, step_seconds, prefill_seconds) else ()

    def _context(self, draft: Draft, reader: Reader) -> int:
        return draft.context if self._is_copy else len(reader.settled)

    def _step(self, draft: Draft, line: Line, reading: Reading, rows: int) -> _Step:
        """Prepares a row's KV cache for a step that runs `line`, and as many guesses after it as earn their slots."""
        state, network = self.states[draft.row], self._target.network
        reader = self._reader(state)
        suggested = {}
        if reading.unread is not None and (token := _favourite(draft.offers[0])) is not None:
            suggested[reader.line_after((*draft.level[0].branch, token))] = draft.offers[0][token]
        head = network.runner.head if network.runner.limits.head_reach else None
        chances = lookahead(reader, line, head, suggested)
        context = rows * self._context(draft, reader)
        served = list(itertools.accumulate(chances.values(), initial=1.0))
        seconds = [network.costs(rows * slots, context, slots * context) for slots in range(1, len(served) + 1)]
        count = max(range(len(served)), key=lambda count: served[count] / seconds[count])
        lines = [line, *list(chances)[:count]]
        if reader.heals and len(line) > 1 and line[:-1] not in reader.predictions:
            lines.insert(0, line[:-1])
        guesses = {lines[0]: Guess(lines[0][-1])}
        for longer in lines[1:]:
            parent = guesses[longer[:-1]]
            parent.children[longer[-1]] = guesses[longer] = Guess(longer[-1], parent)
        tree = Tree.of(guesses[lines[0]], list(guesses.values()), [])
        before = self._rewind(draft, state, reader, lines[0][:-1])
        state.tally.steps += seconds[count] / seconds[0]
        return _Step(draft, state, before, tree, [lines[0] + guess.branch for guess in tree.guesses])

    def _rewind(self, draft: Draft, state: _Row, reader: Reader, line: Line) -> list[int]:
        """Takes out of a row's KV cache what does not lead to the end of `line`. Returns the tokens that it lacks."""
        runner = self._target.network.runner
        if self._is_copy and not state.has_run:
            self._close_network_row(state)
            state.number = runner.share(self._target.runner, draft.row)
            state.held = len(reader.settled)
            state.ahead = list(reader.line[:-1])
        elif state.number is None:
            state.number = runner.open()
        wanted = [*reader.settled[state.held :], *line]
        same = _common_length(state.ahead, wanted)
        runner.truncate(state.number, runner.length(state.number) - len(state.ahead) + same)
        state.held = len(reader.settled)
        state.ahead = list(line)
        return wanted[same:]

    def _run(self, steps: list[_Step]) -> None:
        network = self._target.network
        plan = Plan()
        for step in steps:
            assert step.state.number is not None
            plan.add(step.state.number, step.tree, step.before, likely=DRAFT_CANDIDATES, shift=step.state.shift)
        outputs = network.runner.run(plan)
        network.runner.keep([self._note(step, output) for step, output in zip(steps, outputs, strict=True)])
        contexts = [self._context(step.draft, self._reader(step.state)) for step in steps]
        slots = [len(step.lines) for step in steps]
        pairs = sum(count * context for count, context in zip(slots, contexts, strict=True))
        for step in steps:
            step.draft.seconds += network.costs(sum(slots), sum(contexts), pairs) / len(steps) + DRAFT_HOST_SECONDS

    def _note(self, step: _Step, output: RowOutput) -> list[int]:
        """Remembers a step's predictions, and returns the path along the draft model's favourites."""
        reader = self._reader(step.state)
        logits = output.logits.to("cpu", torch.float32, copy=True) if reader.heals else output.logits[:, :0].clone()
        for line, likely, scores, state in zip(step.lines, output.likely, logits, output.states.clone(), strict=True):
            reader.predictions[line] = Prediction(likely, scores, state)
        path = [0]
        while children := step.tree.guesses[path[-1]].children:
            shares = dict(output.likely[path[-1]])
            token = max(children, key=lambda token: shares.get(token, 0.0))
            path.append(step.tree.guesses.index(children[token]))
        step.state.ahead += [step.tree.guesses[index].token for index in path]
        return path

    def observe(self, row: int, outcome: Outcome) -> None:
        state = self.states[row]
        for guess, token in outcome.walked:
            if favourites := state.favourites.get(guess):
                state.tally.trials += 1
                state.tally.hits += favourites.token == token
                state.tally.claimed += favourites.claim
                state.tally.hits_elsewhere += favourites.elsewhere == token
        state.payoff.add(state.tally)
        state.text += outcome.new_tokens
        if state.reader is not None:
            state.reader.extend(outcome.new_tokens)
        state.favourites = {}
        state.tally = Tally()


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def _favourite(offer: Offer) -> int | None:
    return max(offer, key=offer.__getitem__, default=None)
