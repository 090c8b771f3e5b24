"""A worker's logic: the groups that it hosts, and which requests they may answer.

No action is applied twice or out of order: an old epoch is refused, and a repeated `seq` is
answered from the last reply.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rollcast.envserver.local.factory import AnyGroup, make_group
from rollcast.envserver.local.looking import answer_look
from rollcast.envserver.local.seeded import SeededGroup
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.recovery.snapshots import answer_recovery
from rollcast.proto.codec import Message, ProtocolError, numbered
from rollcast.proto.plain import from_plain, to_plain
from rollcast.proto.sets import SetLeaves, without_padding
from rollcast.proto.shared.channel import GroupShape
from rollcast.proto.sockets import RefusalError
from rollcast.proto.spaces import Leaves
from rollcast.proto.step_options import DEFAULT_STEP_OPTIONS, StepOptions
from rollcast.proto.steps import Step, read_leaves, step_to_message
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.global_generators import GlobalGenerators

log = logging.getLogger(__name__)


@dataclass
class _HostedGroup:
    """A group in one epoch, with its last reply. Its environments are made at the first reset."""

    epoch: int
    size: int
    group: AnyGroup | None = None
    step_options: StepOptions = DEFAULT_STEP_OPTIONS
    sets: Sequence[SetLeaves] = ()
    reset_options: dict | None = None
    seq: int = -1
    reply: Message | Step | None = None
    """The last reply. A step through a channel becomes a message only if it is asked for again."""
    failure: Exception | None = None
    """The exception from a step through a channel, which answers the next request."""


class GroupId(NamedTuple):
    run: str
    group: int
    epoch: int


class GroupHost:
    """Answers the requests for the groups that the control process has admitted."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._hosted: dict[tuple[str, int], _HostedGroup] = {}
        self._stepping: _HostedGroup | None = None
        self._generators: GlobalGenerators | None = None
        """The global generators of the group in `_stepping`, left in place between its steps."""

    def admit(self, run: str, group: int, epoch: int, size: int) -> None:
        """Accept requests for a group. A new epoch discards its environments, which may be bad."""
        hosted = self._hosted.get((run, group))
        if hosted is None or hosted.epoch != epoch:
            self._drop((run, group))
            self._hosted[run, group] = _HostedGroup(epoch, size)

    def clear(self) -> None:
        for key in list(self._hosted):
            self._drop(key)

    def handle(self, request: Message) -> Message:
        self._stop_stepping()
        if request.kind == "look":
            return self._look(request)
        if request.kind not in ("reset", "step", "save", "restore"):
            raise ProtocolError(
                f"A worker takes reset, step, save, restore and look, not {request.kind!r:.40}."
            )
        key = request.field("run", str), request.field("group", int)
        epoch = request.field("epoch", int)
        seq = request.field("seq", int)
        hosted = self._hosted.get(key)
        if hosted is None or epoch > hosted.epoch:
            raise RefusalError("not_open", f"Group {key[1]} is not open at epoch {epoch}.")
        if epoch < hosted.epoch:
            raise RefusalError("old_epoch", f"Group {key[1]} has moved on to epoch {hosted.epoch}.")
        if hosted.failure:
            self._drop(key)
            raise hosted.failure
        if seq == hosted.seq and hosted.reply:
            last = hosted.reply
            return last if isinstance(last, Message) else step_to_message(last, hosted.sets)
        if seq != hosted.seq + 1:
            raise RefusalError(
                "bad_seq", f"Group {key[1]} expects seq {hosted.seq + 1}, not {seq}."
            )
        try:
            if request.kind == "reset":
                reply = self._reset(hosted, request)
            elif request.kind == "step":
                reply = self._step(hosted, request)
            else:
                reply = _save_or_restore(hosted, request)
        except ProtocolError:
            raise
        except Exception:
            self._drop(key)  # some of its environments may have stepped
            raise
        if request.fields.get("reset_options") is not None:
            reply = reply._replace(fields={**reply.fields, "reset_options": True})
        hosted.seq = seq
        hosted.reply = reply
        return reply

    def is_open(self, group: GroupId) -> bool:
        hosted = self._hosted.get(group[:2])
        return hosted is not None and hosted.epoch == group.epoch

    def shape_of(self, group: GroupId) -> GroupShape:
        """Return the spaces, size and options of a group that has been reset, for its channel."""
        hosted: Any = self._hosted[group[:2]]
        return GroupShape(hosted.group.description, hosted.size, hosted.step_options)

    def step(self, group: GroupId, seq: int, action: Leaves) -> Step | None:
        """Take a step that came through a channel. Return None if only `handle` can answer it."""
        hosted = self._hosted.get(group[:2])
        if hosted is None or hosted.group is None or hosted.failure:
            return None
        if group.epoch != hosted.epoch or seq != hosted.seq + 1:
            return None
        if hosted is not self._stepping:
            self._stepping = hosted
            if isinstance(hosted.group, SeededGroup):
                if self._generators:
                    self._generators.hand_over(hosted.group.generators)
                else:
                    hosted.group.generators.__enter__()
                self._generators = hosted.group.generators
        try:
            step = hosted.group.step(action)
        except Exception as error:
            hosted.failure = error
            return None
        hosted.seq = seq
        hosted.reply = step
        return step

    def _stop_stepping(self) -> None:
        self._stepping = None
        if self._generators:
            self._generators.__exit__()
            self._generators = None

    def _reset(self, hosted: _HostedGroup, request: Message) -> Message:
        seeds = request.field("seeds", list)
        are_valid = all(seed is None or (type(seed) is int and seed >= 0) for seed in seeds)
        if len(seeds) != hosted.size or not are_valid:
            raise ProtocolError(
                f"A reset needs {hosted.size} seeds, each nil or an integer from 0."
            )
        options = _read_options(request, "options")
        if hosted.group is None:
            hosted.step_options = StepOptions.from_message(request, hosted.size)
            hosted.group = make_group(self._recipe, hosted.size, hosted.step_options, seeds)
            hosted.sets = hosted.group.description.sets
        _update_reset_options(hosted, hosted.group, request)
        observation = without_padding(hosted.sets, hosted.group.reset(seeds, options))
        fields: dict[str, Any] = {"next_step": True} if hosted.step_options.next_step else {}
        if hosted.step_options.infos:
            fields["infos"] = to_plain(hosted.group.infos)
        return Message("started", fields, numbered("observation", observation))

    def _step(self, hosted: _HostedGroup, request: Message) -> Message:
        if hosted.group is None:
            raise ProtocolError("A group must be reset before its first step.")
        action = read_leaves(request, "action", hosted.group.action_leaves, hosted.size)
        _update_reset_options(hosted, hosted.group, request)
        return step_to_message(hosted.group.step(action), hosted.sets)

    def _look(self, request: Message) -> Message:
        """Reply with pictures of some environments, unless the viewer has seen this step."""
        number = request.field("group", int)
        hosted = next((hosted for key, hosted in self._hosted.items() if key[1] == number), None)
        if hosted is None or hosted.group is None or hosted.seq < 0:
            raise RefusalError("not_open", f"Group {number} has not been reset yet.")
        try:
            return answer_look(request, hosted.group.look, hosted.size, [hosted.epoch, hosted.seq])
        except ProtocolError:
            raise
        except RollcastError:  # an isolated environment's process has died
            self._recipe = replace(self._recipe, renders=False)
            raise

    def _drop(self, key: tuple[str, int]) -> None:
        self._stop_stepping()
        hosted = self._hosted.pop(key, None)
        try:
            if hosted and hosted.group:
                hosted.group.close()
        except Exception:
            log.exception("Group %d failed to close", key[1])


def _read_options(request: Message, name: str) -> dict | None:
    options = from_plain(request.fields.get(name))
    if not isinstance(options, dict | None):
        raise ProtocolError(f"`{name}` must be a map or nil.")
    return options


def _update_reset_options(hosted: _HostedGroup, group: AnyGroup, request: Message) -> None:
    if "reset_options" in request.fields:
        options = _read_options(request, "reset_options")
        if options is not None or hosted.reset_options is not None:
            group.set_reset_options(options)
            hosted.reset_options = options


def _save_or_restore(hosted: _HostedGroup, request: Message) -> Message:
    options = hosted.step_options
    if hosted.group is None or not options.recovery_steps or options.next_step:
        raise ProtocolError(
            f"`{request.kind}` needs a first reset with `recovery_steps`, and without `next_step`."
        )
    _update_reset_options(hosted, hosted.group, request)
    return answer_recovery(request, hosted.group)
