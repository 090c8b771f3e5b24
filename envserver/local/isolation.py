"""A group whose environments each have a process and a scratch folder of their own.

The environments step in parallel. A process runs one environment and ends with it, so no global
state passes from one environment to another, or from before a fault to after it.
"""

import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.envserver.local.group import Group
from rollcast.envserver.local.seeded import SeededGroup
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.recovery.snapshots import (
    Restoring,
    Snapshot,
    answer_recovery,
    pack,
    unpack,
    with_snapshot,
)
from rollcast.proto.codec import Message, decode, encode, numbered, unprefixed
from rollcast.proto.description import Description
from rollcast.proto.plain import from_plain, to_plain
from rollcast.proto.previews import Preview, read_numbers
from rollcast.proto.spaces import Leaves
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step, join_steps, step_from_message, step_to_message
from rollcast.runtime.children import Child, stop_children
from rollcast.runtime.lifeline import (
    Channel,
    inherited_scratch,
    run_child,
    set_watchdog,
    watchdog_left,
)


class IsolatedGroup:
    """A group with one child process per environment. It forwards each of `Group`'s methods."""

    def __init__(
        self,
        recipe: Recipe,
        size: int,
        step_options: StepOptions,
        seeds: Sequence[int | None] | None,
    ) -> None:
        child_recipe = asdict(replace(recipe, isolate=False, vectorize="scalar"))
        self._next_step = step_options.next_step
        self._max_set_size = step_options.max_set_size
        self.infos: list[dict] = []
        self._restoring: dict[int, Restoring] = {}
        self._folders = [
            tempfile.TemporaryDirectory(prefix="rollcast-env-", dir=inherited_scratch())
            for _ in range(size)
        ]
        self._children = [
            Child(
                "An environment's process",
                "rollcast.envserver.local.isolation",
                {
                    "recipe": child_recipe,
                    "folder": folder.name,
                    "step_options": step_options._replace(turns=step_options.turns[env : env + 1]),
                    "env": env,
                    "seeds": seeds and seeds[env : env + 1],
                },
                scratch=Path(folder.name),
            )
            for env, folder in enumerate(self._folders)
        ]
        try:
            self._fetch_description()
        except BaseException:
            self.close()
            raise
        self.action_leaves = self.description.action_leaves

    def set_reset_options(self, options: dict | None) -> None:
        request = Message("reset_options", {"options": to_plain(options)})
        self._ask(dict.fromkeys(range(len(self._children)), request))

    def reset(self, seeds: Sequence[int | None], options: dict | None = None) -> Leaves:
        resets = (Message("reset", {"seed": seed, "options": to_plain(options)}) for seed in seeds)
        replies = self._ask(dict(enumerate(resets)))
        self.infos = [info for reply in replies for info in from_plain(reply.fields["infos"])]
        self._fetch_description()  # only now is it known whether there is a mask
        leaves = (unprefixed("observation", reply.arrays).values() for reply in replies)
        return tuple(map(np.concatenate, zip(*leaves, strict=True)))

    def step(self, action: Leaves) -> Step:
        requests = {
            env: Message("step", {}, numbered("action", [leaf[env : env + 1] for leaf in action]))
            for env in range(len(self._children))
        }
        leaves = self.description.observation_leaves
        replies = self._ask(requests)
        return join_steps([step_from_message(r, leaves, 1, self._next_step) for r in replies])

    def look(self, envs: Sequence[int], every_frame: bool = False) -> list[Preview]:
        replies = self._ask(dict.fromkeys(envs, Message("look", {"every_frame": every_frame})))
        previews = []
        for reply in replies:
            preview = Preview(list(reply.arrays.values()), *reply.fields["details"])
            previews.append(preview._replace(numbers=read_numbers(reply.fields["numbers"])))
        return previews

    def snapshot(self) -> Snapshot:
        replies = self._ask(dict.fromkeys(range(len(self._children)), Message("save")))
        parts = list(map(Snapshot.from_message, replies))
        failed = next((part for part in parts if not part.data), None)
        return failed or Snapshot(pack([part.data for part in parts]))

    def restore(self, snapshot: bytes | None) -> Restoring:
        if snapshot:
            requests = {n: with_snapshot("restore", x) for n, x in enumerate(unpack(snapshot))}
        else:
            requests = {n: Message("restore") for n, x in self._restoring.items() if not x.done}
        self._restoring |= zip(
            requests, map(Restoring.from_message, self._ask(requests)), strict=True
        )
        done, *causes = zip(*self._restoring.values(), strict=True)
        return Restoring(all(done), *map(max, causes))

    def close(self) -> None:
        stop_children(self._children)
        for folder in self._folders:
            folder.cleanup()

    def _fetch_description(self) -> None:
        (reply,) = self._ask({0: Message("describe")})
        described = Description.from_data(reply.field("description", dict))
        self.description = described.with_max_set_size(self._max_set_size)

    def _ask(self, requests: dict[int, Message]) -> list[Message]:
        """Send each environment its request, and then wait for all the replies."""
        # Pass the watchdog on, as a child that hangs in native code would outlive this process.
        deadline = {"watchdog_s": watchdog_left() and watchdog_left() + 1}
        for env, request in requests.items():
            self._children[env].channel.send(_to_document(request) | deadline)
        return [_from_document(self._children[env].report(None)) for env in requests]


def _to_document(message: Message) -> dict[str, Any]:
    return {"frames": [bytes(frame) for frame in encode(message)]}


def _from_document(document: Any) -> Message:
    return decode(document["frames"])


def main(spec: dict[str, Any], parent: Channel) -> None:
    """Run one environment in its own folder, and answer the parent's requests."""
    sys.path.append(str(Path.cwd()))  # a module in the working folder must still be found
    os.chdir(spec["folder"])
    os.environ["TMPDIR"] = tempfile.tempdir = spec["folder"]
    with ExitStack() as stack:
        group = None
        while True:
            request = parent.receive(None)
            set_watchdog(request["watchdog_s"])
            group = group or stack.enter_context(closing(_make_group(spec)))
            reply = _answer(group, _from_document(request))
            set_watchdog(0)
            parent.send(_to_document(reply))


def _make_group(spec: dict[str, Any]) -> Group:
    recipe = Recipe(**spec["recipe"])
    step_options = StepOptions(*spec["step_options"])
    if spec["seeds"]:
        return SeededGroup(recipe, spec["seeds"], step_options, spec["env"])
    return Group(recipe, 1, step_options, spec["env"])


def _answer(group: Group, request: Message) -> Message:
    match request.kind:
        case "reset":
            first = group.reset([request.fields["seed"]], from_plain(request.fields["options"]))
            return Message("", {"infos": to_plain(group.infos)}, numbered("observation", first))
        case "reset_options":
            group.set_reset_options(from_plain(request.fields["options"]))
            return Message("")
        case "step":
            return step_to_message(group.step(tuple(request.arrays.values())))
        case "save" | "restore":
            return answer_recovery(request, group)
        case "look":
            (preview,) = group.look([0], request.fields["every_frame"])
            details = preview.rendered, preview.length, preview.episode_return
            fields = {"details": details, "numbers": preview.numbers}
            return Message("", fields, numbered("frame", preview.frames))
    return Message("", {"description": group.description.to_data()})


if __name__ == "__main__":
    run_child(main)
