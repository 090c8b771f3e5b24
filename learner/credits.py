"""Decides which rollouts may be collected, by which policy version, and which make up a round.

A credit is permission to collect one rollout. A round has as many rollouts as the rank has groups,
and learning from it makes the next policy version. A credit is issued only if its rollout can be
learned from within `lag` versions, so no queue can grow.

There are two modes:

- In lockstep, round k is every group's rollout k, collected with version max(0, k - lag).
- Running free, groups act with the latest version, and a round is the oldest rollouts that have
  arrived. The learner waits for a slow group only if its rollout would otherwise exceed `lag`.

After a fault, the group's next credit has its history, so that it goes on as if nothing had
happened. Where that cannot be done, its episodes are cut: it starts new ones, with new seeds.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rollcast.actors.history import History
from rollcast.actors.messages import Carry, Credit, RolloutResult

RUNS_FREE = "the agent runs free, so timing decides what it learns from"
NO_HISTORIES = "environment.recovery_steps is 0, or rollouts are collected on a device"
MAX_ATTEMPTS = 8
"""The number of faults with no rollout between them after which a group's episodes are cut."""
_MAX_FAULTS_AT_ONE_STEP = {"raised": 2, "lost": 3, "died": 2}
"""The number of failures of each kind at one step after which a group's episodes are cut.

A process gets three tries, since something else may have killed it. The first is not a `died`.
"""


class Position(NamedTuple):
    """A group's progress and state between two rollouts."""

    reset_epoch: int
    rollouts: int = 0
    """The number of rollouts collected, which is the next one's index."""
    carry: Carry | None = None
    history: History | None = None


class Failure(NamedTuple):
    """How a rollout failed, if its environment may be the cause."""

    kind: str
    """`raised`, `lost` if its worker stopped answering, or `died` if its actor did in a retry."""
    step: int | None
    """The step that failed, or None if that is not known."""


@dataclass
class _GroupState:
    epoch: int
    position: Position
    round: int
    """In lockstep, the round that the group's next rollout belongs to."""
    needs_history: bool = False
    """Whether the environments are new, and must first replay the position's history."""
    outstanding: Credit | None = None
    """The credit that an actor holds."""
    ahead: Credit | None = None
    """The credit after `outstanding`, if the same actor holds that too."""
    failures: list[Failure | None] = field(default_factory=list)
    """The failures since the group reached this position."""
    inexact: str = ""
    """Why the group's next rollout may differ from an unbroken run's, or ""."""


class _Delivery(NamedTuple):
    credit: Credit
    result: RolloutResult
    round: int
    position: Position
    """The group's position after this rollout."""
    inexact: str


