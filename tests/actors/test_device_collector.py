"""A torch simulator's steps on its own device: `meta` finds round trips, and `cpu` has numbers."""

import runpy
from contextlib import closing
from dataclasses import fields

import numpy as np
import pytest
import torch
from backends import backend_named, needs_gpu
from gymnasium.spaces import Box
from processes import ROOT, InProcess
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch_devices import DeviceBackend, SeparateDevice

from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import load_backend
from rollcast.actors.device_collector import DeviceCollector
from rollcast.actors.job import Job
from rollcast.actors.messages import Credit, RolloutResult, with_tensors
from rollcast.actors.rollout_worker import RolloutWorker
from rollcast.actors.simulator_device import SimulatorDevice
from rollcast.agents.bases.registry import make_agent
from rollcast.agents.common.interface import Rank
from rollcast.deploy import device_check
from rollcast.deploy.layout import LayoutConfig
from rollcast.deploy.placement import choose_placement, choose_rollouts
from rollcast.envserver.batched.tensors import TorchVector
from rollcast.envserver.local.factory import describe
from rollcast.envserver.recipe import Recipe
from rollcast.learner.collective import SingleRank
from rollcast.proto.connection import wait_for

EXAMPLE = ROOT / "examples/batched_torch_env.py"
ENVS = 6
UNROLL = 5
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
SMALL = {"unroll": UNROLL, "minibatch": 15, "hidden": [8], "fused": False}
AGENTS = {
    "ppo": {"name": "ppo", "epochs": 2, "info_keys": ["height"]} | NORMALIZED,
    "ppo lstm": {"name": "ppo", "epochs": 2, "recurrent": "lstm", "recurrent_size": 4},
    "ppo keys": {"name": "ppo", "epochs": 1, "policy_keys": ["policy"]} | NORMALIZED,
    "impala": {"name": "impala"},
    "td3": {"name": "td3", "noise": "ou", "warmup_steps": 0},
}
TRAINING = (
    f"environment.id={EXAMPLE}:Hover",
    *("environment.count=128", "environment.kwargs.max_episode_length=100", "agent.unroll=24"),
    *("agent.minibatch=768", "agent.epochs=5", "agent.lr=3e-3", "agent.hidden=[32]"),
    *("agent.normalize_observations=true", "agent.normalize_rewards=true", "layout.threads=1"),
)


class Reusing(runpy.run_path(str(EXAMPLE))["Hover"]):
    """Writes over all that it gave and was given, and ends episodes at different steps."""

    single_action_space = Box(-1, 1, (4,))

    def __init__(self, num_envs, device="cpu", spoiled_step=0):
        super().__init__(num_envs, device, max_episode_length=4)
        self.spoiled_step = spoiled_step
        self.steps = 0
        self.seen = torch.zeros(num_envs, 16, device=device)
        self.height = torch.zeros(num_envs, device=device)

    def get_observations(self):
        return {"policy": self.seen.copy_(self._state), "critic": self.seen[:, :2]}

    def step(self, actions):
        self.steps += 1
        self.episode_length_buf[:2] += 1
        self._state[-1, 2].add_(2.0)  # which takes it out of the arena
        if self.steps == self.spoiled_step:
            self._state[3, 4] = torch.nan
        observation, reward, done, extras = super().step(actions)
        actions.zero_()
        extras["log"] |= {"height": self.height.copy_(self.seen[:, 2]), "steps": self.steps}
        return observation, reward.nan_to_num(), done, extras


class SharingDevice(SeparateDevice):
    """Passes a tensor on by its number, as CUDA does by a handle, and notes what is fetched."""

    shared = []
    fetched = []

    def share(self, tensor):
        self.shared.append(tensor)
        return np.array([len(self.shared) - 1])

    def receive(self, shared):
        return self.shared[shared[0]].clone()

    def download(self, tensor):
        self.fetched.append(tensor.numel())
        return super().download(tensor)


class SharingBackend(DeviceBackend):
    def torch_device(self):
        return SharingDevice(self.kind, self.memory)


