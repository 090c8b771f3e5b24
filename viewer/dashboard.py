"""Everything that the viewer shows, and the loop that keeps it up to date.

One thread calls `Dashboard.update`. Other threads may read `state` and `tiles` at any time.
"""

import itertools
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import zmq

from rollcast.proto.addresses import Address
from rollcast.proto.connection import Waiting
from rollcast.proto.keys import BadKeyError
from rollcast.proto.network.reachability import reachable_address
from rollcast.proto.polling import Pollable
from rollcast.proto.previews import Preview
from rollcast.runtime.errors import RollcastError
from rollcast.viewer.pollers import PreviewPoller, PreviewRequest, ServedGroup, ServerPoller
from rollcast.viewer.run_reader import RunReader

GRID = ""
"""The tile id that stands for the whole grid."""
_GRID_PIXELS = 320
_ENLARGED_PIXELS = 960
_REQUEST_LASTS_S = 1.0
_REFRESH_EVERY_S = 0.25
_MIN_UPDATES_PER_S = 10


class Tile(NamedTuple):
    """The latest picture of one environment."""

    serial: int
    """A number that rises with every picture, so that a page can ask for only the newer ones."""
    preview: Preview


class _Server(NamedTuple):
    host: str
    address: Address | None
    """The server's address, or None if it cannot be reached from this machine."""
    inline: bool = False
    """Whether this is an actor, which answers for its own environments as a server would."""


class _Group(NamedTuple):
    server_index: int
    served: ServedGroup

    def index_in_run(self, env: int) -> int:
        return self.served.group * self.served.size + env

    def tile_id(self, env: int) -> str:
        return f"{self.server_index}.{self.served.group}.{env}"


