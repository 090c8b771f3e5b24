"""The protocol's page, and the programs that were written from it or for another."""

import os
import re
import shutil
import sys
from contextlib import closing

import gymnasium as gym
import msgpack
import numpy as np
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st
from processes import ENVS, EXAMPLES

from rollcast.envserver import RemoteEnv
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.server.group_host import GroupHost
from rollcast.experiments import load_policy
from rollcast.proto.codec import Message, decode, encode
from rollcast.proto.plain import from_plain, to_plain

STANDALONE = EXAMPLES / "standalone_server.py"


def test_the_pages_bytes_are_those_that_a_worker_takes_and_gives():
    page = (EXAMPLES.parent / "docs/protocol.md").read_text().partition("## Test vectors")[2]
    messages = [
        [bytes.fromhex(frame) for frame in re.split(r"(?m)^\d: ", block)[1:]]
        for block in re.findall(r"(?s)```text\n(.*?)```", page)
    ]
    hello, *exchanges = messages
    assert list(map(bytes, encode(Message("hello"), 1))) == hello and len(exchanges) == 4
    host = GroupHost(Recipe(f"{ENVS}:Constant", max_episode_steps=1))
    host.admit("r", 0, 0, 1)
    for frames, expected in zip(exchanges[::2], exchanges[1::2], strict=True):
        request = decode(frames)
        assert list(map(bytes, encode(host.handle(request), request.fields["id"]))) == expected


PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(PLAIN)
def test_an_info_survives_the_wire(value):
    assert from_plain(msgpack.unpackb(msgpack.packb(to_plain({"a": value})))) == {"a": value}


def test_check_passes_our_server_and_names_what_a_faulty_one_breaks(shell):
    output = shell.run("rollcast", "check", shell.serve("Taxi-v4", "--workers=1").address)
    assert output.count("ok ") == 10
    faulty = STANDALONE.read_text().replace('header["seq"] != group.seq or not group.reply', "True")
    (shell.folder / "faulty.py").write_text(faulty.replace('"busy"', '"full"'))
    (shell.folder / "old.py").write_text(FOUR_VALUES)
    address = shell.start(sys.executable, "faulty.py", "old.py:Old").wait_for(
        r"Serving \S+ at (\S+) "
    )[1]
    failures = re.findall(r"FAILED +(.{20})", shell.run("rollcast", "check", address, status=1))
    assert failures == ["It serves one run at", "A repeated seq gets "]


FOUR_VALUES = """
from gymnasium.spaces import Discrete
class Old:
    observation_space = action_space = Discrete(2)
    def reset(self): return 0
    def step(self, action): return 1, 1.0, True, {}
    def close(self): pass
"""


def test_check_tries_an_environment(shell):
    good = shell.run("rollcast", "check", "cartpole")
    assert "seed          repeats" in good and "steps/s" in good and "Discrete(2)" in good
    bad = shell.run("rollcast", "check", f"{ENVS}:Unruly", status=1)
    assert "DOES NOT repeat" in bad and "OUTSIDE: [" in bad


@pytest.fixture
def old_python(shell):
    """A virtual environment with old gym, on Python 3.8 if the machine has one."""
    quietly = {"PYENV_VERSION": "3.8", "UV_PYTHON_DOWNLOADS": "never"}
    if shell.start("uv", "venv", "--python=3.8", "old", **quietly).wait():
        shell.run("uv", "venv", f"--python={sys.executable}", "old")
    shell.run("uv", "pip", "install", "--python=old", "gym==0.24.1", "pyzmq", "msgpack")
    return shell.folder / "old/bin/python"


def test_the_stand_alone_server_keeps_to_the_protocol_and_is_trained_against(shell, old_python):
    server = shell.start(old_python, STANDALONE, "CartPole-v1", "--max-episode-steps=5")
    address = server.wait_for(r"Serving \S+ at (\S+) ")[1]
    assert shell.run("rollcast", "check", address).count("ok ") == 10
    with RemoteEnv(address) as env:
        env.reset(seed=0)
        assert [env.step(t % 2)[2:4] for t in range(5)][-2:] == [(False, False), (False, True)]

    crashing = (
        f"environment.id={ENVS.with_name('old_gym.py')}:Crashing",
        "environment.kwargs.marker=crashed",
    )
    run = shell.train(
        "environment=cartpole",
        *crashing,
        f"environment.python={old_python}",
        "environment.group_size=4",
        "training.steps=8000",
    )
    assert run.summary["restarts"] == 1 and "exited with status 3" in run.output
    assert shell.score(run, 10) > 80
    lacking = shell.train("environment.id=Absent-v0", f"environment.python={old_python}", status=1)
    assert "Absent" in lacking.output