class Crossings(TorchDispatchMode):
    """Notes each operation that takes tensors from one device to another, other than numbers."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, result)) if torch.is_tensor(x) and x.ndim]
        if len({x.device for x in tensors}) > 1:
            self.found.append(func)
        return result


def recipe_for(**kwargs):
    return Recipe(f"{__file__}:Reusing", kwargs)


def agent_for(case):
    return make_agent(SMALL | AGENTS.get(case, {"name": case}), describe(recipe_for()))


class Training:
    """An actor's worker and a learner, with their messages between them."""

    def __init__(self, case, route, backend, groups=1, **kwargs):
        agent = agent_for(case)
        job = Job(
            run="run",
            seed=3,
            agent=agent.config.model_dump(),
            description=agent.description.to_data(),
            count=groups * ENVS,
            group_size=ENVS,
            servers=[],
            connect_timeout_s=1,
            step_timeout_s=1,
            rollouts=route,
        )
        self.worker = RolloutWorker(job, backend, recipe_for(**kwargs), [], supervised=False)
        self.learner = agent.learner(Rank(backend, SingleRank(), 0, groups * ENVS))
        self.weights = self.learner.weights()
        self.receive = backend.torch_device().receive
        self.carries = [None] * groups
        self.rounds = 0
        self.close = self.worker.close

    def answer(self, group=0):
        credit = Credit(group, 0, self.rounds, 0, self.carries[group])
        torch.manual_seed(self.rounds + 10 * group)  # an actor's process would seed each group
        return wait_for(self.worker.collect(credit.to_message(self.weights, 0), print))

    def collect(self):
        messages = map(self.answer, range(len(self.carries)))
        opened = [with_tensors(x, self.receive) if "shared" in x.fields else x for x in messages]
        assert opened[0].kind == "rollout", opened[0].fields
        results = list(map(RolloutResult.from_message, opened))
        self.carries = [result.carry for result in results]
        self.rounds += 1
        return results

    def learn(self, results):
        self.learner.update([result.rollout for result in results], self.rounds)


@pytest.fixture
def on_meta(monkeypatch):
    """A reset goes through the host, where `meta` has no values to give."""

    def reset(self, **_):
        return {"policy": np.zeros((ENVS, 16), "f4"), "critic": np.zeros((ENVS, 2), "f4")}, {}

    monkeypatch.setattr(TorchVector, "reset", reset)
    return SharingBackend("meta")


@pytest.mark.slow
@pytest.mark.parametrize("case", AGENTS)
def test_nothing_crosses_to_or_from_the_host_in_a_step(case, on_meta, monkeypatch):
    route = "downloaded" if case == "td3" else "shared"
    crossings = Crossings()
    advance = DeviceCollector._advance
    fetched = SharingDevice.fetched

    def watched(*arguments):
        fetched.clear()
        with crossings:
            goes_on = advance(*arguments)
        assert not fetched
        return goes_on

    with closing(Training(case, route, on_meta, device="meta")) as training:
        training.learn(training.collect())  # it uploads the weights and the constants
        monkeypatch.setattr(DeviceCollector, "_advance", watched)
        results = training.collect()
    assert not crossings.found
    if route == "shared":
        # For each environment: a largest number, a reward, two flags and `height`.
        assert fetched == [UNROLL * (5 * ENVS + 2)]
        rollout = results[0].rollout
        kept = *rollout.frames, *rollout.final_frames, rollout.recorded["sample"]
        assert all(tensor.is_meta for tensor in kept)
        assert not results[0].carry.frames
        training.learn(results)
        # The normaliser's means and variances, and then the round's metrics.
        assert fetched[1:-1] == [2 * 18] * ("normalize_observations" in AGENTS[case])


def test_the_hosts_way_fails_on_meta(on_meta):
    with closing(Training("ppo", "host", on_meta, device="meta")) as training:
        assert "meta tensor" in training.answer().fields["cause"]


def as_data(result):
    rollout = {x.name: getattr(result.rollout, x.name) for x in fields(result.rollout)}
    data = rollout | {"episodes": result.stats.episodes, "sums": result.stats.sums}
    return tree_map(lambda x: x.numpy(force=True) if torch.is_tensor(x) else x, data)


def rounds_of(training):
    with closing(training):
        rounds = [training.collect() for _ in range(3)]
    for results in rounds:
        training.learn(results)
    return [as_data(result) for results in rounds for result in results], training.learner.state()


def assert_same_as_through_the_host(case, backend, groups, device="cpu"):
    route = "downloaded" if case == "td3" else "shared"
    expected, weights = rounds_of(Training(case, "host", backend, groups, device=device))
    found, state = rounds_of(Training(case, route, backend, groups, device=device))
    assert all(x["truncated"].any() and x["terminated"].any() for x in expected)
    np.testing.assert_equal(found, expected)
    for name, array in weights.items():
        np.testing.assert_allclose(state[name], array, 1e-5, 1e-7, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "groups"), [*((case, 1) for case in AGENTS), ("ppo", 2)])
def test_rollouts_and_weights_are_those_of_steps_through_the_host(case, groups):
    assert_same_as_through_the_host(case, SharingBackend(), groups)


def test_an_observation_that_is_not_finite_is_named_as_on_the_host():
    causes = []
    for route in ("host", "shared"):
        with closing(Training("ppo", route, load_backend(), spoiled_step=3)) as training:
            causes.append(training.answer().fields["cause"])
    assert "environment 3" in causes[1]
    assert causes[1].partition("returned")[0] == causes[0].partition("returned")[0]


def test_a_rollout_that_went_with_its_actor_is_a_fault():
    def receive(_):
        raise RuntimeError("CUDA error: invalid argument\nand much more")

    with closing(Training("ppo", "shared", load_backend())) as training:
        fault = with_tensors(training.answer(), receive)
    assert fault.kind == "fault"
    assert fault.fields["cause"].endswith("on the device: CUDA error: invalid argument")


