"""An env server for an old `gym` environment, from docs/protocol.md alone.

    python standalone_server.py CartPole-v1 --envs 8 --bind tcp://127.0.0.1:5555

It needs Python 3.8 or later, pyzmq, msgpack and NumPy, beside the environment's own packages.
Spaces are Box or Discrete. It uses no key, so it listens only on this machine, and on Linux
only to this user.
"""

import argparse
import importlib
import json
import os
import random
import re
import runpy
import shutil
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from contextlib import suppress

import msgpack
import numpy as np
import zmq

TRIAL_STEPS = 200
"""The steps with no draw from a global generator after which a group is taken never to draw."""


class RefusalError(Exception):
    """A request that the server declines. The arguments are the error's code and its message."""


def require(condition, code, message):
    if not condition:
        raise RefusalError(code, message)


def normalizers_of(env):
    """Report the wrappers that keep running statistics, which no checkpoint would have."""
    kinds = {"NormalizeObservation": "observations", "NormalizeReward": "rewards"}
    found = {}
    while env is not None:
        if type(env).__name__ in kinds and vars(env).get("_update_running_mean", True):
            found[kinds[type(env).__name__]] = "kept"
        inner = getattr(env, "env", None)
        env = None if inner is env else inner
    return found


def make(name, kwargs):
    """Make an environment from a gym id, `module:Id`, `module:Class` or `file.py:make_env`."""
    source, _, short = name.rpartition(":")
    names = {}
    if source.endswith(".py"):
        sys.path.insert(0, os.path.dirname(os.path.abspath(source)))
        names = runpy.run_path(source)
    elif source:
        names = vars(importlib.import_module(source))
    if short in names:
        return names[short](**kwargs)
    return importlib.import_module("gym").make(short, **kwargs)


def describe(space):
    """Return a space as the protocol describes one."""
    kind = type(space).__name__
    if kind == "Discrete":
        return {
            "type": kind,
            "dtype": "<i8",
            "shape": [],
            "n": int(space.n),
            "start": int(getattr(space, "start", 0)),
        }
    if kind != "Box":
        sys.exit(f"This server takes Box and Discrete spaces, not {kind}. Wrap the environment.")
    return {
        "type": kind,
        "dtype": np.dtype(space.dtype).str,
        "shape": list(space.shape),
        "low": describe_bound(space.low),
        "high": describe_bound(space.high),
    }


def describe_bound(bound):
    return [None if np.isinf(x) else x for x in np.ravel(bound).tolist()]


def seed_globals(*key):
    random.seed(repr(key))
    np.random.seed([random.getrandbits(32) for _ in range(4)])


def global_states():
    name, words, *rest = np.random.get_state()
    return random.getstate(), (name, words.tolist(), *rest)


def close(env):
    try:
        env.close()
    except Exception as error:
        print(f"Going on, though {type(env).__name__} failed to close: {error!r}", flush=True)


