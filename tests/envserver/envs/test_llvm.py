"""Ordering LLVM's passes."""

import os
import re
import signal
import subprocess
from contextlib import closing
from itertools import chain, cycle, repeat

import pytest

from rollcast.envserver.envs.llvm import features
from rollcast.envserver.envs.llvm.compiler import ModuleOptimizer
from rollcast.envserver.envs.llvm.ordering import PassOrdering, PipelineOrdering, reward_for
from rollcast.envserver.envs.llvm.passes import PASSES, PIPELINES
from rollcast.envserver.envs.llvm.programs import Programs, _version_of, output_of
from rollcast.envserver.envs.llvm.shrinking import as_script, shrink
from rollcast.envserver.recovery.attributes import attribute_checksums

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


SQUARES = """int printf(const char *, ...);
static int square(int x) { return x * x; }
int main(void) {
  int sum = 0;
  for (int n = 1; n <= LAST; n++) sum += square(n);
  printf("%d\\n", sum);
}
"""


class Scripted:
    """A policy that takes the given pipelines in turn."""

    def __init__(self, pipelines):
        self._actions = map(PIPELINES.index, pipelines)

    def predict(self, *_):
        return next(self._actions), None


def printed_by(module, folder):
    output_of("clang", "-w", "-xir", "-", "-o", str(folder / "program"), stdin=module)
    return subprocess.run([folder / "program"], capture_output=True, check=True, timeout=60).stdout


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
def test_a_folder_is_trained_on_and_reported_and_its_run_optimizes_a_file(cli):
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
        assert len(info["passes"].split(",")) >= 45
        assert info["passes"] in output
        reduction = info["instruction_count_oz"] / info["instruction_count_final"]
        assert info["instruction_count_reduction"] == reduction

    source = cli.folder / "my ${odd} name.c"
    source.write_text(SQUARES)
    optimize = "rollcast", "optimize", run.path
    flags = "environment.kwargs.clang_flags=-DLAST=10"
    output = cli.run(*optimize, source, flags, "--out", "small.ll", "--search", "4")
    small = cli.folder / "small.ll"
    first, now = map(int, re.search(r"(\d+) at first, (\d+) now", output).groups())
    assert features.instcount(features.bodies(small.read_text()))[0] == now < first / 2
    assert printed_by(small.read_bytes(), cli.folder) == b"385\n"
    assert "sroa" in (cli.folder / "small.ll.sh").read_text()

    (cli.folder / "link.ll").symlink_to(small)
    kept = small.read_bytes()
    for words, message in [
        ((small, "--out", "link.ll"), "would write over"),
        ((source, "--out", "small.ll"), "undeclared identifier 'LAST'"),
        (("absent.c", "--out", "small.ll"), "no .c, .ll or .bc file at absent.c"),
        ((small, "--out", "out.ll", "environment.kwargs.flags=-g"), "flags"),
        ((small, "--out", "out.c"), "Name a .ll or .bc file"),
        ((small, "--out", "out.ll", "environment.id=Llvm-v0"), "needs a run on Llvm-v1"),
    ]:
        assert message in cli.run(*optimize, *words, status=1)
    assert small.read_bytes() == kept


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


@needs_llvm
@pytest.mark.subprocess
def test_an_action_is_a_few_passes_that_llvms_own_levels_run():
    def names(pipeline):
        return re.findall(r"([\w-]+)(?:[,)]|$)", re.sub(r"<.*?>", "", pipeline))

    levels = (output_of("opt", x, "-print-pipeline-passes", "-S").decode() for x in ("-O3", "-Oz"))
    trusted = set(chain(*map(names, levels)))
    for pipeline in PIPELINES:
        assert 1 <= len(names(pipeline)) <= 3
        assert set(names(pipeline)) <= trusted


@needs_csmith
@pytest.mark.subprocess
@pytest.mark.parametrize("task", ["csmith/101", "csmith/110"])
def test_a_shrunk_program_prints_its_checksum_and_opt_makes_the_same_bytes(task, tmp_path):
    with closing(PipelineOrdering()) as env:
        smallest, info = shrink(env, task, Scripted(cycle(reversed(PIPELINES))), 0)
    assert not info["crashed"]
    assert smallest.instructions < info["instruction_count_init"] / 4
    start = Programs(0, None, ()).prepare(task)[0].read_bytes()
    expected = printed_by(start, tmp_path)
    assert expected.startswith(b"checksum = ")
    assert printed_by(smallest.bitcode, tmp_path) == expected
    assert output_of("sh", "-c", as_script(smallest.actions), stdin=start) == smallest.bitcode


@needs_clang
@pytest.mark.subprocess
def test_the_smallest_module_is_kept_and_a_circle_of_passes_is_masked(tmp_path):
    (tmp_path / "a.c").write_text(
        "int g(int); int f(int x) { for (int n = 0; n < 20; n++) x = g(x); return x; }"
    )
    tidy = "instcombine,simplifycfg"
    grow = "function(loop-mssa(loop-rotate,licm))"
    unroll = "function(loop(loop-idiom,loop-unroll-full))"
    with closing(PipelineOrdering(folder=str(tmp_path / "a.c"))) as env:
        policy = Scripted(chain(["lower-expect,sroa", tidy, grow, tidy], repeat(unroll)))
        smallest, info = shrink(env, "folder/a.c", policy, 0)
        assert smallest.instructions < info["instruction_count_final"]
        assert unroll not in smallest.actions

        env.reset()
        for pipeline in "lower-expect,sroa", grow, tidy, grow:  # which adds a phi, and removes it
            env.step(PIPELINES.index(pipeline))
        before = env.count
        mask = env.step(PIPELINES.index(tidy))[-1]["action_mask"]
        assert env.count < before
        assert [PIPELINES[n] for n in (mask == 0).nonzero()[0]] == [grow]


@needs_llvm
@pytest.mark.subprocess
def test_a_state_goes_on_alike_in_a_copy_that_had_another_task_and_has_crashed():
    def play(env, actions):
        steps = (env.step(action % len(PIPELINES)) for action in actions)
        return [(seen.tolist(), repr(rest)) for seen, *rest in steps]

    with closing(PipelineOrdering()) as env, closing(PipelineOrdering()) as copy:
        for each, task in (env, 1), (env, 2), (copy, 3):
            each.reset(seed=0, options={"task": f"llvm-stress/{task}"})
        os.kill(copy._compiler.pid, signal.SIGKILL)
        assert copy.step(0)[-1]["crashed"]
        play(env, range(5))
        copy.load_state(env.save_state())
        assert play(copy, range(5, 45)) == play(env, range(5, 45))
        assert copy.module == env.module
        assert attribute_checksums(copy) == attribute_checksums(env)