def test_a_viewer_sees_the_latest_observation():
    with closing(Training("ppo", "shared", SharingBackend())) as training:
        (result,) = training.collect()
        (preview,) = training.worker.link(0, 0).look([2])
    latest = np.concatenate([leaf[-1, 2] for leaf in result.rollout.frames])
    np.testing.assert_allclose([number for _, number in preview.numbers.values], latest)


@pytest.mark.parametrize(
    ("case", "layout", "can_share", "devices", "route", "words"),
    [
        ("ppo", {}, True, "cuda:1 cuda:1", "shared", "rollouts stay on cuda:1"),
        ("ppo", {}, False, "cuda:1 cuda:1", "downloaded", "CUDA cannot pass memory"),
        ("sac", {}, True, "cuda:1 cuda:1", "downloaded", "SAC keeps them there"),
        ("ppo", {"learning": "cpu"}, True, "cuda:1 cpu", "downloaded", "learning is on cpu"),
        ("ppo", {"inference": "cpu"}, True, "cpu cuda:1", "host", "inference on cpu"),
        ("ppo", {"rollouts": "host"}, True, "cpu cuda:1", "host", "layout.rollouts is host"),
        ("ppo", {"bind": "*:5600"}, True, "cpu cuda:1", "host", "layout.bind is set"),
    ],
)
def test_a_run_follows_its_simulator_to_a_gpu(
    case, layout, can_share, devices, route, words, monkeypatch
):
    monkeypatch.setattr(device_check, "load_backend", lambda *_, **__: None)
    monkeypatch.setattr(device_check, "check_learning", lambda *_: None)
    monkeypatch.setattr(SimulatorDevice, "can_share", lambda _: can_share)
    arguments = LayoutConfig(**layout), agent_for(case)
    placement = choose_placement(*arguments, 0, SimulatorDevice("cuda:1"))
    chosen, text = choose_rollouts(*arguments, placement, SimulatorDevice("cuda:1"))
    assert (" ".join(placement[:2]), chosen) == (devices, route)
    assert words in text


def test_steps_on_the_cpu_go_the_usual_way_unless_asked():
    agent = agent_for("ppo")
    placement = choose_placement(LayoutConfig(), agent, 0, SimulatorDevice("cpu"))
    assert choose_rollouts(LayoutConfig(), agent, placement, SimulatorDevice("cpu")) == ("host", "")
    with pytest.raises(DeviceError, match="not a batched torch simulator"):
        choose_rollouts(LayoutConfig(rollouts="device"), agent, placement, None)


def assert_learns_and_resumes(shell, device, *overrides):
    run = shell.train(*TRAINING, *overrides, "training.steps=100000")
    assert f"observations, actions and rollouts stay on {device}" in run.output
    assert float(run.progress[-1]["info/distance"]) < 1
    going_on = "--resume", run.path, "training.steps=120000", "executor=debug"
    resumed = InProcess(shell.folder).run("rollcast", "train", *going_on)
    assert f"stay on {device}" in resumed
    assert run.summary["steps"] >= 120_000
    first, last = (np.mean(part, 0)[1] for part in (run.episodes[:128], run.episodes[-128:]))
    assert last > first + 4


def test_a_run_learns_and_resumes(shell):
    assert_learns_and_resumes(shell, "cpu", "layout.rollouts=device")


@needs_gpu
def test_a_run_with_a_cuda_simulator_stays_there_unasked(shell):
    assert_learns_and_resumes(shell, "cuda:0", "environment.kwargs.device=cuda")


@needs_gpu
@pytest.mark.parametrize("case", ["ppo", "ppo lstm"])
def test_no_step_waits_for_cuda(case, monkeypatch):
    advance = DeviceCollector._advance

    def watched(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return advance(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    backend = backend_named("cuda")
    with closing(Training(case, "downloaded", backend, device="cuda")) as training:
        training.collect()
        monkeypatch.setattr(DeviceCollector, "_advance", watched)
        training.collect()


@needs_gpu
def test_cuda_gives_the_rollouts_that_go_through_the_host():
    assert_same_as_through_the_host("td3", backend_named("cuda"), 1, "cuda")


@pytest.mark.parametrize(
    ("typed", "steps"), [((), 256), (("environment.recovery_steps=5000",), 5000)]
)
def test_a_large_batch_keeps_16_mib_of_actions_for_recovery(cli, typed, steps):
    sizes = "environment.count=4096", "agent.unroll=1", "agent.minibatch=4096", "agent.epochs=1"
    run = cli.train(TRAINING[0], *sizes, *typed, "agent.fused=false", "training.steps=1")
    assert f"recovery_steps: {steps}\n" in (run.path / "config.yaml").read_text()