class Group:
    """Environments that step together. `reset` and `step` return (kind, fields, arrays)."""

    def __init__(self, server, size, epoch):
        self.server = server
        self.size = size
        self.epoch = epoch
        self.envs = []
        self.seq = -1
        self.reply = None
        self.steps = 0
        self.draws = False
        self.reset_options = None
        self.states = global_states()

    def answer(self, header, arrays):
        """Reset or step with the group's own states of `random` and `np.random`, so runs repeat."""
        act = getattr(self, header["kind"])
        self.reset_options = header.get("reset_options", self.reset_options)
        if not self.draws and self.seq > TRIAL_STEPS and header["kind"] == "step":
            return act(header, arrays)  # swapping the states would cost more than some steps do
        random.setstate(self.states[0])
        np.random.set_state(self.states[1])
        reply = act(header, arrays)
        before = self.states
        self.states = global_states()
        self.draws = self.draws or self.states != before
        return reply

    def reset(self, header, arrays):
        require(
            len(header["seeds"]) == self.size, "bad_request", "Give a seed for each environment."
        )
        seeded = any(seed is not None for seed in header["seeds"])
        if seeded or not self.envs:
            seed_globals(header["seeds"] if seeded else os.urandom(16))
            self.states = global_states()
        if not self.envs:
            self.envs = [self.server.make() for _ in range(self.size)]
            self.next_step = bool(header.get("next_step"))
        require(not header.get("tasks"), "bad_request", "An old gym environment takes no tasks.")
        for env, seed in zip(self.envs, header["seeds"]):
            if seed is not None and hasattr(env, "seed"):
                env.seed(seed)
        self.returns = [0.0] * self.size
        self.lengths = [0] * self.size
        self.awaiting_reset = set()
        self.steps = 0
        first = self.to_batch(
            {n: self.copy(n, self.restart(env)) for n, env in enumerate(self.envs)}
        )
        return "started", {"next_step": self.next_step}, {"observation.0": first}

    def step(self, header, arrays):
        actions = arrays["action.0"]
        space = self.server.actions
        shape = (self.size, *space["shape"])
        fits = actions.dtype.str == space["dtype"] and actions.shape == shape
        require(
            fits and self.envs, "bad_request", "Reset first, and give actions of the action space."
        )
        self.steps += 1
        rows = []
        finals = {}
        episodes = []
        for n, (env, action) in enumerate(zip(self.envs, actions)):
            if n in self.awaiting_reset:
                self.awaiting_reset.remove(n)
                rows.append((self.copy(n, self.restart(env)), 0.0, False, False))
                continue
            observation, reward, done, info = env.step(
                action.item() if space["type"] == "Discrete" else action.copy()
            )
            self.returns[n] += float(reward)
            self.lengths[n] += 1
            at_limit = not done and self.lengths[n] == self.server.max_episode_steps
            truncated = bool(info.get("TimeLimit.truncated")) or at_limit
            if done or truncated:
                episodes.append([n, self.returns[n], self.lengths[n]])
                self.returns[n] = 0.0
                self.lengths[n] = 0
                if self.next_step:
                    self.awaiting_reset.add(n)
                else:
                    finals[n] = self.copy(n, observation)
                    observation = self.restart(env)
            rows.append(
                (self.copy(n, observation), float(reward), bool(done) and not truncated, truncated)
            )
        observations, rewards, terminations, truncations = zip(*rows)
        reply = {
            "reward": np.array(rewards),
            "terminated": np.array(terminations),
            "truncated": np.array(truncations),
        }
        require(np.isfinite(reply["reward"]).all(), "failed", "A reward was not finite.")
        if finals:
            reply["final_observation.0"] = self.to_batch(finals)
        return (
            "stepped",
            {"episodes": episodes},
            {"observation.0": self.to_batch(dict(enumerate(observations))), **reply},
        )

    def restart(self, env):
        """Reset one environment. Only a client that sets options needs `reset` to take them."""
        return env.reset() if self.reset_options is None else env.reset(options=self.reset_options)

    def copy(self, n, observation):
        """Return a copy of environment n's observation, if it is numbers of the right shape."""
        try:
            array = np.array(observation)
            if array.dtype.kind == "O":
                array = np.array(array.tolist())
        except ValueError:  # it is ragged
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            self.refuse_observation(n, f"of {observation!r:.200}")
        if list(array.shape) != self.server.observations["shape"]:
            self.refuse_observation(n, f"of shape {array.shape}")
        return array

    def to_batch(self, observations):
        """Stack observations, given by environment, if their space's dtype can hold each value."""
        space = self.server.observations
        given = np.array(list(observations.values()))
        batch = given
        if given.dtype != space["dtype"]:
            with np.errstate(all="ignore"):
                batch = given.astype(space["dtype"])
        fits = np.isfinite(batch) if batch.dtype.kind == "f" else batch == given
        if space["type"] == "Discrete":
            fits &= (batch >= space["start"]) & (batch < space["start"] + space["n"])
        if np.count_nonzero(fits) != fits.size:
            place = tuple(np.argwhere(~fits)[0])
            self.refuse_observation(list(observations)[place[0]], f"with {given[place]} in it")
        return batch

    def refuse_observation(self, n, problem):
        space = self.server.observations
        name = self.server.description["name"]
        raise RefusalError(
            "failed",
            f"At step {self.steps}, environment {n} of a group of {name} returned an "
            f"observation {problem}. Return finite numbers that fit its {space['type']} "
            f"of {np.dtype(space['dtype'])} and shape {tuple(space['shape'])}.",
        )

    def close(self):
        while self.envs:
            close(self.envs.pop())