class Ledger:
    """Issues credits for a rank's groups, and gathers the rollouts that come back into rounds."""

    def __init__(
        self,
        groups: Iterable[int],
        lag: int,
        free: bool = False,
        epoch: int = 0,
        recovery_steps: int = 0,
        positions: Mapping[int, Position] | None = None,
        rounds: int = 0,
    ) -> None:
        """Start a ledger. A resume gives `positions`, and counts older versions in `rounds`."""
        self.groups = list(groups)
        self.lag = lag
        self.free = free
        self.learned = dict(positions or dict.fromkeys(self.groups, Position(epoch)))
        """Each group's position after the last of its rollouts that was taken."""
        self.inexact = ""
        """Why the rounds taken so far may not be those of an unbroken run, or ""."""
        self.unknown = ""
        """Why it cannot be known whether the rounds are those of an unbroken run, or ""."""
        self._recovery_steps = recovery_steps
        self._states = {
            group: _GroupState(epoch, self.learned[group], rounds) for group in self.groups
        }
        self._delivered: list[_Delivery] = []
        self._rounds = rounds
        for group in positions or ():
            self._begin_epoch(group)

    @property
    def ready(self) -> bool:
        """Whether a whole round can be taken."""
        return len(self._next_round()) == len(self._states)

    @property
    def oldest_version(self) -> int:
        """The oldest policy version that a future credit can name."""
        return max(0, self._rounds - max(1, self.lag))

    def issue(self, group: int, latest_version: int) -> Credit | None:
        """Return a credit for the group's next rollout, or None if it has one or must wait."""
        state = self._states[group]
        if state.outstanding:
            return None
        version = self._version_for(state, latest_version)
        if version is None:
            return None
        reset_epoch, index, carry, history = state.position
        state.outstanding = Credit(
            group,
            state.epoch,
            index,
            version,
            carry,
            reset_epoch,
            history=history if state.needs_history else None,
            unsaved_steps=history.steps if history else 0,
        )
        return state.outstanding

    def issue_ahead(self, group: int, latest_version: int) -> Credit | None:
        """Return the credit after the one that is out, so that a far actor need not wait for it."""
        state = self._states[group]
        version = max(0, state.round + 1 - self.lag)
        if not state.outstanding or state.ahead or self.free or version > latest_version:
            return None
        index = state.outstanding.index + 1
        reset_epoch = state.position.reset_epoch
        state.ahead = Credit(group, state.epoch, index, version, None, reset_epoch, follows=1)
        return state.ahead

    def is_out(self, group: int) -> bool:
        return self._states[group].outstanding is not None

    def awaits(self, group: int, epoch: int, index: int) -> bool:
        """Return whether the group's outstanding credit has this epoch and index."""
        credit = self._states[group].outstanding
        return credit is not None and (credit.epoch, credit.index) == (epoch, index)

    def deliver(self, result: RolloutResult) -> None:
        """Accept a collected rollout. One that is stale, or comes a second time, is ignored."""
        state = self._states[result.group]
        if not (state.outstanding and self.awaits(result.group, result.epoch, result.index)):
            return
        history = state.position.history
        if result.record and result.seeds:
            history = History.begin(result.seeds, result.record)
        elif result.record and history:
            history = history.after(result.record, self._recovery_steps)
        position = Position(state.position.reset_epoch, result.index + 1, result.carry, history)
        delivery = _Delivery(state.outstanding, result, state.round, position, state.inexact)
        self._delivered.append(delivery)
        self._states[result.group] = _GroupState(
            state.epoch, position, state.round + 1, outstanding=state.ahead
        )

    def fault(self, group: int, failure: Failure | None = None) -> bool:
        """Record a fault, so that the rollout is retried. Return whether the failure is a repeat.

        A repeat is the same failure at the same step.
        """
        state = self._states[group]
        state.failures.append(failure)
        times = state.failures.count(failure) if failure else 1
        if self.free:
            self.mark_inexact(group, RUNS_FREE)
        if failure and times >= _MAX_FAULTS_AT_ONE_STEP[failure.kind]:
            self.cut(group, "it failed again at the same step")
        elif len(state.failures) >= MAX_ATTEMPTS:
            self.cut(group, f"it failed {MAX_ATTEMPTS} times in a row")
        else:
            self._begin_epoch(group)
        return times > 1

    def cut(self, group: int, cause: str) -> None:
        """Give up the group's episodes. It starts new ones, in a new epoch."""
        state = self._states[group]
        epoch = state.epoch + 1
        position = Position(epoch, state.position.rollouts)
        inexact = f"group {group}'s episodes were cut, since {cause}"
        self._states[group] = _GroupState(epoch, position, state.round, inexact=inexact)

    def mark_inexact(self, group: int, cause: str) -> None:
        """Record why the group's next rollout may differ from an unbroken run's."""
        state = self._states[group]
        state.inexact = state.inexact or cause

    def run_free(self, cause: str) -> None:
        """Switch from lockstep to running free, so that rounds complete while a group is absent."""
        self.free = True
        self.inexact = self.inexact or cause

    def take(self) -> list[RolloutResult]:
        """Remove and return the next round, in group order."""
        taken = sorted(self._next_round(), key=lambda x: (x.credit.group, x.credit.index))
        ids = set(map(id, taken))
        self._delivered = [delivery for delivery in self._delivered if id(delivery) not in ids]
        self._rounds += 1
        for delivery in taken:
            self.learned[delivery.credit.group] = delivery.position
            self.inexact = self.inexact or delivery.inexact
        return [delivery.result for delivery in taken]

    def _begin_epoch(self, group: int) -> None:
        state = self._states[group]
        _, _, carry, history = state.position
        if not self._recovery_steps:
            self.cut(group, NO_HISTORIES)
        elif carry and not (history and history.is_whole):
            self.cut(group, history.problem if history else "it has no history")
        else:
            state.epoch += 1
            state.needs_history = True
            state.outstanding = state.ahead = None

    def _version_for(self, state: _GroupState, latest: int) -> int | None:
        """Return the policy version for a group's next rollout, or None if it must wait."""
        if self.free and latest >= 0:
            learned_in_round = self._rounds + len(self._pending()) // len(self._states)
            return latest if learned_in_round - latest <= self.lag else None
        version = max(0, state.round - self.lag)
        return version if version <= latest else None

    def _next_round(self) -> list[_Delivery]:
        """Return the next round's rollouts. The list is short if the round is not ready."""
        if not self.free:
            return [delivery for delivery in self._delivered if delivery.round == self._rounds]
        size = len(self._states)
        oldest = sorted(self._delivered, key=lambda delivery: delivery.credit.version)[:size]
        chosen = {id(delivery.credit) for delivery in oldest}
        remaining = sorted(credit.version for credit in self._pending() if id(credit) not in chosen)
        # The rest will fill the later rounds, oldest first. Wait if any would then be too old.
        for position, version in enumerate(remaining):
            learned_in_round = self._rounds + 1 + position // size
            if learned_in_round - version > self.lag:
                return []
        return oldest

    def _pending(self) -> list[Credit]:
        """Return the credits whose rollouts are being collected, or wait to be learned from."""
        outstanding = [x for y in self._states.values() for x in (y.outstanding, y.ahead) if x]
        return outstanding + [delivery.credit for delivery in self._delivered]
