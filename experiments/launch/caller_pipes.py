"""Private pipes between a program that calls `train` and the MPI ranks that it launches.

Each rank inherits a pipe through `mpiexec`, and reads the program's objects from it. Rank 0 then
uses its pipe to reach the callbacks, which stay in the program.
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from rollcast.deploy.mpi import launch
from rollcast.learner.steering import Notify, ReadLearner
from rollcast.runtime.imports import adopt_objects, objects_for_child
from rollcast.runtime.lifeline import Channel

_DESCRIPTORS = "ROLLCAST_CALLER_PIPES"


def launch_with_pipes(ranks: int, arguments: Sequence[str], notify: Notify | None) -> int:
    """Launch the ranks, give them this process's objects, and answer rank 0 until they end."""
    with ExitStack() as stack:
        pipes = [[stack.enter_context(end) for end in Pipe()] for _ in range(ranks)]
        channels = [Channel(ours) for ours, _ in pipes]
        theirs = [end for _, end in pipes]

        def serve() -> None:
            for end in theirs:
                end.close()  # or a rank's death would not end a wait for it
            for channel in channels:
                channel.send({"objects": objects_for_child(), "callbacks": notify is not None})
            if notify:
                with closing(channels[0]):  # after any exception, rank 0 must not wait for ever
                    _answer_reports(channels[0], notify)

        descriptors = [end.fileno() for end in theirs]
        variables = {_DESCRIPTORS: ",".join(map(str, descriptors))}
        return launch(ranks, arguments, descriptors, variables, serve)


def join_caller(rank: int, stack: ExitStack) -> Notify | None:
    """Receive the launching program's objects. Return a `Notify` if it has callbacks."""
    if not (listed := os.environ.pop(_DESCRIPTORS, "")):
        return None
    descriptors = list(map(int, listed.split(",")))
    own = descriptors.pop(rank)
    for other in descriptors:
        os.close(other)
    os.set_inheritable(own, False)
    caller = Channel(Connection(own))
    stack.callback(caller.close)
    setup = caller.receive(None)
    adopt_objects(setup["objects"])
    return partial(_send_report, caller) if setup["callbacks"] else None


def _answer_reports(rank_zero: Channel, notify: Notify) -> None:
    def read_learner() -> dict[str, bytes]:
        rank_zero.send({"read_learner": True})
        return rank_zero.receive(None)

    event = ""
    with suppress(EOFError, ConnectionError):  # the launcher's status says what happened
        while event != "end":
            report = rank_zero.receive(None)
            rank_zero.send(notify(report, read_learner))
            event = report["event"]


def _send_report(
    caller: Channel, report: dict[str, Any], read_learner: ReadLearner
) -> dict[str, Any]:
    try:
        caller.send(report)
        while "read_learner" in (answer := caller.receive(None)):
            caller.send(read_learner())
    except (EOFError, ConnectionError):  # the caller has died, so a signal is stopping the run
        return {}
    return answer