class Server:
    """Holds the groups of one run at a time, and answers its requests."""

    def __init__(self, name, kwargs, max_episode_steps, capacity):
        self.make = lambda: make(name, kwargs)
        self.max_episode_steps = max_episode_steps
        self.capacity = capacity
        seed_globals("import")
        env = self.make()
        self.observations = describe(env.observation_space)
        self.actions = describe(env.action_space)
        normalizers = normalizers_of(env)
        close(env)
        # Customized, since Gymnasium's environment of the same name need not be this one.
        self.description = {
            "name": name,
            "observation_space": self.observations,
            "action_space": self.actions,
            "customized": True,
            "normalizers": normalizers,
        }
        self.run = None
        self.last_heard = 0.0
        self.groups = {}
        self.next_log = {}

    def log_refusal(self, code, message):
        """Print a refusal on one line, at most once a minute for each code."""
        if code in ("busy", "full", "bad_request") and time.monotonic() >= self.next_log.get(
            code, 0
        ):
            self.next_log[code] = time.monotonic() + 60
            print(f"Refused a client: {message!r:.300}", flush=True)

    def answer(self, header, arrays):
        """Return the reply to a request, as (kind, fields, arrays)."""
        kind = header["kind"]
        if kind == "hello":
            fields = {"description": self.description, "capacity": self.capacity, "workers": 1}
            return "welcome", fields, {}
        if kind == "release":
            if header["run"] == self.run:
                self.switch_run(None)
            return "released", {}, {}
        if kind in ("hold", "open"):
            if header["run"] != self.run:
                require(
                    not self.run or time.monotonic() > self.last_heard + 3,
                    "busy",
                    "Another run holds this server.",
                )
                self.switch_run(header["run"])
            self.last_heard = time.monotonic()
            if kind == "hold":
                return "held", {}, {}
            return self.open(header["group"], header["epoch"], header["size"])
        require(kind in ("reset", "step"), "bad_request", f"This server does not take {kind}.")
        return self.reset_or_step(header, arrays)

    def switch_run(self, run):
        """Close the current run's groups, and give the hold to `run`, which may be None."""
        for group in self.groups.values():
            group.close()
        self.run = run
        self.groups = {}

    def open(self, number, epoch, size):
        old = self.groups.get(number)
        require(not old or epoch >= old.epoch, "old_epoch", "The group has moved on.")
        others = sum(group.size for group in self.groups.values() if group is not old)
        require(
            0 < size <= self.capacity - others, "full", "Start this server with a larger --envs."
        )
        if not old or epoch > old.epoch:
            self.groups[number] = Group(self, size, epoch)
            if old:
                old.close()
        return "opened", {}, {}

    def reset_or_step(self, header, arrays):
        """Carry out the request with the next `seq`. A repeated `seq` gets the last reply again."""
        group = self.groups.get(header["group"]) if header["run"] == self.run else None
        require(group and header["epoch"] <= group.epoch, "not_open", "Open the group first.")
        require(header["epoch"] == group.epoch, "old_epoch", "The group has moved on.")
        if header["seq"] != group.seq or not group.reply:
            require(header["seq"] == group.seq + 1, "bad_seq", f"The next seq is {group.seq + 1}.")
            signal.setitimer(signal.ITIMER_REAL, header.get("timeout_s", 0))  # it ends the process
            began = time.perf_counter()
            try:
                group.reply = group.answer(header, arrays)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            group.seq = header["seq"]
            self.last_heard = time.monotonic()
            group.reply[1]["reset_options"] = group.reset_options is not None
            group.reply[1]["seconds"] = time.perf_counter() - began
        return group.reply


def array_in_field(_code, data):
    dtype, shape, raw = msgpack.unpackb(data)
    return np.frombuffer(raw, dtype).reshape(shape).copy()


def handle(server, frames):
    """Return the frames of the reply to a request's frames. Any failure becomes an error reply."""
    request = 0
    code = "bad_request"
    try:
        require(frames[0] == b"\x01", "bad_request", "This server speaks version 1.")
        header = msgpack.unpackb(frames[1], ext_hook=array_in_field)
        request = header.get("id", 0)
        listed = header.get("arrays", [])
        require(len(listed) == len(frames) - 2, "bad_request", "List each array's frame.")
        arrays = {
            name: np.frombuffer(data, dtype).reshape(shape)
            for (name, dtype, shape), data in zip(listed, frames[2:])
        }
        code = "failed" if header["kind"] in ("reset", "step") else code
        kind, fields, arrays = server.answer(header, arrays)
    except RefusalError as refusal:
        kind = "error"
        fields = dict(zip(("code", "message"), refusal.args))
        arrays = {}
    except Exception as error:
        kind = "error"
        arrays = {}
        fields = {"code": code, "message": repr(error), "traceback": traceback.format_exc()}
    if kind == "error":
        server.log_refusal(fields["code"], fields["message"])
    listed = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
    header = {"kind": kind, "id": request, **fields, "arrays": listed}
    packed = msgpack.packb(header, unicode_errors="backslashreplace")
    return [b"\x01", packed, *(array.tobytes() for array in arrays.values())]


