"""Answers actors that are not yet working: which rank they should join, and what its job is."""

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
    """The job's servers, as an actor that has come over TCP reaches them."""
    ranks: Sequence[str]
    """The addresses of the other ranks that can take an actor."""
    _enquiries: int = 0

    def answer(self, request: Message, groups: Sequence[int]) -> Message:
        """`groups` are those that the rank could deal out now."""
        if request.kind == "enquire":
            return Message("directed", {"address": self._direct(request.field("release", str))})
        if request.kind == "join":
            servers = self.outside_servers if request.fields.get("outside") else self.job.servers
            job = self.job.model_dump() | {"servers": servers}
            return Message(
                "job", {"job": job, "needs": list({servers[g] for g in groups if servers})}
            )
        raise ProtocolError("This is a learner's address, which is for `actor ADDRESS`.")

    def _direct(self, release: str) -> str | None:
        """Each rank gets a guest in turn. None is this one."""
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
                "them over. Start it without layout.envs=inline.",
            )
        self._enquiries += 1
        return [None, *self.ranks][(self._enquiries - 1) % (1 + len(self.ranks))]