class Dashboard:
    """Follows one env server or one run, and holds its state and its environments' pictures."""

    def __init__(self, target: Address | RunReader, max_envs: int, fps: float) -> None:
        self.fps = fps
        self.tiles: dict[str, Tile] = {}
        self.state: dict[str, Any] = {}
        """What the page gets from `/state`. It is replaced whole, and never changed in place."""
        self._target = target
        self._max_envs = max_envs
        self._run: dict[str, Any] | None = None
        self._server_pollers: dict[Address, ServerPoller] = {}
        self._preview_pollers: dict[_Group, PreviewPoller] = {}
        self._groups: dict[tuple[Address, int], _Group] = {}
        self._shown_envs: dict[_Group, list[int]] = {}
        self._tasks: dict[Address | _Group, Waiting[None]] = {}
        self._awaited_sockets: list[Pollable | None] = []
        self._requested_at: dict[str, float] = {}
        # Serials start from the clock, since an open page may outlive one viewer and meet the next.
        self._serials = itertools.count(time.time_ns() // 1000)
        self._next_update = 0.0
        self._next_refresh = 0.0
        self._refresh(time.monotonic())

    def request_pictures(self, tile_id: str = GRID) -> None:
        """Ask for pictures for the next second. Nothing is rendered unless this is repeated."""
        if tile_id == GRID or tile_id in self.tiles:
            self._requested_at[tile_id] = time.monotonic()

    def update(self) -> None:
        """Wait up to one frame for a reply, and then advance every poller."""
        sockets = [(awaited, zmq.POLLIN) for awaited in self._awaited_sockets if awaited]
        wait_s = max(0.0, self._next_update - time.monotonic())
        if sockets:
            zmq.zmq_poll(sockets, int(1000 * wait_s) + 1)
        else:
            time.sleep(wait_s)
        now = time.monotonic()
        if now >= self._next_update:
            self._next_update = max(now, self._next_update + 1 / max(_MIN_UPDATES_PER_S, self.fps))
        if now >= self._next_refresh:
            self._next_refresh = now + _REFRESH_EVERY_S
            self._refresh(now)
        self._awaited_sockets = [next(task) for task in self._tasks.values()]

    def close(self) -> None:
        for task in self._tasks.values():
            task.close()

    def _refresh(self, now: float) -> None:
        """Find the current servers and groups, choose the tiles, and publish a new `state`."""
        servers = self._find_servers()
        self._server_pollers = {
            address: self._server_pollers.get(address) or ServerPoller(address, patient=inline)
            for _, address, inline in servers
            if address
        }
        if isinstance(self._target, Address):
            _raise_if_never_accepted(self._server_pollers[self._target])
        self._shown_envs = _choose_envs(self._find_groups(servers), self._max_envs)
        self._start_and_stop_tasks()
        overdue = {
            x: s for x, poller in self._preview_pollers.items() if (s := poller.overdue_s(now))
        }
        unanswered = {x: s for x, s in overdue.items() if not self._may_be_starting(x)}
        tiles = [
            {
                "id": group.tile_id(env),
                "group": group.served.group,
                "env": group.index_in_run(env),
                "unanswered_s": unanswered.get(group),
            }
            for group, envs in self._shown_envs.items()
            for env in envs
        ]
        delays = {group.server_index: "starting" if self._run else "busy" for group in overdue}
        delays |= {group.server_index: "not answering" for group in unanswered}
        self.state = {
            "run": self._run,
            "servers": [
                self._describe(x, delays.get(index)) | {"inline": x.inline}
                for index, x in enumerate(servers)
            ],
            "tiles": tiles,
            "fps": self.fps,
        }

    def _find_servers(self) -> list[_Server]:
        if isinstance(self._target, Address):
            return [_Server(self._target.host, self._target)]
        self._run = self._target.read()
        return [
            _Server(found["host"], reachable_address(found), found.get("inline", False))
            for found in self._run["servers"]
        ]

    def _find_groups(self, servers: list[_Server]) -> list[_Group]:
        """Return the open groups. A run's are kept while a fault has closed them for a moment."""
        earlier = self._groups if self._run else {}
        self._groups = {key: x for key, x in earlier.items() if key[0] in self._server_pollers}
        for index, (_, address, _) in enumerate(servers):
            if address:
                for served in self._server_pollers[address].groups:
                    self._groups[address, served.group] = _Group(index, served)
        return sorted(self._groups.values(), key=lambda x: (x.server_index, x.served.group))

    def _may_be_starting(self, group: _Group) -> bool:
        """Return whether the group's worker may be making environments, which can take minutes."""
        if self._run:
            return self._run["health"]["status"] == "starting"
        return any(
            other.served.endpoint == group.served.endpoint and not poller.has_had_pictures
            for other, poller in self._preview_pollers.items()
        )

    def _start_and_stop_tasks(self) -> None:
        """Keep one poller running for each reachable server, and one for each group shown."""
        self._preview_pollers = {
            group: self._preview_pollers.get(group) or self._make_preview_poller(group)
            for group in self._shown_envs
        }
        wanted: dict[Address | _Group, Callable[[], Waiting[None]]] = {
            address: poller.run for address, poller in self._server_pollers.items()
        }
        wanted |= {group: poller.run for group, poller in self._preview_pollers.items()}
        for key in self._tasks.keys() - wanted.keys():
            self._tasks.pop(key).close()
        self._tasks = {key: self._tasks.get(key) or start() for key, start in wanted.items()}
        self._awaited_sockets = []

    def _make_preview_poller(self, group: _Group) -> PreviewPoller:
        request = partial(self._preview_request, group)
        return PreviewPoller(group.served, self.fps, request, partial(self._store_preview, group))

    def _preview_request(self, group: _Group) -> PreviewRequest:
        envs = self._shown_envs[group]
        enlarged = [env for env in envs if self._is_requested(group.tile_id(env))]
        if not self._is_requested(GRID):
            return PreviewRequest(enlarged, _ENLARGED_PIXELS, groups_on_worker=1)
        worker = group.served.endpoint
        groups_on_worker = sum(other.served.endpoint == worker for other in self._shown_envs)
        max_side = _ENLARGED_PIXELS if enlarged else _GRID_PIXELS
        return PreviewRequest(envs, max_side, groups_on_worker)

    def _is_requested(self, tile_id: str) -> bool:
        requested_at = self._requested_at.get(tile_id)
        return requested_at is not None and time.monotonic() - requested_at < _REQUEST_LASTS_S

    def _store_preview(self, group: _Group, env: int, preview: Preview) -> None:
        self.tiles[group.tile_id(env)] = Tile(next(self._serials), preview)

    def _describe(self, server: _Server, delay: str | None) -> dict[str, Any]:
        """Return a server's row for the page. `delay` is its state if a worker owes pictures."""
        host, address, _ = server
        if address is None:
            problem = "It listens only on its own machine. Start the run with 'layout.bind=*:*'."
            if host == socket.gethostname():
                problem = "Its socket has been removed, or belongs to another user."
            return {"address": host, "name": "", "state": "private", "problem": problem, "envs": 0}
        poller = self._server_pollers[address]
        return {
            "address": host if address.path and host else str(address),
            "name": poller.name,
            "state": delay if delay and poller.state == "serving" else poller.state,
            "problem": str(poller.problem or ""),
            "envs": sum(group.size for group in poller.groups),
        }


def _choose_envs(groups: list[_Group], max_envs: int) -> dict[_Group, list[int]]:
    """Choose the environments to show: evenly from the servers, in the fewest groups."""
    by_server: dict[int, list[tuple[_Group, int]]] = {}
    for group in groups:
        candidates = [(group, env) for env in range(min(group.served.size, max_envs))]
        by_server.setdefault(group.server_index, []).extend(candidates)
    round_robin = filter(None, itertools.chain(*itertools.zip_longest(*by_server.values())))
    chosen: dict[_Group, list[int]] = {group: [] for group in groups}
    for group, env in itertools.islice(round_robin, max_envs):
        chosen[group].append(env)
    return {group: envs for group, envs in chosen.items() if envs}


def _raise_if_never_accepted(server: ServerPoller) -> None:
    """Stop if the server refuses at first contact: its address is mistyped, or it needs the key."""
    if server.state == "refused" and not server.name and server.problem:
        if isinstance(server.problem, BadKeyError):
            raise server.problem
        raise RollcastError(
            f"{server.address} cannot be watched. {server.problem} Give a run's folder, or the "
            "address that `envserver` printed."
        )