def exit_with_parent(address):
    """Wait until the parent writes a byte to standard input or dies, and then kill this process."""
    if not os.read(0, 1):
        shutil.rmtree(os.path.dirname(address[len("ipc://") :]), ignore_errors=True)
    if os.getpgrp() == os.getpid():  # the process group then holds whatever the simulator started
        os.killpg(os.getpid(), signal.SIGKILL)
    else:
        os.kill(os.getpid(), signal.SIGKILL)


def is_own_peer(connection):
    """Return whether Linux lists the other end of a TCP connection as this user's, or root's."""
    ends = [
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
        for host, port in (connection.getpeername(), connection.getsockname())
    ]
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table) as lines:
            for row in map(str.split, lines):
                # An IPv6 socket's address ends with the IPv4 one. A closed socket has inode 0.
                if [end[-13:] for end in row[1:3]] == ends and row[9] != "0":
                    return int(row[7]) in (os.geteuid(), 0)
    return False


def keep_out_other_users(events, questions):
    """Cut off other users' connections, and let a handshake finish only when none is left.

    ZeroMQ asks about each handshake (its RFC 27), but does not say whose connection it is.
    """
    strangers = set()
    while True:
        readable, _, _ = zmq.select([events] if strangers else [events, questions], [], [])
        if events.poll(0):
            packed, address = events.recv_multipart()
            kind, descriptor = struct.unpack("=Hi", packed)
            strangers.discard(descriptor)
            if kind == zmq.EVENT_ACCEPTED:
                strangers.add(descriptor)
                with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
                    name = connection.getsockname()  # the descriptor may have been used again
                    if address.decode() == "tcp://" + ":".join(map(str, name)):
                        if is_own_peer(connection):
                            strangers.remove(descriptor)
                        else:
                            connection.shutdown(socket.SHUT_RDWR)
        elif questions in readable:
            questions.send_multipart([*questions.recv_multipart()[:2], b"200", b"", b"", b""])


def listen(address):
    """Return a bound socket that only this user can reach, except over TCP on macOS."""
    context = zmq.Context()
    router = context.socket(zmq.ROUTER)
    if address.startswith("tcp://") and os.path.exists("/proc/net/tcp"):
        router.zap_domain = b"users"
        events = router.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        questions = context.socket(zmq.REP)
        questions.bind("inproc://zeromq.zap.01")
        threading.Thread(target=keep_out_other_users, args=[events, questions], daemon=True).start()
    mask = os.umask(0o077)  # for an ipc socket's file
    router.bind(address)
    os.umask(mask)
    return router


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("env")
    parser.add_argument("--envs", type=int, default=8)
    parser.add_argument("--bind", default="tcp://127.0.0.1:*")
    parser.add_argument("--kwargs", type=json.loads, default={}, help="as JSON")
    parser.add_argument("--max-episode-steps", type=int, default=0)
    parser.add_argument("--supervised", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not re.match(r"ipc://[^@]|tcp://127\.[\d.]+:", options.bind):
        parser.error(
            "--bind must be ipc://PATH or tcp://127.0.0.1:PORT. Use an SSH tunnel to go further."
        )
    if options.supervised:
        threading.Thread(target=exit_with_parent, args=[options.bind], daemon=True).start()
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # Slurm's warnings are for the run
            signal.signal(number, signal.SIG_IGN)
    sys.path[0] = os.getcwd()
    try:
        server = Server(options.env, options.kwargs, options.max_episode_steps, options.envs)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. Install it for {sys.executable}, or check {options.env}.")
    router = listen(options.bind)
    print(
        f"Serving {options.env} at {router.last_endpoint.decode()} (--envs {options.envs})",
        flush=True,
    )
    while True:
        peer, *frames = router.recv_multipart()
        router.send_multipart([peer, *handle(server, frames)])


if __name__ == "__main__":
    main()
