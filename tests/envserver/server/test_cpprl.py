"""`envserver --dialect cpprl`."""

import sys
from contextlib import closing

import gymnasium as gym
import msgpack
import numpy as np
import pytest
import zmq

from rollcast.envserver.recipe import Recipe
from rollcast.envserver.server.cpprl import Session


def request(method, **param):
    return msgpack.packb({"method": method, "param": param}, use_single_float=True)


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
        self.socket.send(request(method, **param))
        return msgpack.unpackb(self.socket.recv())


def test_cpprl_serves_the_operators_environment_to_one_client_after_another(shell):
    address = shell.serve(
        "CartPole-v1", "--dialect=cpprl", "--bind=127.0.0.1:*", "--envs=2"
    ).address
    for _ in range(2):
        with closing(Trainer(address)) as ask:
            assert "--envs" in ask("make", env_name="CartPole-v1", num_envs=3)["error"]
            assert ask("make", env_name="os:abort", num_envs=2) == {"result": "OK"}
            assert list(ask("info", x=0).values()) == ["Discrete", [2], "Box", [4]]
            local = gym.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"})
            assert ask("reset", x=0) == {"observation": local.reset(seed=0)[0].tolist()}
            for _ in range(15):
                reply = ask("step", actions=[[1.0], [0]])
                observation, _, done, _, _ = local.step([1, 0])
                assert reply["observation"] == observation.tolist()
                assert reply["done"] == done[:, None].tolist()
                assert reply["reward"] == reply["real_reward"] == [[1.0], [1.0]]
            assert "error" in ask("step", actions=[[1.0]])
            assert "error" in ask("dance")


def test_cpprl_listens_beyond_loopback_only_if_told_to(cli):
    refused = cli.run(
        "rollcast", "envserver", "cartpole", "--dialect=cpprl", "--bind=*:*", status=1
    )
    assert "--insecure" in refused


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"), [("PongNoFrameskip-v4", [4, 84, 84]), ("TetrisA-v3", [3, 256, 240])]
)
def test_cpprl_lays_images_out_as_its_trainers_expect(name, shape):
    if name == "TetrisA-v3" and sys.version_info < (3, 13):
        pytest.skip("the ROM needs Python 3.13")

    def ask(method, **param):
        return msgpack.unpackb(msgpack.packb(session.answer(request(method, **param))))

    with closing(Session(Recipe(name), capacity=1)) as session:
        ask("make", env_name="any", num_envs=1)
        assert list(ask("info", x=0).values()) == ["Discrete", [6], "Box", shape]
        ask("reset", x=0)
        observation = np.array(ask("step", actions=[[3.0]], render=False)["observation"])
    assert list(observation.shape) == [1, *shape]
    assert observation.dtype.kind == "i"
    assert observation.max() > 100