@pytest.mark.needs("cmake", "make", "g++", "cppzmq-dev", "libmsgpack-cxx-dev", "nlohmann-json3-dev")
def test_the_cpp_client_plays_at_random_and_as_the_policy_does(shell):
    shell.run("cmake", "-S", EXAMPLES / "cpp_client", "-B", "build")
    shell.run("cmake", "--build", "build", "--parallel", 2)
    play = shell.folder / "build/play"
    frames = "--kwarg=preprocess=false", "--kwarg=frameskip=4", "--max-episode-steps=200"
    pong = shell.serve(
        "pong", *frames, "--wrapper=rollcast.envserver.envs.pong:FrameDifferences", "--workers=1"
    )
    assert re.search(r"return -\d+ in 200 steps", shell.run(play, pong.address))
    run = shell.train(
        "agent=reinforce",
        f"environment.servers={pong.address}",
        "agent.hidden=[200]",
        "agent.unroll=4",
        "training.steps=1",
    )
    output = shell.run(play, pong.address, run.checkpoint.path)
    assert re.search(r"libtorch: [\d.]+ us", output) and ("cuda:" in output) == bool(
        shutil.which("nvcc")
    )

    run = shell.train("training.steps=1500", "agent.normalize_observations=true", "executor=debug")
    env = gym.make("CartPole-v1")
    policy = load_policy(run.path)
    steps = 0
    over = False
    seen, _ = env.reset(seed=0)
    while not over:
        seen, _, *ends, _ = env.step(policy.predict(seen, deterministic=True)[0])
        steps = steps + 1
        over = any(ends)
    address = shell.serve("cartpole", "--vectorize=scalar", "--workers=1").address
    assert steps > 15 and f"return {steps} in {steps} steps" in shell.run(
        play, address, run.checkpoint.path
    )
    assert "The policy takes 4" in shell.run(play, pong.address, run.checkpoint.path, status=1)


class Trainer:
    """Speaks as pytorch-cpp-rl's client does."""

    def __init__(self, address):
        self.socket = zmq.Context.instance().socket(zmq.PAIR)
        self.socket.rcvtimeo = 60_000
        self.socket.linger = 0
        self.socket.connect(address)
        assert self.socket.recv() == b"Connection established"
        self.close = self.socket.close

    def __call__(self, method, **param):
        self.socket.send(msgpack.packb({"method": method, "param": param}, use_single_float=True))
        return msgpack.unpackb(self.socket.recv())


def cpprl(shell, name):
    return shell.serve(name, "--dialect=cpprl", "--bind=127.0.0.1:*", "--envs=2").address


def test_cpprl_serves_the_operators_environment_to_one_client_after_another(shell):
    address = cpprl(shell, "CartPole-v1")
    for _ in range(2):
        with closing(Trainer(address)) as ask:
            assert "--envs" in ask("make", env_name="CartPole-v1", num_envs=3)["error"]
            assert ask("make", env_name="os:abort", num_envs=2) == {"result": "OK"}
            assert list(ask("info", x=0).values()) == ["Discrete", [2], "Box", [4]]
            local = gym.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"})
            assert ask("reset", x=0) == {"observation": local.reset(seed=0)[0].tolist()}
            for _ in range(15):
                reply = ask("step", actions=[[1.0], [0]])
                seen, _, done, _, _ = local.step([1, 0])
                assert (
                    reply["observation"] == seen.tolist()
                    and reply["done"] == done[:, None].tolist()
                )
                assert reply["reward"] == reply["real_reward"] == [[1.0], [1.0]]
            assert "error" in ask("step", actions=[[1.0]]) and "error" in ask("dance")
    refused = shell.run("envserver", "cartpole", "--dialect=cpprl", "--bind=*:*", status=1)
    assert "--insecure" in refused


@pytest.mark.parametrize(("name", "shape"), [("pong", [4, 84, 84]), ("tetris", [3, 256, 240])])
def test_cpprl_lays_images_out_as_its_trainers_expect(shell, name, shape):
    if name == "tetris" and sys.version_info < (3, 13):
        pytest.skip("the ROM needs Python 3.13")
    with closing(Trainer(cpprl(shell, name))) as ask:
        ask("make", env_name="any", num_envs=1)
        assert list(ask("info", x=0).values()) == ["Discrete", [6], "Box", shape]
        ask("reset", x=0)
        seen = np.array(ask("step", actions=[[3.0]], render=False)["observation"])
        assert list(seen.shape) == [1, *shape] and seen.dtype.kind == "i" and seen.max() > 100


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_only_zeromqs_threads_wait_their_turn(shell):
    code = (
        "import os, zmq; from rollcast.proto.sockets import new_socket; s = new_socket(zmq.PAIR);"
        "print(*(os.sched_getscheduler(int(t)) for t in [0, *os.listdir('/proc/self/task')]))"
    )
    own, *every = map(int, shell.run(sys.executable, "-c", code).split())
    assert own == os.SCHED_OTHER and os.SCHED_BATCH in every
