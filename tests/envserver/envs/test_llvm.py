"""Ordering LLVM's passes."""

import os
import signal
import subprocess
from contextlib import closing

import pytest

from rollcast.envserver.envs.llvm import features
from rollcast.envserver.envs.llvm.compiler import ModuleOptimizer
from rollcast.envserver.envs.llvm.ordering import PassOrdering, reward_for
from rollcast.envserver.envs.llvm.passes import PASSES
from rollcast.envserver.envs.llvm.programs import Programs, _version_of

needs_llvm = pytest.mark.needs("llvm")
needs_clang = pytest.mark.needs("clang", "llvm")
needs_csmith = pytest.mark.needs("clang", "llvm", "csmith", "libcsmith-dev")

DIAMOND = """; a module
define i32 @f(i32 %0) {
  %2 = icmp eq i32 %0, 0
  br i1 %2, label %"a b", label %4

"a b":
  %3 = add nsw i32 %0, 1
  br label %4

4:
  %5 = phi i32 [ %3, %"a b" ], [ %0, %1 ]
  %6 = tail call i32 @f(i32 %5)
  ret i32 %6
}
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_autophase_counts_a_small_function_as_by_hand():
    counts = dict(
        zip(features.AUTOPHASE, features.autophase(features.bodies(DIAMOND)), strict=True)
    )
    ones = "onePred onePredOneSuc oneSuccessor twoPred twoSuccessor BB03Phi BBNumArgsLo"
    ones += " BeginPhi returnInt CriticalCount UncondBranches binaryConstArg numConstZeroes"
    ones += " numConstOnes add call icmp phi ret TotalMemInst TotalFuncs"
    others = {
        "BBNoPhi": 2,
        "BranchCount": 2,
        "br": 2,
        "NumEdges": 3,
        "const32Bit": 2,
        "BlockLow": 3,
        "TotalBlocks": 3,
        "TotalInsts": 7,
        "ArgsPhi": 2,
    }
    assert {name: n for name, n in counts.items() if n} == dict.fromkeys(ones.split(), 1) | others
    assert len(counts) == 56
    assert features.AUTOPHASE[51] == "TotalInsts"


@pytest.mark.subprocess
@pytest.mark.parametrize(
    "task",
    [pytest.param("csmith/6", marks=needs_csmith), pytest.param("llvm-stress/1", marks=needs_llvm)],
)
def test_counts_from_text_equal_llvms_own_after_every_pass(task):
    program = ModuleOptimizer(Programs(0, None, ()).prepare(task)[0].read_bytes())
    for name in PASSES:
        blocks = [block for function in program.module.functions for block in function.blocks]
        opcodes = [instruction.opcode for block in blocks for instruction in block.instructions]
        total, counted_blocks, _, *each = features.instcount(features.bodies(program.text))
        assert total == len(opcodes)
        assert counted_blocks == len(blocks)
        assert each == list(map(opcodes.count, features.OPCODES))
        program.run(name)
        program.module.verify()


@pytest.mark.parametrize("logarithmic", [True, False])
def test_rewards_add_up_to_one_at_oz(logarithmic):
    first = reward_for(900, 400, start=900, oz=100, logarithmic=logarithmic)
    second = reward_for(400, 100, start=900, oz=100, logarithmic=logarithmic)
    assert first + second == pytest.approx(1)


def test_a_large_reward_is_softly_clipped():
    reward = reward_for(100, 2100, start=200, oz=100, logarithmic=False)
    assert reward == pytest.approx(-1 - 0.019)  # -20, of which 19 lie beyond the clip


@needs_llvm
@pytest.mark.subprocess
@pytest.mark.parametrize(
    ("observation", "size"),
    [
        ("autophase", 56),
        ("autophase-with-history", 92),
        ("instcount", 70),
        ("instcount-with-history", 106),
    ],
)
def test_a_crash_costs_one_episode(observation, size):
    with closing(PassOrdering(observation)) as env:
        env.reset(options={"task": "llvm-stress/2"})
        assert env.step(list(PASSES).index("sroa"))[0] in env.observation_space
        os.kill(env._compiler.pid, signal.SIGKILL)
        _, reward, terminated, truncated, info = env.step(0)
        assert reward == 0
        assert truncated and not terminated
        assert info["crashed"]
        assert info["passes"] == "sroa"
        assert env.reset(options={"task": "llvm-stress/2"})[0].shape == (size,)
        assert [env.step(0)[2] for _ in range(45)] == [False] * 44 + [True]


@needs_clang
@pytest.mark.subprocess
def test_a_pass_that_did_nothing_is_masked_until_the_module_changes(tmp_path):
    (tmp_path / "one.c").write_text("int f(int x) { int y = x; return y; }")
    idle = list(PASSES).index("loop-deletion")
    useful = list(PASSES).index("sroa")
    with closing(PassOrdering(folder=str(tmp_path))) as env:
        infos = [env.reset()[1], *(env.step(action)[4] for action in (idle, useful, useful))]
        infos.append(env.reset()[1])
    masked = [(info["action_mask"] == 0).nonzero()[0].tolist() for info in infos]
    assert masked == [[], [idle], [], [useful], []]


@needs_clang
@pytest.mark.subprocess
def test_a_folder_is_split_trained_on_and_reported_program_by_program(cli):
    folder = cli.folder / "my programs"
    folder.mkdir()
    (folder / "one.c").write_text(
        "static int g(int x) { return x + 0; }\nint f(int x) { int y = g(x); return y * 1; }"
    )
    (folder / "two.ll").write_text(DIAMOND)
    subprocess.run(["opt", folder / "two.ll", "-o", folder / "three.bc"], check=True)
    sets = Programs(0, str(folder), ()).sets
    assert sets["folder/train"] == ["folder/two.ll"]
    assert sets["folder/validation"] == ["folder/one.c"]
    assert sets["folder/test"] == ["folder/three.bc"]

    run = cli.train(
        "environment=llvm",
        f"environment.kwargs.folder={folder}",
        "environment.count=1",
        "training=folder",
        "training.steps=90",
        "agent.minibatch=45",
    )
    assert "Validation at 90 steps: return" in run.output

    output = cli.run("rollcast", "test", run.path, "testing.tasks=folder/all")
    assert "folder/all: 3 episodes" in output
    assert "geometric mean of instruction_count_reduction" in output
    for task in run.read("test-results.json")["tasks"]:
        info = task["info"]
        assert len(info["passes"].split(",")) == 45
        assert info["passes"] in output
        reduction = info["instruction_count_oz"] / info["instruction_count_final"]
        assert info["instruction_count_reduction"] == reduction


@needs_csmith
@pytest.mark.subprocess
def test_generating_a_program_leaves_nothing_in_the_working_folder(tmp_path, monkeypatch):
    folder = tmp_path / "work"
    folder.mkdir()
    monkeypatch.chdir(folder)
    _version_of.cache_clear()
    assert all(file.exists() for file in Programs(0, None, ()).prepare("csmith/6"))
    assert not list(folder.iterdir())


@needs_clang
@pytest.mark.subprocess
def test_programs_that_do_not_compile_are_named_once_before_training(cli):
    folder = cli.folder / "programs"
    folder.mkdir()
    (folder / "a.ll").write_text(DIAMOND)
    (folder / "b.c").write_text("int f(void) { return 0; }")
    PassOrdering(folder=str(folder))  # its success must not be remembered once a file changes
    (folder / "b.c").write_text("int f(void) { return oops; }")
    (folder / "c.ll").write_text("define")
    (folder / "d.bc").write_bytes(b"BC\xc0\xde")
    settings = "environment=llvm", f"environment.kwargs.folder={folder}", "training=folder"
    output = cli.train(*settings, "environment.count=1", "agent.minibatch=45", status=1).output
    assert output.startswith(
        f"error: 3 of the 4 programs in {folder} cannot be compiled: b.c, c.ll"
    )
    assert output.count("undeclared identifier 'oops'") == 1
    assert "take it out, or give environment.kwargs.clang_flags" in output
