"""An env server for an old `gym` environment, from docs/protocol.md alone.

    python standalone_server.py CartPole-v1 --envs 8 --bind tcp://127.0.0.1:5555

It needs Python 3.8 or later, pyzmq, msgpack and NumPy, beside the environment's own packages.
Spaces are Box or Discrete. It uses no key, so it listens only on this machine.
"""

import argparse
import importlib
import json
import os
import re
import runpy
import shutil
import signal
import sys
import threading
import time
import traceback

import msgpack
import numpy as np
import zmq


class RefusalError(Exception):
    """Its arguments are the code and the message."""


def require(condition, code, message):
    if not condition:
        raise RefusalError(code, message)


def make(name, kwargs):
    """Take a gym id, `module:Id`, `module:Class` or `file.py:make_env`."""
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
    low, high = (
        [None if np.isinf(x) else x for x in np.ravel(b).tolist()] for b in (space.low, space.high)
    )
    return {
        "type": kind,
        "dtype": np.dtype(space.dtype).str,
        "shape": list(space.shape),
        "low": low,
        "high": high,
    }


class Group:
    def __init__(self, server, size, epoch):
        self.server = server
        self.size = size
        self.epoch = epoch
        self.envs = []
        self.seq = -1
        self.reply = None

    def reset(self, header, arrays):
        require(
            len(header["seeds"]) == self.size, "bad_request", "Give a seed for each environment."
        )
        if not self.envs:
            self.envs = [self.server.make() for _ in range(self.size)]
            self.next_step = bool(header.get("next_step"))
        require(not header.get("tasks"), "bad_request", "An old gym environment takes no tasks.")
        for env, seed in zip(self.envs, header["seeds"]):
            if seed is not None and hasattr(env, "seed"):
                env.seed(seed)
        self.returns = [0.0] * self.size
        self.lengths = [0] * self.size
        self.over = set()
        first = self.stacked([np.array(env.reset()) for env in self.envs])
        return "started", {"next_step": self.next_step}, {"observation.0": first}

    def step(self, header, arrays):
        actions = arrays["action.0"]
        space = self.server.actions
        fits = (actions.dtype.str, list(actions.shape)) == (
            space["dtype"],
            [self.size, *space["shape"]],
        )
        require(
            fits and self.envs, "bad_request", "Reset first, and give actions of the action space."
        )
        rows = []
        finals = []
        episodes = []
        for n, (env, action) in enumerate(zip(self.envs, actions)):
            if n in self.over:
                self.over.remove(n)
                rows.append((np.array(env.reset()), 0.0, False, False))
                continue
            seen, reward, done, info = env.step(
                action.item() if space["type"] == "Discrete" else action.copy()
            )
            self.returns[n] = self.returns[n] + float(reward)
            self.lengths[n] = self.lengths[n] + 1
            cut = bool(info.get("TimeLimit.truncated")) or (
                not done and self.lengths[n] == self.server.limit
            )
            if done or cut:
                episodes.append([n, self.returns[n], self.lengths[n]])
                self.returns[n] = 0.0
                self.lengths[n] = 0
                if self.next_step:
                    self.over.add(n)
                else:
                    finals.append(np.array(seen))
                    seen = env.reset()
            rows.append((np.array(seen), float(reward), bool(done) and not cut, cut))
        seen, *columns = zip(*rows)
        reply = dict(zip(("reward", "terminated", "truncated"), map(np.array, columns)))
        require(np.isfinite(reply["reward"]).all(), "failed", "A reward was not finite.")
        if finals:
            reply["final_observation.0"] = self.stacked(finals)
        return "stepped", {"episodes": episodes}, {"observation.0": self.stacked(seen), **reply}

    def stacked(self, observations):
        array = np.array(observations, self.server.observations["dtype"])
        require(np.isfinite(array).all(), "failed", "An observation was not finite.")
        return array

    def close(self):
        while self.envs:
            self.envs.pop().close()


