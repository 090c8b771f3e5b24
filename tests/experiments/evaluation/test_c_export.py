"""The files of a C export: their names, what they replace, and the programs that use them."""

import json
import re
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from c_programs import STRICT, assert_c_acts_as_predict, compile_and_run, run_program
from gymnasium import spaces
from processes import ROOT
from rollouts import recipe
from saved_runs import saved_run

from rollcast.agents import PPO
from rollcast.envserver.recipe import Recipe
from rollcast.experiments import export, load_policy
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.errors import RollcastError

KEYS = "a b", "a-b", "a_b_0", "*/ int x; /*", "??/", 'new\nline"\\', "$name", "关节", "角度", "int"


def compiles(test):
    return pytest.mark.subprocess(pytest.mark.needs("g++", "clang")(test))


class OddKeys(gym.Env):
    observation_space = spaces.Dict({key: spaces.Box(-1, 1, (1,)) for key in KEYS})
    action_space = spaces.Dict(mask=spaces.Box(-9, 9, (2,)), state=spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


class Bessel(torch.nn.Flatten):
    def __init__(self, observation_space):
        super().__init__()

    def forward(self, observation):
        return torch.special.bessel_j0(observation)


class Wrapped(PPO):
    def policy(self, backend, weights):
        return super().policy(backend, weights)


def untrained(path, made, **settings):
    return saved_run(path, made, settings, learns=False)


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    return untrained(tmp_path_factory.mktemp("runs") / "pendulum", Recipe("Pendulum-v1")).path


@compiles
def test_keys_stay_text_and_each_has_a_member_of_its_own(tmp_path):
    run = untrained(tmp_path / "run", Recipe(f"{__file__}:OddKeys"))
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("  kwargs: {}", "  kwargs: {note: '*/ ??/'}", 1))
    inputs, outputs = assert_c_acts_as_predict(run, tmp_path / "policy.c")
    assert len({*inputs, *outputs}) == len(KEYS) + 2
    assert "observation_a_b" not in inputs, "It could be taken for either of two keys"
    header = (tmp_path / "policy.h").read_text()
    origin = json.loads(re.search("From (.*)", header)[1])
    assert header.isascii() and origin["environment"]["kwargs"] == {"note": "*/ ??/"}


@compiles
def test_two_policies_link_into_one_cpp_program(pendulum, cli):
    recall = untrained(cli.folder / "recall", recipe("Recall"), recurrent="gru").path
    printed = cli.run("rollcast", "export", recall, "2nd $name's é.c")
    assert "and 2nd $name's é.h, from observation_cue, observation_last to action" in printed
    export(pendulum, cli.folder / "size.c")
    (cli.folder / "main.cpp").write_text("""
        #include <cstdio>
        #include "size.h"
        #include "2nd $name's é.h"
        int main() {
          size_context arm = {};
          policy_2nd_name_s_context one = {}, other = {};
          arm.observation[0] = 1;
          one.observation_cue = 1;
          other.observation_cue = 3;  // out of range
          other.action = 7;
          int status = size_act(&arm) + policy_2nd_name_s_act(&one);
          int fault = policy_2nd_name_s_act(&other);
          std::printf("%d %d %d %f ", status, fault, int(other.action), other.state[0]);
          std::printf("%.9f %.9f", arm.action[0], one.state[0]);
        }
    """)
    sources = "size.c", "2nd $name's é.c"
    run_program("clang", "-std=c99", *STRICT, "-c", *sources, folder=cli.folder)
    objects = [name[:-1] + "o" for name in sources]
    needed = run_program("nm", "-uj", *objects, folder=cli.folder).split()
    assert {name for name in needed if not name.endswith(b":")} == {b"expf", b"tanhf"}
    run_program("g++", *STRICT, "main.cpp", *objects, "-o", "main", folder=cli.folder)
    found = list(map(float, run_program("./main", folder=cli.folder).split()))
    torque, _ = load_policy(pendulum).predict([1, 0, 0], deterministic=True)
    _, state = load_policy(recall).predict({"cue": 1, "last": [0]}, deterministic=True)
    assert found == pytest.approx([0, 1, 7, 0, torque[0], state["state"][0, 0]], abs=1e-6)


