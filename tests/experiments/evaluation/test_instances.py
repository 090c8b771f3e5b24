"""Whole runs on sets, and policies on instances of another size than they were trained on."""

import numpy as np
import onnxruntime
import pytest
import set_envs
from gymnasium import spaces
from processes import ALONE, EXAMPLES, InProcess
from small_runs import RankInProcess

from rollcast.experiments import RollcastError, evaluate, load_policy
from rollcast.experiments.evaluation.resizing import is_resized
from rollcast.proto.description import Description

PICK = f"environment.id={set_envs.__file__}:Pick"
CROWD = f"environment.id={set_envs.__file__}:Crowd"
SMALL = "agent.hidden=[16]", "agent.set_width=16", "agent.set_layers=1"
QUICK = *("environment.count=32", "environment.group_size=32", "agent.unroll=8"), "agent.epochs=2"
LARGER = "environment.kwargs.most=8"


@pytest.fixture(scope="module")
def pointing(tmp_path_factory):
    learning = (
        "agent.points_at=items",
        "agent.lr=5e-3",
        "agent.minibatch=64",
        "training.steps=12000",
    )
    return InProcess(tmp_path_factory.mktemp("pointing")).train(PICK, *SMALL, *QUICK, *learning)


@pytest.mark.slow
def test_pointing_is_learned_and_carries_over_to_larger_sets(pointing):
    assert "eager torch" not in (pointing.path / "train.log").read_text()
    assert pointing.summary["restarts"] == 0  # a forbidden or absent element would be one
    score = evaluate(pointing.path, "testing.episodes=300")["mean_return"]
    assert score > 0.7  # at random it is 0.36
    assert evaluate(pointing.path, "testing.episodes=300", LARGER)["mean_return"] > 0.5  # 0.27


def test_a_loaded_and_an_exported_policy_point_alike(pointing, shell, tmp_path):
    policy = load_policy(pointing.path, LARGER)
    assert policy.observation_space == set_envs.Pick(8).observation_space
    seen = [set_envs.Pick(8).reset(seed=seed)[0] for seed in range(20)]
    masks = np.array([x["action_mask"] for x in seen])
    batch = {"items": tuple(x["items"] for x in seen), "action_mask": masks}
    actions, _ = policy.predict(batch, deterministic=True)
    assert actions.tolist() == [policy.predict(x, deterministic=True)[0] for x in seen]
    assert actions.max() > 4
    assert np.isfinite(policy.values({"items": np.empty((0, 1)), "action_mask": masks[0]}))
    with pytest.raises(RollcastError, match=r"\['items'\] of 9 elements.*agent.max_set_size"):
        policy.predict({"items": np.zeros((9, 1)), "action_mask": masks[0]})

    shell.run("rollcast", "export", pointing.path, tmp_path / "policy.onnx", LARGER)
    fed = {
        "observation.action_mask": masks,
        "observation.items.length": np.array([len(x) for x in batch["items"]], np.int32),
        "observation.items.elements": np.array([np.resize(x, (8, 1)) for x in batch["items"]]),
    }
    (exported,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, fed)
    assert exported.tolist() == actions.tolist()


@pytest.mark.slow
def test_a_run_on_larger_sets_starts_from_a_smaller_one(pointing, cli):
    start = f"init_from={pointing.path}", "agent.lr=1e-12", "training.steps=1"
    run = cli.train(PICK, LARGER, *start, *QUICK)
    weights = (x.checkpoint.state["parameters"] for x in (run, pointing))
    np.testing.assert_allclose(*weights, atol=1e-6)


def first_allowed(observation):
    assert observation["items"].shape[1:] == (1,)
    return observation["action_mask"].argmax()


@pytest.mark.slow
def test_teachers_are_shown_sets_as_the_environment_gives_them(pointing, cli):
    student = PICK, "agent=distill", "agent.points_at=items", "agent.max_set_size=7", *SMALL
    for teacher in (pointing.path, f"{__name__}:first_allowed"):
        run = cli.train(
            *student, f"agent.teacher={teacher}", "agent.fused=false", "training.steps=1"
        )
        assert run.summary["restarts"] == 0


