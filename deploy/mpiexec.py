"""Starts MPI ranks on this machine: `python -m rollcast.deploy.mpiexec RANKS COMMAND...`.

MPICH's own launcher listens on every interface, and takes any connection for one of its own. This
one listens nowhere. Each rank inherits a socket, on which it speaks version 1 of the process
management interface, PMI, to find the others.
"""

import os
import secrets
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from rollcast.runtime.signals import handle_stop_signals

_CUT_SHORT = 128 + signal.SIGKILL


class Rendezvous:
    """Answers the ranks' PMI requests, each a line of `name=value` words."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._name = f"rollcast_{secrets.token_hex(8)}"
        self._values = {"PMI_process_mapping": f"(vector,(0,1,{size}))"}  # one node has them all
        self._at_barrier = 0
        self._has_started = False
        self._finished: set[int] = set()
        self._gone: set[int] = set()
        self._abort_status: int | None = None

    @property
    def failure(self) -> int | None:
        """The status to end all the ranks with, if one has aborted or left before it finished."""
        is_lost = self._has_started and self._gone - self._finished
        return _CUT_SHORT if is_lost and self._abort_status is None else self._abort_status

    def leave(self, rank: int) -> None:
        self._gone.add(rank)

    def answer(self, rank: int, line: str) -> dict[int, str]:
        """Return the reply for each rank that is due one."""
        self._has_started = True
        request = dict(word.partition("=")[::2] for word in line.split())
        match request:
            case {"cmd": "init"}:
                reply = "response_to_init pmi_version=1 pmi_subversion=1 rc=0"
            case {"cmd": "get_maxes"}:
                reply = "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024"
            case {"cmd": "get_appnum"}:
                reply = "appnum rc=0 appnum=0"
            case {"cmd": "get_universe_size"}:
                reply = f"universe_size rc=0 size={self._size}"
            case {"cmd": "get_my_kvsname"}:  # MPICH names its shared memory after this
                reply = f"my_kvsname rc=0 kvsname={self._name}"
            case {"cmd": "put", "key": key, "value": value}:
                self._values[key] = value
                reply = "put_result rc=0"
            case {"cmd": "get", "key": key} if key in self._values:
                reply = f"get_result rc=0 value={self._values[key]}"
            case {"cmd": "get"}:
                reply = "get_result rc=1 msg=not_found"
            case {"cmd": "barrier_in"}:
                self._at_barrier = (self._at_barrier + 1) % self._size
                released = () if self._at_barrier else range(self._size)
                return dict.fromkeys(released, "cmd=barrier_out rc=0\n")
            case {"cmd": "finalize"}:
                self._finished.add(rank)
                reply = "finalize_ack rc=0"
            case {"cmd": "abort"}:
                self._abort_status = int(request.get("exitcode", 1))
                return {}
            case _:
                print(f"error: Start these ranks with mpirun: {line.strip()}", file=sys.stderr)
                self._abort_status = 1
                return {}
        return {rank: f"cmd={reply}\n"}


def _start_rank(
    rank: int, size: int, command: Sequence[str]
) -> tuple[subprocess.Popen, socket.socket]:
    ours, theirs = socket.socketpair()
    variables = {"PMI_FD": theirs.fileno(), "PMI_RANK": rank, "PMI_SIZE": size}
    variables |= {"MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": size}
    with theirs:
        theirs.set_inheritable(True)
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL if rank else subprocess.PIPE,
            env=os.environ | {name: str(value) for name, value in variables.items()},
            close_fds=False,  # the ranks get whatever this process was given
            start_new_session=True,
        )
    return process, ours


def _serve(connections: Sequence[socket.socket], rank_zero: subprocess.Popen) -> int | None:
    """Answer the ranks until they have all ended, or return the status of a failure."""
    rendezvous = Rendezvous(len(connections))
    # Unlike epoll, poll takes any kind of file as standard input.
    with selectors.PollSelector() as selector:
        selector.register(0, selectors.EVENT_READ)
        for rank, connection in enumerate(connections):
            selector.register(
                connection, selectors.EVENT_READ, (rank, connection.makefile("rb", 0))
            )
        while any(key.data for key in selector.get_map().values()):
            for key, _ in selector.select():
                if not key.data:  # rank 0's input closes when this one does, or this process dies
                    if not os.read(0, 1 << 16) and rank_zero.stdin:
                        selector.unregister(0)
                        rank_zero.stdin.close()
                    continue
                rank, lines = key.data
                line = b""
                with suppress(ConnectionError):
                    line = lines.readline()
                if not line:
                    selector.unregister(key.fileobj)
                    rendezvous.leave(rank)
                    continue
                for receiver, reply in rendezvous.answer(rank, line.decode()).items():
                    with suppress(ConnectionError):
                        connections[receiver].sendall(reply.encode())
            if rendezvous.failure is not None:
                return rendezvous.failure
    return None


def main(size: int, command: Sequence[str]) -> int:
    ranks: list[subprocess.Popen] = []
    received: list[int] = []

    def signal_ranks(number: int) -> None:
        for rank in ranks:
            if rank.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(rank.pid, number)

    def pass_on(number: int, _frame: object) -> None:
        received.append(number)
        signal_ranks(signal.SIGKILL if received.count(signal.SIGINT) > 1 else number)

    with handle_stop_signals(pass_on):
        connections = []
        for number in range(size):
            rank, connection = _start_rank(number, size, command)
            ranks.append(rank)
            connections.append(connection)
        if (failure := _serve(connections, ranks[0])) is not None:
            signal_ranks(signal.SIGKILL)
        statuses = [rank.wait() for rank in ranks]
    if received.count(signal.SIGINT) > 1:
        return 128 + signal.SIGINT
    return max(128 - x if x < 0 else x for x in statuses) if failure is None else failure


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
