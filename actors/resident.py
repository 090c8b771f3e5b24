"""A resident: the actor that an env server starts beside its workers, for a rank that is far away.

It is a guest whose messages go through the server's own port. It runs only recorded acting.
"""

import socket
from contextlib import closing
from typing import Any

from rollcast.accel.devices import load_backend
from rollcast.actors.actor import JOIN_TIMEOUT_S, serve_rank
from rollcast.actors.job import Job
from rollcast.actors.rollout_worker import RolloutWorker
from rollcast.actors.standby import load_collector
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, ProtocolError
from rollcast.proto.connection import Connection, wait_for
from rollcast.runtime.config import updated
from rollcast.runtime.lifeline import Channel, run_child
from rollcast.runtime.ownership import without_gc_of_imports


def main(spec: dict[str, Any], _: Channel) -> None:
    with without_gc_of_imports():
        backend = load_backend(learns=False)
        load_collector(None)
    with closing(Connection(Address.parse(spec["rank"]))) as rank:
        job = Job(**wait_for(rank.ask(Message("join"), JOIN_TIMEOUT_S)).field("job", dict))
        if not job.is_recorded:
            raise ProtocolError("A resident imports no agent, so its acting must be recorded.")
        servers = [spec["server"]] * len(job.servers)  # it reaches no other
        job = updated(job, servers=servers, narrow_servers=[], is_beside_servers=True)
        with closing(RolloutWorker(job, backend, None, ())) as worker:
            rank.send(Message("ready", {"host": socket.gethostname(), "beside": spec["name"]}))
            serve_rank(rank, worker, lambda: False)


if __name__ == "__main__":
    run_child(main)