@pytest.mark.slow
def test_a_policy_that_scores_action_features_takes_more_actions(cli):
    """Its critic and its normaliser read the mask, so their sizes change."""
    described = PICK, "environment.kwargs.described=true", *QUICK
    small = cli.train(*described, "agent.hidden=[8]", "agent.lr=1e-2", "training.steps=2000")
    assert "observation_moments" in small.checkpoint.weights
    assert evaluate(small.path, LARGER)["mean_return"] > 0.9
    start = f"init_from={small.path}", "agent.lr=1e-12", "training.steps=1"
    large = cli.train(*described, LARGER, *start)
    weights = (x.checkpoint.weights["parameters"] for x in (large, small))
    np.testing.assert_allclose(*weights, atol=1e-6)


def test_weights_that_do_not_fit_a_larger_instance_are_refused(cli):
    run = cli.train(
        PICK,
        *SMALL,
        "agent.fused=false",
        "training.steps=1",
        "environment.count=1",
        "agent.unroll=1",
        "agent.minibatch=1",
        "environment.kwargs.described=false",
    )
    with pytest.raises(RollcastError, match="cannot play this environment"):
        evaluate(run.path, LARGER)
    output = cli.train(PICK, LARGER, f"init_from={run.path}", status=1).output
    assert "cannot play this environment" in output


def test_parts_that_swap_sizes_are_no_other_size_of_an_instance():
    def described(a, b, high=1):
        space = spaces.Dict(a=spaces.Box(0, high, (a,)), b=spaces.Box(0, 1, (b,)))
        return Description("", space, spaces.Discrete(2))

    assert is_resized(described(2, 3), described(2, 4))
    assert is_resized(described(2, 3), described(1, 1))
    assert not is_resized(described(2, 3), described(3, 2))
    assert not is_resized(described(2, 3), described(2, 3, high=255))


REPLAYED = (
    *(CROWD, "agent=dqn", "agent.hidden=[8]", "agent.set_width=4", "agent.set_layers=0"),
    *("environment.count=4", "environment.group_size=2", "agent.schedule_steps=320"),
    *(
        "agent.warmup_steps=32",
        "agent.minibatch=8",
        "agent.buffer_size=100",
        "agent.max_set_size=4",
    ),
    "checkpoint.replay=true",
)


def test_served_resumed_and_unbroken_runs_reach_the_same_weights(cli, shell):
    unbroken = cli.train(*REPLAYED, "training.steps=320", "layout.lag=1")
    served = RankInProcess(shell).train(
        *REPLAYED, "training.steps=160", "layout.lag=1", "layout.envs=server"
    )
    cli.run(
        *ALONE,
        "--resume",
        served.path,
        "executor=debug",
        "layout.envs=inline",
        "training.steps=320",
    )
    assert served.episodes == unbroken.episodes
    np.testing.assert_equal(served.checkpoint.state, unbroken.checkpoint.state)


def test_a_set_past_the_limit_ends_the_run_and_names_its_key(cli):
    run = cli.train(
        *REPLAYED, "environment.kwargs.most=5", "environment.kwargs.alone=false", status=1
    )
    assert "of 5 elements, and the limit is 4. Raise agent.max_set_size." in run.output
    assert "an observation['" in run.output
    assert "Restarting" not in run.output


def test_the_salesman_is_paid_the_length_of_his_tour(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import routing

    env = routing.Salesman(12)
    observation, _ = env.reset(seed=0)
    total = 0
    while len(observation["cities"]):
        assert env.observation_space.contains(observation)
        observation, reward, *_ = env.step(observation["cities"][:, 4].argmin())
        total += reward
    assert -total == pytest.approx(routing.length_of(routing.nearest_neighbour(env.cities)))
    circle = np.exp(2j * np.pi * np.random.default_rng(0).random(30) ** 3) * [1]
    shortest = routing.length_of(circle[np.angle(circle).argsort()])
    assert routing.length_of(routing.two_opt(circle)) == pytest.approx(shortest)
