"""Answers actors that are joining: tells a guest which rank to join, and any actor its `Job`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rollcast.actors.job import Job
from rollcast.proto.codec import Message, ProtocolError
from rollcast.proto.network.speed import answer_probe
from rollcast.proto.sockets import RefusalError
from rollcast.runtime.release import release


@dataclass
class JoinHandler:
    job: Job
    outside_servers: list[str]
    """The job's servers, at the addresses by which an actor that joined over TCP reaches them."""
    other_ranks: Sequence[str]
    """The addresses of the other ranks that can take a guest."""
    actor_addresses: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """Where each actor with inline environments listens: on this machine, and then for TCP."""
    _guests_directed: int = 0
    _release: str = field(default_factory=release)
    """Rollcast's release at the run's start, since its source may be edited later."""

    def answer(self, request: Message, groups: Sequence[int], hosts: Mapping[int, int]) -> Message:
        """Answer an `enquire`, `probe` or `join`. A joiner must reach the servers of `groups`.

        `hosts` has the number of the actor that each inline group lives in, which is its server.
        """
        if request.kind == "enquire":
            self._check_guest(request.field("release", str))
            return Message("directed", {"address": self._next_rank()})
        if request.kind == "probe":
            return answer_probe(request)
        if request.kind == "join":
            is_outside = request.fields.get("outside")
            servers = self.outside_servers if is_outside else self.job.servers
            if hosts:
                groups = list(hosts)
                servers = [""] * (max(hosts) + 1)
                for group, actor in hosts.items():
                    servers[group] = self.actor_addresses[actor][-1 if is_outside else 0]
            job = self.job.model_dump() | {"servers": servers}
            needed = {servers[group] for group in groups}
            return Message("job", {"job": job, "needs": list(needed)})
        raise ProtocolError("This is a learner's address, which is for `actor ADDRESS`.")

    def _check_guest(self, guests_release: str) -> None:
        if self.job.searches:
            raise RefusalError(
                "search",
                "The run's actors search their own environments, which no guest can reach. For "
                "more of them, give it more ranks.",
            )
        if guests_release != self._release:
            raise RefusalError(
                "release",
                f"The run is on Rollcast {self._release}, and this actor is on "
                f"{guests_release!r:.40}. Install the same release on both.",
            )

    def _next_rank(self) -> str | None:
        """Return the address of the rank whose turn it is to get a guest, or None for this one."""
        ranks = [None, *self.other_ranks]
        rank = ranks[self._guests_directed % len(ranks)]
        self._guests_directed += 1
        return rank