class Server:
    def __init__(self, name, kwargs, limit, capacity):
        self.make = lambda: make(name, kwargs)
        self.limit = limit
        self.capacity = capacity
        env = self.make()
        self.observations = describe(env.observation_space)
        self.actions = describe(env.action_space)
        env.close()
        # Customized, since Gymnasium's environment of the same name need not be this one.
        self.description = {
            "name": name,
            "observation_space": self.observations,
            "action_space": self.actions,
            "customized": True,
        }
        self.run = None
        self.heard = 0.0
        self.groups = {}

    def answer(self, header, arrays):
        kind = header["kind"]
        if kind == "hello":
            return (
                "welcome",
                {"description": self.description, "capacity": self.capacity, "workers": 1},
                {},
            )
        if kind == "release":
            if header["run"] == self.run:
                self.hand_to(None)
            return "released", {}, {}
        if kind in ("hold", "open"):
            if header["run"] != self.run:
                require(
                    not self.run or time.monotonic() > self.heard + 3,
                    "busy",
                    "Another run holds this server.",
                )
                self.hand_to(header["run"])
            self.heard = time.monotonic()
            return (
                self.open(header["group"], header["epoch"], header["size"])
                if kind == "open"
                else ("held", {}, {})
            )
        require(kind in ("reset", "step"), "bad_request", f"This server does not take {kind}.")
        return self.advance(header, arrays)

    def hand_to(self, run):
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

    def advance(self, header, arrays):
        group = self.groups.get(header["group"]) if header["run"] == self.run else None
        require(group and header["epoch"] <= group.epoch, "not_open", "Open the group first.")
        require(header["epoch"] == group.epoch, "old_epoch", "The group has moved on.")
        if header["seq"] != group.seq or not group.reply:
            require(header["seq"] == group.seq + 1, "bad_seq", f"The next seq is {group.seq + 1}.")
            signal.setitimer(signal.ITIMER_REAL, header.get("timeout_s", 0))  # it ends the process
            began = time.perf_counter()
            try:
                group.reply = getattr(group, header["kind"])(header, arrays)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            group.seq = header["seq"]
            self.heard = time.monotonic()
            group.reply[1]["seconds"] = time.perf_counter() - began
        return group.reply


def handle(server, frames):
    """Return the frames of the reply."""
    request = 0
    code = "bad_request"
    try:
        require(frames[0] == b"\x01", "bad_request", "This server speaks version 1.")
        header = msgpack.unpackb(frames[1])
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
    listed = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
    header = msgpack.packb({"kind": kind, "id": request, **fields, "arrays": listed})
    return [b"\x01", header, *(array.tobytes() for array in arrays.values())]


def leave_with_parent(address):
    """Whoever supervises this writes a byte to stop it, or dies and so closes the pipe."""
    if not os.read(0, 1):
        shutil.rmtree(os.path.dirname(address[len("ipc://") :]), ignore_errors=True)
    leads = os.getpgrp() == os.getpid()  # if so, the group is what the simulator has started
    (os.killpg if leads else os.kill)(os.getpid(), signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("env")
    parser.add_argument("--envs", type=int, default=8)
    parser.add_argument("--bind", default="tcp://127.0.0.1:*")
    parser.add_argument("--kwargs", type=json.loads, default={}, help="as JSON")
    parser.add_argument("--max-episode-steps", type=int, default=0)
    parser.add_argument("--supervised", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not re.match(r"ipc://|tcp://127\.[\d.]+:", options.bind):
        parser.error(
            "--bind must be ipc://PATH or tcp://127.0.0.1:PORT. Use an SSH tunnel to go further."
        )
    if options.supervised:
        threading.Thread(target=leave_with_parent, args=[options.bind], daemon=True).start()
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # Slurm's warnings are for the run
            signal.signal(number, signal.SIG_IGN)
    sys.path[0] = os.getcwd()
    try:
        server = Server(options.env, options.kwargs, options.max_episode_steps, options.envs)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. Install it for {sys.executable}, or check {options.env}.")
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.bind(options.bind)
    print(
        f"Serving {options.env} at {socket.last_endpoint.decode()} (--envs {options.envs})",
        flush=True,
    )
    while True:
        peer, *frames = socket.recv_multipart()
        socket.send_multipart([peer, *handle(server, frames)])


if __name__ == "__main__":
    main()
