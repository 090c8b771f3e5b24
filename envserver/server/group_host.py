"""A worker's logic: the groups that it hosts, and which requests they may answer.

No action is applied twice or out of order: an old epoch is refused, and a repeated `seq` is
answered from the last reply.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any

from rollcast.envserver.local.factory import AnyGroup, make_group
from rollcast.envserver.recipe import Recipe
from rollcast.proto.codec import Message, ProtocolError, numbered
from rollcast.proto.plain import from_plain, to_plain
from rollcast.proto.previews import MAX_PREVIEWS, MAX_SIDE, previews_to_message
from rollcast.proto.sockets import RefusalError
from rollcast.proto.step_options import DEFAULT_STEP_OPTIONS, StepOptions
from rollcast.proto.steps import read_leaves, step_to_message
from rollcast.runtime.errors import RollcastError

log = logging.getLogger(__name__)


@dataclass
class _Slot:
    epoch: int
    size: int
    group: AnyGroup | None = None
    step_options: StepOptions = DEFAULT_STEP_OPTIONS
    seq: int = -1
    reply: Message | None = None


class GroupHost:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._slots: dict[tuple[str, int], _Slot] = {}

    def admit(self, run: str, group: int, epoch: int, size: int) -> None:
        """Expect a group. A new epoch gets new environments, as a fault may spoil the old."""
        slot = self._slots.get((run, group))
        if slot is None or slot.epoch != epoch:
            self._drop((run, group))
            self._slots[run, group] = _Slot(epoch, size)

    def clear(self) -> None:
        for key in list(self._slots):
            self._drop(key)

    def handle(self, request: Message) -> Message:
        if request.kind == "look":
            return self._look(request)
        if request.kind not in ("reset", "step"):
            raise ProtocolError(
                f"This endpoint takes reset, step and look, not {request.kind!r:.40}."
            )
        key = request.field("run", str), request.field("group", int)
        epoch = request.field("epoch", int)
        seq = request.field("seq", int)
        slot = self._slots.get(key)
        if slot is None or epoch > slot.epoch:
            raise RefusalError("not_open", f"Group {key[1]} is not open at epoch {epoch}.")
        if epoch < slot.epoch:
            raise RefusalError("old_epoch", f"Group {key[1]} has moved on to epoch {slot.epoch}.")
        if seq == slot.seq and slot.reply:
            return slot.reply
        if seq != slot.seq + 1:
            raise RefusalError("bad_seq", f"Group {key[1]} expects seq {slot.seq + 1}, not {seq}.")
        try:
            reply = (self._reset if request.kind == "reset" else self._step)(slot, request)
        except ProtocolError:
            raise
        except Exception:
            self._drop(key)  # some of its environments may have stepped
            raise
        slot.seq = seq
        slot.reply = reply
        return reply

    def _reset(self, slot: _Slot, request: Message) -> Message:
        seeds = request.field("seeds", list)
        if len(seeds) != slot.size or not all(
            s is None or (type(s) is int and s >= 0) for s in seeds
        ):
            raise ProtocolError(f"A reset needs {slot.size} seeds, each nil or an integer from 0.")
        if not isinstance(options := from_plain(request.fields.get("options")), dict | None):
            raise ProtocolError("A reset's `options` must be a map.")
        if slot.group is None:
            slot.step_options = StepOptions.of(request, slot.size)
            slot.group = make_group(self._recipe, slot.size, slot.step_options)
        observation = slot.group.reset(seeds, options)
        fields: dict[str, Any] = {"next_step": True} if slot.step_options.next_step else {}
        if slot.step_options.infos:
            fields["infos"] = to_plain(slot.group.infos)
        return Message("started", fields, numbered("observation", observation))

    def _step(self, slot: _Slot, request: Message) -> Message:
        if slot.group is None:
            raise ProtocolError("A group must be reset before its first step.")
        action = read_leaves(request, "action", slot.group.action_leaves, slot.size)
        return step_to_message(slot.group.step(action))

    def _look(self, request: Message) -> Message:
        """Nothing is drawn again for a viewer that has seen this step."""
        from rollcast.envserver.local.pictures import to_jpeg  # it loads OpenCV

        number = request.field("group", int)
        envs = request.field("envs", list)
        side = request.field("side", int)
        slot = next((slot for key, slot in self._slots.items() if key[1] == number), None)
        if slot is None or slot.group is None or slot.seq < 0:
            raise RefusalError("not_open", f"Group {number} has not been reset yet.")
        if not all(type(env) is int and 0 <= env < slot.size for env in envs):
            raise ProtocolError(f"`envs` must be numbers from 0 to {slot.size - 1}.")
        if len(envs) > MAX_PREVIEWS or len(set(envs)) < len(envs) or not 0 < side <= MAX_SIDE:
            raise ProtocolError(
                f"A look takes up to {MAX_PREVIEWS} different `envs`, and a `side` up to "
                f"{MAX_SIDE}."
            )
        at = [slot.epoch, slot.seq]
        try:
            previews = [] if request.fields.get("seen") == at else slot.group.look(envs)
        except RollcastError:  # an isolated environment's process has died
            self._recipe = replace(self._recipe, renders=False)
            raise
        if request.fields.get("exact"):
            pictures = numbered("picture", [preview.frames[-1] for preview in previews])
            return Message("looked", {"at": at}, pictures)
        jpegs = [
            preview._replace(frames=[to_jpeg(preview.frames[-1], side)]) for preview in previews
        ]
        return previews_to_message(jpegs, at=at)

    def _drop(self, key: tuple[str, int]) -> None:
        slot = self._slots.pop(key, None)
        try:
            if slot and slot.group:
                slot.group.close()
        except Exception:
            log.exception("Group %d failed to close", key[1])
