"""Runs on a real Slurm, whose two nodes are both this machine."""

import getpass
import os
import re
import socket
from unittest.mock import patch

import pytest
from processes import ALONE, EXAMPLES, Run, free_port, until
from small_runs import (
    FEW_PROCESSES,
    PACED,
    SMALL,
    RankInProcess,
    assert_saved_when_interrupted,
    wait_for_progress,
)

from rollcast.deploy.slurm import minutes_in, requeue_this_job
from rollcast.experiments import RollcastError, train

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
# MPICH names its shared memory by the job's id, so tests that run at once need different ids.
FirstJobId={ports[0]}00
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
AuthInfo=socket={home}/munge.sock
StateSaveLocation={home}
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=8 RealMemory=8000
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=8 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=other Nodes=ALL State=UP
"""
AWKWARD = "a b\ntouch ran #'\"$(touch ran)`touch ran`%j%%t\\n\\\\é"


@pytest.fixture
def slurm(shell):
    """Two nodes that are both this machine. Returns a function that runs a command on Slurm."""
    home = shell.folder / "slurm"
    home.mkdir()
    host = socket.gethostname().partition(".")[0]
    ports = [free_port() for _ in range(3)]
    settings = SLURM_CONF.format(host=host, home=home, ports=ports, user=getpass.getuser())
    (home / "slurm.conf").write_text(settings)
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    shell.environment["SLURM_CONF"] = str(home / "slurm.conf")
    shell.run("mungekey", "--create", "--keyfile", home / "munge.key")
    files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
    shell.start(
        "munged", "-F", "-f", *(f"--{flag}={home}/munge.{end}" for flag, end in files.items())
    )
    until((home / "munge.sock").exists)
    shell.start("slurmctld", "-D")
    for node in ("one", "two"):
        shell.start("slurmd", "-D", "-N", node)
    until(lambda: shell.run("sinfo", "-h", "-o", "%t %D").split() == ["idle", "2"])
    yield shell.run
    for log in [*shell.folder.glob("command-[1-4].txt"), *shell.folder.glob("**/*.out")]:
        print(log, log.read_text()[-3000:])  # shown if the test failed
    shell.run("scancel", "--me")
    until(lambda: not shell.run("squeue", "-h").strip())


needs_slurm = pytest.mark.needs("slurm-wlm", "munge", root=True)


def log_text(run):
    return (run.path / "train.log").read_text() if (run.path / "train.log").exists() else ""


@needs_slurm
def test_a_slurm_job_comes_back_from_its_time_limit_and_from_preemption(shell, slurm):
    endless = ("training.steps=null", "training.target_return=null", *SMALL, PACED)
    executor = ("executor=slurm", "executor.nodes=2", "executor.time=0:30:00")
    output = RankInProcess(shell).run(*ALONE, *executor, *endless)
    job, folder = re.search(r"job (\d+)\nrun folder +(\S+)\nwatch +viewer \2\n", output).groups()
    run = Run(shell.folder / folder)
    time_limit_warning = ("scancel", "--signal=USR2", job)
    preemption = ("scontrol", "requeue", job)
    until(lambda: "run folder" in log_text(run))
    for interruption in (time_limit_warning, preemption):
        wait_for_progress(run)
        slurm(*interruption)
        until(lambda: slurm("squeue", "-h", "-o", "%t", "-j", job).strip() == "PD")
        assert (run.summary["stop_reason"], run.summary["ranks"]) == ("interrupted", 2)
        saved = run.summary["steps"]
        # A requeued job waits 2 minutes. A node refuses it within the second that it stopped it.
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3")
        until(lambda steps=saved: f"resumed      at {steps:,} steps" in log_text(run))
    until(lambda: len(re.findall(r"(?s)run folder.*?\d steps", log_text(run))) == 3)
    port = run.read("live.json")["servers"][1]["addresses"][-1].rpartition(":")[2]
    watch = ("viewer", f"127.0.0.1:{port}", "--record", "node.mp4", "--seconds", 0.2)
    assert "Recorded" in shell.run(*watch)
    assert "needs a key" in shell.run(*watch, status=1, ROLLCAST_KEY="none")
    slurm("scancel", job)
    until(lambda: not slurm("squeue", "-h").strip())
    assert run.summary["restarts"] == 0
    assert (shell.folder / "key").exists()


@needs_slurm
def test_slurm_runs_a_job_to_its_end_spreads_an_allocation_and_is_caught_out(shell, slurm):
    submit = RankInProcess(shell).run
    quick = (*FEW_PROCESSES, "training.steps=256")
    blocking = ("executor=slurm", "executor.block=true", *quick)
    refused = submit(*ALONE, *blocking, "executor.partition=absent", "run_dir=run", status=1)
    assert "Slurm refused the job" in refused
    assert "partition" in refused
    assert not (shell.folder / "run" / "config.yaml").exists()

    awkward = RankInProcess(shell)
    awkward.folder = shell.folder / f"{AWKWARD}${{seed}}"  # the working folder, above the run's
    awkward.folder.mkdir()
    assert "has finished: steps" in awkward.run(*ALONE, *blocking, "run_dir=run")
    assert "run folder" in (awkward.folder / "run" / "slurm" / "job.out").read_text()
    assert not list(shell.folder.glob("**/ran"))

    sweep = submit(*ALONE, "-m", *blocking, "agent=ppo,ddpg", "run_dir=sweep", status=1)
    assert "1 failed" in sweep
    assert "1 done" in sweep

    example = shell.folder / "train.sbatch"
    example.write_text((EXAMPLES / "train.sbatch").read_text())
    sizes = ("--nodes=2", "--cpus-per-task=2")
    job = slurm("sbatch", "--parsable", *sizes, example, *quick, "run_dir=spread").strip()
    until(lambda: not slurm("squeue", "-h").strip())  # `sbatch --wait` polls up to 32 s apart
    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", job)
    assert Run(shell.folder / "spread").summary["ranks"] == 2

    apart = slurm("srun", "--mpi=none", "-n", 2, "learner", status=1)
    assert "started 2 ranks, but MPI sees 1" in apart


@needs_slurm
def test_a_search_runs_its_trials_as_jobs(shell, slurm):
    search = "agent.lr=log(1e-4,1e-2)", "tune.trials=2", "tune.best=0", "run_dir=search"
    job = "executor=slurm", "layout.envs=inline", "layout.actors=1", "training.steps=1024"
    assert slurm("rollcast", "tune", *search, *job).count("done: ") == 2
    assert len(list(shell.folder.glob("search/trial-*/slurm/job.out"))) == 2
    assert (shell.folder / "search/best.yaml").exists()


@needs_slurm
def test_options_reach_slurm_as_they_were_meant(shell, slurm, capsys):
    def submit(name, extra, variables, *overrides):
        with patch.dict(os.environ, shell.environment | variables, clear=True):
            settings = {"executor.extra": {"hold": True, **extra}, "run_dir": shell.folder / name}
            run = Run(train("executor=slurm", settings, *overrides).path)
        job = run.read("slurm-job.json")["id"]
        return job, slurm("scontrol", "show", "job", job)

    site = {"SBATCH_PARTITION": "other", "SBATCH_EXCLUSIVE": "", "SBATCH_REQUEUE": ""}
    in_a_job = {"SLURM_JOB_ID": "999", "SLURM_NTASKS": "5"}
    false_flags = dict.fromkeys(["requeue", "exclusive", "contiguous", "wait_all_nodes"], False)
    job, shown = submit("inside", {"comment": AWKWARD, **false_flags}, site | in_a_job)
    assert f"Comment={AWKWARD}" in shown
    assert {"Partition=other", "NumTasks=1", "Requeue=0", "OverSubscribe=OK"} <= set(shown.split())
    with patch.dict(os.environ, shell.environment | {"SLURM_JOB_ID": job}):
        requeue_this_job()
    assert "may not be requeued" in capsys.readouterr().out

    _, shown = submit("outside", {"no-requeue": False}, site, "executor.partition=main")
    assert {"Partition=main", "Requeue=1"} <= set(shown.split())


@needs_slurm
def test_ranks_that_a_shell_starts_on_one_node_save_at_the_warning(shell, slurm):
    in_a_shell = ("srun", "--mpi=pmi2", "-c", 2, "bash", "-c", 'trap : USR2; "$@"; exit', "bash")
    command, run = shell.under_way(*in_a_shell, *ALONE, "layout.ranks=2", *SMALL, PACED)
    slurm("scancel", "--signal=USR2", slurm("squeue", "-h", "-o", "%i").strip())
    command.wait(120)
    assert_saved_when_interrupted(run)
    assert run.summary["ranks"] == 2
    assert "error: Rank" not in command.output
    assert "\x1b" not in command.output  # a log has no progress bar


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[(key, "x\ntouch ran") for key in ("partition", "account", "qos", "mem")],
        ("extra", {"x\ntouch ran": True}),
        ("extra", {"comment=x --uid": "0"}),
        ("extra", {"comment": "\0"}),
    ],
)
def test_text_that_slurm_cannot_take_is_refused_by_its_key(tmp_path, key, value):
    with pytest.raises(RollcastError, match=f"^executor.{key} is "):
        train({f"executor.{key}": value}, executor="noop", run_dir=tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "minutes"),
    [
        ("90", 90),
        ("90:30", 91),
        ("2:00:00", 120),
        ("1-0", 1440),
        ("1-2:03", 1563),
        ("7-00:00:00", 10080),
    ],
)
def test_time_limits_are_read_as_sbatch_reads_them(text, minutes):
    assert minutes_in(text) == minutes
