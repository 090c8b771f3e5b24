"""A student that learns from a teacher, on the states that it reaches itself."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from rollouts import alone, collect

from rollcast.accel.devices import load_backend
from rollcast.agents.bases.registry import make_agent
from rollcast.envserver.local.factory import describe
from rollcast.envserver.recipe import Recipe
from rollcast.experiments import load_policy
from rollcast.experiments.training.teacher import load_teacher
from rollcast.runtime.errors import RollcastError

QUICK = "executor=debug", "agent.hidden=[16]", "agent.unroll=8", "agent.lr=0.02"
CUED = f"environment.id={__file__}:Cued"
STUDENT = *QUICK, CUED, "agent=distill", "agent.policy_keys=[cue]", "agent.recurrent_size=8"


class Cued(gym.Env):
    """Pays at each of three steps for naming `goal`, which `cue` shows only at the first."""

    observation_space = spaces.Dict(cue=spaces.Box(-9, 9, (1,)), goal=spaces.Box(-9, 9, (1,)))

    def __init__(self, box=False, masked=False):
        self.action_space = spaces.Box(2, 4, (1,)) if box else spaces.Discrete(2, start=5)
        self._info = {"action_mask": np.array([1, 0], np.int8)} if masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._goal = self.np_random.choice(np.array([-1, 1], np.float32), 1)
        self._age = 0
        return {"cue": self._goal, "goal": self._goal}, self._info

    def step(self, action):
        self._age += 1
        reward = float(np.sum(action) == name_goal({"goal": self._goal}))
        observation = {"cue": 0 * self._goal, "goal": self._goal}
        return observation, reward, self._age == 3, False, self._info


def name_goal(observation):
    return 6 if observation["goal"][0] > 0 else 5


def beyond_the_bounds(goal):
    return 3 + torch.as_tensor(goal) * torch.tensor([2.0], requires_grad=True)


def first_allowed(observation, action_mask):
    return 5 + action_mask.argmax()


def out_of_range(observation):
    return 1


def two_numbers(observation):
    return [3.0, 3.0]


def not_a_number(observation):
    return [np.nan]


def labelled(teacher, wrappers=(), rounds=1, box=False, masked=False, **settings):
    """Return each step's goal and the teacher's action, over rounds that cut across episodes."""
    recipe = Recipe(f"{__file__}:Cued", {"box": box, "masked": masked}, list(wrappers))
    settings |= {"name": "distill", "teacher": teacher, "unroll": 4, "fused": False}
    agent = make_agent(settings, describe(recipe))
    load_teacher(agent)
    learner = agent.learner(alone())
    policy = agent.policy(load_backend(), learner.weights())
    goals, actions = [], []
    for rollout in collect(recipe, 3, 4, rounds, agent.description.stack, policy):
        actions += learner.store([rollout])[1].whole().teacher_action.flatten().tolist()
        goals += rollout.observations()[1][:12, -1, 0].tolist()
    assert set(goals) == {-1, 1}
    return np.array(goals), np.array(actions)


@pytest.mark.slow
def test_a_student_without_a_key_needs_memory_and_can_then_teach(cli):
    teacher = cli.train(*QUICK, CUED, "agent.policy_keys=[goal]", "training.steps=1000").path
    teacher = teacher.rename(teacher.with_name("teacher"))
    lesson = *STUDENT, f"agent.teacher={teacher}", "training.steps=1500"
    forgetful = cli.train(*lesson)
    assert 1.5 < cli.score(forgetful, 40) < 2.5
    shutil.rmtree(forgetful.path)
    student = cli.train(*lesson, "agent.recurrent=gru")
    assert student.summary["steps"] > 1500
    shutil.rmtree(teacher)
    assert cli.score(student) == 3
    assert load_policy(student.path).predict({"cue": [1]}, deterministic=True)[0] == 6

    # It keeps its memory between rounds, and sees only the latest frame of a deeper stack.
    goals, actions = labelled(str(student.path), ["FrameStackObservation(2)"], rounds=4)
    assert actions.tolist() == (goals > 0).tolist()
    with pytest.raises(RollcastError, match=r"(?s)cannot play here.*It takes .*Discrete"):
        labelled(str(student.path), box=True)


@pytest.mark.slow
def test_a_student_learns_a_scripts_box_actions_within_the_bounds(cli):
    script = f"agent.teacher={__file__}:beyond_the_bounds", "agent.teacher_key=goal"
    box = "environment.kwargs.box=true", "agent.recurrent=lstm", "training.steps=2000"
    policy = load_policy(cli.train(*STUDENT, *script, *box).path)
    state = None
    for cue in ([[-1], [1]], [[0], [0]], [[0], [0]]):
        action, state = policy.predict({"cue": cue}, state, deterministic=True)
        np.testing.assert_allclose(action, [[2], [4]], atol=0.25)


def test_a_script_gets_raw_observations_and_any_mask():
    goals, actions = labelled(f"{__file__}:name_goal")
    assert actions.tolist() == (goals > 0).tolist()
    goals, actions = labelled(f"{__file__}:beyond_the_bounds", box=True, teacher_key="goal")
    assert actions.tolist() == (3 + goals).tolist()
    assert not labelled(f"{__file__}:first_allowed", masked=True)[1].any()


@pytest.mark.parametrize(
    ("teacher", "settings", "message"),
    [
        ("", {}, "needs agent.teacher=RUN"),
        ("name_goal", {"teacher_key": "gaol"}, "gaol is not a key of Dict"),
        ("name_goal", {"masked": True}, "the mask forbids"),
        ("out_of_range", {}, r"actions in Discrete\(2, start=5\), .* gave \[1"),
        ("two_numbers", {"box": True}, "must give actions in Box"),
        ("not_a_number", {"box": True}, "must give actions in Box"),
        ("QUICK", {}, "must be a function"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(teacher, settings, message):
    with pytest.raises(RollcastError, match=message):
        labelled(teacher and f"{__file__}:{teacher}", **settings)


@pytest.mark.slow
def test_a_resume_is_exact_with_a_recurrent_teacher_and_refuses_a_changed_one(cli):
    def train(folder, *overrides, status=0):
        words = f"run_dir={folder}", "resume=auto", "agent.fused=false", *overrides
        return cli.run("rollcast", "train", *words, status=status)

    def weights(folder):
        return [x.tolist() for x in load_policy(cli.folder / folder).module.parameters()]

    untrained = *QUICK, CUED, "agent.policy_keys=[cue]", "agent.recurrent=gru"
    train("teacher", *untrained, "training.steps=64")
    lesson = *STUDENT, "agent.teacher=teacher"
    train("unbroken", *lesson, "training.steps=192")
    train("broken", *lesson, "training.steps=64")
    train("broken", *lesson, "training.steps=192")
    assert weights("broken") == weights("unbroken")

    train("teacher", *untrained, "training.steps=128")
    refusal = train("broken", *lesson, "training.steps=256", status=1)
    assert "agent.teacher_checkpoint=64" in refusal
    train("broken", *lesson, "training.steps=256", "agent.teacher_checkpoint=64")
    train("anew", *lesson, "training.steps=64", "init_from=broken")

    script = cli.folder / "script.py"
    lesson = *STUDENT, "agent.teacher=script.py:act"
    script.write_text("def act(observation):\n    return 5\n")
    train("scripted", *lesson, "training.steps=64")
    script.write_text("def act(observation):\n    return 3 + 3\n")
    assert "Restore its code" in train("scripted", *lesson, "training.steps=128", status=1)

    # The two keys have one size, so only their names tell these policies apart.
    other = "init_from=broken", "agent.policy_keys=[goal]"
    assert "read other keys" in train("other", *lesson, *other, status=1)