@compiles
def test_the_manuals_example_runs(pendulum, tmp_path):
    export(pendulum, tmp_path / "policy.c")
    example = re.search(r"```c\n(.*?)```", (ROOT / "docs/robots.md").read_text(), re.S)[1]
    (tmp_path / "main.c").write_text(example)
    found = compile_and_run(tmp_path, "main.c", "policy.c", given=b"1 0 0.5\n0 -1 2\n").split()
    wanted, _ = load_policy(pendulum).predict([[1, 0, 0.5], [0, -1, 2]], deterministic=True)
    assert list(map(float, found)) == pytest.approx(np.ravel(wanted), abs=1e-5)


@compiles
def test_a_student_exports_without_its_teacher(tmp_path):
    made = Recipe("saved_runs:Sensors")
    teacher = untrained(tmp_path / "teacher", made).path
    run = untrained(
        tmp_path / "run", made, name="distill", teacher=str(teacher), policy_keys=["state"]
    )
    shutil.rmtree(teacher)
    names = assert_c_acts_as_predict(run, tmp_path / "policy.c")
    assert names == (["observation_state"], ["action"])


@compiles
def test_a_team_exports_with_its_own_spaces_and_mask(cli):
    run = cli.train(
        f"environment={{id:'{ROOT}/tests/support/games.py:Cues',kwargs:{{masked:true}}}}",
        "agent={unroll:4,epochs:1,hidden:[8]}",
        "training.steps=32",
    )
    names = assert_c_acts_as_predict(RunFolder(run.path), cli.folder / "policy.c", "blue")
    assert names == (["observation", "action_mask"], ["action"])


@compiles
def test_a_set_that_is_too_long_is_a_fault(tmp_path):
    run = untrained(tmp_path / "run", Recipe("set_envs:Pick"), points_at="items")
    export(run.path, tmp_path / "policy.c", {"environment.kwargs.most": 7})
    (tmp_path / "main.c").write_text(
        """
        #include <stdio.h>
        #include "policy.h"
        static policy_context c;
        int main(void) {
          for (c.observation_items_length = -1; c.observation_items_length < 9;) {
            printf("%d", policy_act(&c));
            c.observation_items_length++;
          }
        }
    """.rstrip(" ")
    )
    assert compile_and_run(tmp_path, "main.c", "policy.c") == b"1000000001"


@compiles
def test_a_header_from_another_export_does_not_compile(pendulum, tmp_path):
    export(pendulum, tmp_path / "policy.c")
    header = (tmp_path / "policy.h").read_bytes()
    wider = untrained(tmp_path / "wider", Recipe("Pendulum-v1"), hidden=[70])
    export(wider.path, tmp_path / "policy.c")
    (tmp_path / "policy.h").write_bytes(header)
    with pytest.raises(AssertionError, match="Copy both files"):
        run_program("gcc", "-fsyntax-only", "policy.c", folder=tmp_path)


@pytest.mark.parametrize("name", ["robot.h", "robot.c"])
def test_a_file_that_no_export_wrote_is_not_replaced(name, pendulum, tmp_path):
    (tmp_path / name).write_bytes(b"int mine; /* \xe9 */")
    with pytest.raises(RollcastError, match=f"{name} is not from an earlier export"):
        export(pendulum, tmp_path / "robot.c")
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"int mine; /* \xe9 */"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ('a"b.c', "cannot #include"),
        ("a\nint b;.c", "cannot #include"),
        ("a??(.c", "cannot #include"),
        ("policy.h", "must end in .onnx or .c"),
        ("missing/policy.c", "Cannot write"),
    ],
)
def test_a_name_that_cannot_work_is_refused(name, message, pendulum, tmp_path):
    with pytest.raises(RollcastError, match=message):
        export(pendulum, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": f"{__file__}:Bessel"}, r"test_c_export.py:\d+ uses bessel_j0"),
        ({"name": f"{__file__}:Wrapped"}, "would leave out its own `policy`"),
    ],
)
def test_what_cannot_be_exported_is_named(settings, message, tmp_path):
    run = untrained(tmp_path / "run", Recipe("Pendulum-v1"), **settings)
    with pytest.raises(RollcastError, match=message):
        export(run.path, tmp_path / "policy.c")
    assert not list(tmp_path.glob("policy.*"))
