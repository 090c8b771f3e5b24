"""Answers actors that are joining: tells a guest which rank to join, and any actor its `Job`."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

from rollcast.actors.job import Job
from rollcast.proto.codec import Message, ProtocolError
from rollcast.proto.sockets import RefusalError


@dataclass
class JoinHandler:
    job: Job
    outside_servers: list[str]
    """The job's servers, at the addresses by which an actor that joined over TCP reaches them."""
    other_ranks: Sequence[str]
    """The addresses of the other ranks that can take a guest."""
    _guests_directed: int = 0

    def answer(self, request: Message, groups: Sequence[int]) -> Message:
        """Return the reply. The actor must be able to reach the servers of `groups`."""
        if request.kind == "enquire":
            self._check_guest(request.field("release", str))
            return Message("directed", {"address": self._next_rank()})
        if request.kind == "join":
            servers = self.outside_servers if request.fields.get("outside") else self.job.servers
            job = self.job.model_dump() | {"servers": servers}
            needed = {servers[group] for group in groups if servers}
            return Message("job", {"job": job, "needs": list(needed)})
        raise ProtocolError("This is a learner's address, which is for `actor ADDRESS`.")

    def _check_guest(self, release: str) -> None:
        if release != version("rollcast"):
            raise RefusalError(
                "release",
                f"The run is on Rollcast {version('rollcast')}, and this actor is on "
                f"{release!r:.40}. Install the same release on both.",
            )
        if not self.job.servers:
            raise RefusalError(
                "inline",
                "This run steps its environments inside its own actors, so no other can take "
                "them over. Start it with layout.envs=server, and without executor=debug.",
            )

    def _next_rank(self) -> str | None:
        """Return the address of the rank whose turn it is to get a guest, or None for this one."""
        ranks = [None, *self.other_ranks]
        rank = ranks[self._guests_directed % len(ranks)]
        self._guests_directed += 1
        return rank
