"""All that a viewer knows. One thread turns it, and others may read it at any time."""

import itertools
import time
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import zmq

from rollcast.proto.addresses import Address
from rollcast.proto.connection import Waiting
from rollcast.proto.keys import BadKeyError
from rollcast.proto.previews import Preview
from rollcast.runtime.errors import RollcastError
from rollcast.viewer.cameras import Lookout, Order, ServedGroup, film
from rollcast.viewer.runs import RunReader, reachable

GRID = ""
"""What is wanted when no one tile is."""
_SIDES = 320, 960
_WANTED_FOR_S = 1.0
_SURVEY_EVERY_S = 0.25
_READ_EVERY_S = 1.0


class Tile(NamedTuple):
    serial: int
    preview: Preview


class _Spot(NamedTuple):
    server: int
    seat: ServedGroup

    def number(self, env: int) -> int:
        return self.seat.group * self.seat.size + env

    def tile(self, env: int) -> str:
        return f"{self.server}.{self.seat.group}.{env}"


class Scene:
    def __init__(self, subject: Address | RunReader, most_envs: int, fps: float) -> None:
        self._subject = subject
        self._most_envs = most_envs
        self.fps = fps
        self._lookouts: dict[Address, Lookout] = {}
        self._spots: dict[_Spot, list[int]] = {}
        self._tasks: dict[Any, Waiting[None]] = {}
        self._sockets: dict[Any, zmq.Socket | None] = {}
        self._wanted: dict[str, float] = {}
        self._serials = itertools.count(time.time_ns() // 1000)  # a page may outlive a viewer
        self._next_turn = self._next_survey = self._next_read = 0.0
        self._run: dict[str, Any] | None = None
        self.tiles: dict[str, Tile] = {}
        self.state: dict[str, Any] = {}
        self._survey(time.monotonic())

    def want(self, tile: str = GRID) -> None:
        """Pictures are taken only for as long as someone keeps calling this."""
        if tile == GRID or tile in self.tiles:
            self._wanted[tile] = time.monotonic()

    def turn(self) -> None:
        """Do what is due, waiting up to a frame for it."""
        sockets = [(socket, zmq.POLLIN) for socket in self._sockets.values() if socket]
        wait_s = max(0.0, self._next_turn - time.monotonic())
        if sockets:
            zmq.zmq_poll(sockets, int(1000 * wait_s) + 1)
        else:
            time.sleep(wait_s)
        if (now := time.monotonic()) >= self._next_turn:
            self._next_turn = max(now, self._next_turn + 1 / max(10, self.fps))
        if now >= self._next_survey:
            self._next_survey = now + _SURVEY_EVERY_S
            self._survey(now)
        self._sockets = {key: next(task) for key, task in self._tasks.items()}

    def close(self) -> None:
        for task in self._tasks.values():
            task.close()

    def _survey(self, now: float) -> None:
        places = self._places(now)
        known = self._lookouts
        self._lookouts = {a: known.get(a) or Lookout(a) for a, _ in places if a}
        servers = [self._lookouts[address] if address else None for address, _ in places]
        if isinstance(self._subject, Address):
            _refuse_if_hopeless(self._lookouts[self._subject])
        spots = [_Spot(n, seat) for n, s in enumerate(servers) if s for seat in s.seats]
        self._spots = _choose(spots, self._most_envs)

        starts: dict[Any, Any] = {a: lookout.run for a, lookout in self._lookouts.items()}
        for spot in self._spots:
            hooks = partial(self._order, spot), partial(self._show, spot)
            starts[spot] = partial(film, spot.seat, self.fps, *hooks)
        for key in self._tasks.keys() - starts.keys():
            self._tasks.pop(key).close()
        self._tasks = {key: self._tasks.get(key) or start() for key, start in starts.items()}
        self._sockets = {}

        tiles = [
            {"id": spot.tile(env), "group": spot.seat.group, "env": spot.number(env)}
            for spot, envs in self._spots.items()
            for env in envs
        ]
        self.state = {
            "run": self._run,
            "servers": [_describe(s, host) for s, (_, host) in zip(servers, places, strict=True)],
            "tiles": tiles,
            "fps": self.fps,
        }

    def _places(self, now: float) -> list[tuple[Address | None, str]]:
        """Return each server's address, if it can be reached from here, and its host."""
        if isinstance(self._subject, Address):
            return [(self._subject, self._subject.host)]
        if self._run is None or now >= self._next_read:
            self._run = self._subject.read()
            self._next_read = now + _READ_EVERY_S
        return [(reachable(place), place["host"]) for place in self._run["servers"]]

    def _order(self, spot: _Spot) -> Order:
        since = time.monotonic() - _WANTED_FOR_S
        envs = self._spots[spot]
        enlarged = [env for env in envs if self._wanted.get(spot.tile(env), since) > since]
        if self._wanted.get(GRID, since) <= since:
            return Order(enlarged, _SIDES[1], 1)
        sharers = Counter(other.seat.endpoint for other in self._spots)[spot.seat.endpoint]
        return Order(envs, _SIDES[bool(enlarged)], sharers)

    def _show(self, spot: _Spot, env: int, preview: Preview) -> None:
        self.tiles[spot.tile(env)] = Tile(next(self._serials), preview)


def _choose(spots: list[_Spot], most: int) -> dict[_Spot, list[int]]:
    """Share the tiles among the servers, in as few groups as will do."""
    queues: dict[int, list[tuple[_Spot, int]]] = {}
    for spot in spots:
        queues.setdefault(spot.server, []).extend(
            (spot, e) for e in range(min(spot.seat.size, most))
        )
    turns = filter(None, itertools.chain(*itertools.zip_longest(*queues.values())))
    chosen: dict[_Spot, list[int]] = {spot: [] for spot in spots}
    for spot, env in itertools.islice(turns, most):
        chosen[spot].append(env)
    return {spot: envs for spot, envs in chosen.items() if envs}


def _refuse_if_hopeless(server: Lookout) -> None:
    """An address that has never let us in was most likely mistyped, or needs the key."""
    if server.state == "refused" and not server.name and server.problem:
        if isinstance(server.problem, BadKeyError):
            raise server.problem
        raise RollcastError(
            f"{server.address} cannot be watched. {server.problem} Give a run's folder, or the "
            "address that `envserver` printed."
        )


def _describe(server: Lookout | None, host: str) -> dict[str, Any]:
    if server is None:
        problem = "It listens only on its own machine. Start the run with 'layout.bind=*:*'."
        return {"address": host, "name": "", "state": "private", "problem": problem, "envs": 0}
    return {
        "address": host if server.address.path and host else str(server.address),
        "name": server.name,
        "state": server.state,
        "problem": str(server.problem or ""),
        "envs": sum(seat.size for seat in server.seats),
    }
