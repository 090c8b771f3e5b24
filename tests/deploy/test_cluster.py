"""Several hosts in network namespaces, a real Slurm, and another MPI."""

import getpass
import re
import secrets
import socket
import subprocess
from contextlib import ExitStack

import pytest
from processes import ALONE, EXAMPLES, Run, free_port, until

from rollcast.deploy.slurm import minutes_in


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@pytest.fixture
def hosts():
    """A switch, and hosts 10.77.0.1 to 3 on it. Nothing outside them can be reached."""
    names = [f"rollcast-{secrets.token_hex(3)}-{n}" for n in range(4)]
    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns del {name}")
            ip(f"-n {name} link set lo up")
        ip(f"-n {names[0]} link add name hub up type bridge")
        for n, name in list(enumerate(names))[1:]:
            ip(f"-n {names[0]} link add port{n} master hub up type veth peer eth0 netns {name}")
            ip(f"-n {name} address add 10.77.0.{n}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
        yield names


@pytest.mark.needs("iproute2", root=True)
def test_a_job_on_three_hosts_with_keys_outlives_cut_links(shell, hosts):
    switch = hosts[0]
    on = [("ip", "netns", "exec", name) for name in hosts[1:]]
    shell.run("rollcast", "keygen")
    guest = shell.start(*on[2], "actor", "10.77.0.1:5600", "--connect-timeout", 200)
    shell.start(*on[1], "envserver", "cartpole", "--bind", "tcp://*:5555", "--workers", 1)
    served = "environment.servers=[10.77.0.2:5555]", "environment.connect_timeout_s=200"
    settings = "layout.bind=*:5600", "layout.actors=1", "environment.group_size=4", "agent.epochs=1"
    command, run = shell.under_way(*on[0], *ALONE, *served, *settings)
    until(lambda: any(actor == 1 for *_, actor in run.episodes))
    shell.run(*on[2], "viewer", "10.77.0.2:5555", "--record", "far.mp4", "--seconds", 0.2)
    keyless = shell.run(*on[2], "actor", "10.77.0.1:5600", status=1, ROLLCAST_KEY="none")
    assert "needs a key" in keyless

    for port in (2, 3):
        ip(f"-n {switch} link set port{port} nomaster")
    command.wait_for(r"Restarting. Actor 1 on \S+ died, or the link to it was cut")
    command.wait_for(r"Restarting. Group \d failed: .*the link to it was cut")
    guest.wait_for("Lost the run")
    for port in (2, 3):
        ip(f"-n {switch} link set port{port} master hub")
    until(lambda: any(actor == 2 for *_, actor in run.episodes))
    run.goes_on()
    command.terminate()
    command.finish(143), guest.finish()
    assert run.summary["restarts"] == 2


SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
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
"""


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


def log_of(run):
    return (run.path / "train.log").read_text() if (run.path / "train.log").exists() else ""


@needs_slurm
def test_a_slurm_job_comes_back_from_its_time_limit_and_from_preemption(shell, slurm):
    endless = "training.steps=null", "training.target_return=null", "agent.epochs=1"
    output = slurm(*ALONE, "executor=slurm", "executor.nodes=2", "executor.time=0:30:00", *endless)
    job, folder = re.search(r"job (\d+)\nrun folder +(\S+)\nwatch +viewer \2\n", output).groups()
    run = Run(shell.folder / folder)
    for stint, blow in enumerate([("scancel", "--signal=USR2", job), ("scontrol", "requeue", job)]):
        until(lambda n=stint: len(re.findall(r"(?s)run folder.*? steps/s", log_of(run))) > n)
        slurm(*blow)
        until(lambda: slurm("squeue", "-h", "-o", "%t", "-j", job).strip() == "PD")
        assert (run.summary["stop_reason"], run.summary["ranks"]) == ("interrupted", 2)
        saved = run.summary["steps"]
        # It is held for 2 minutes. A node refuses a job within the second in which it revoked it.
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3")
        until(lambda steps=saved: f"resumed      at {steps:,} steps" in log_of(run))
    port = run.read("live.json")["servers"][1]["addresses"][-1].rpartition(":")[2]
    watch = "viewer", f"127.0.0.1:{port}", "--record", "node.mp4", "--seconds", 0.2
    assert "Recorded" in shell.run(*watch)
    assert "needs a key" in shell.run(*watch, status=1, ROLLCAST_KEY="none")
    slurm("scancel", job)
    until(lambda: not slurm("squeue", "-h").strip())
    assert run.summary["restarts"] == 0 and (shell.folder / "key").exists()


@needs_slurm
def test_slurm_runs_a_job_to_its_end_spreads_an_allocation_and_is_caught_out(shell, slurm):
    blocking = "executor=slurm", "executor.block=true", "training.steps=512"
    refused = slurm(*ALONE, *blocking, "executor.partition=absent", "run_dir=run", status=1)
    assert "Slurm refused the job" in refused and "partition" in refused
    assert "has finished: steps" in slurm(*ALONE, *blocking, "run_dir=run")

    sweep = slurm(*ALONE, "-m", *blocking, "agent=ppo,sac", "run_dir=sweep", status=1)
    assert "1 failed" in sweep and "1 done" in sweep

    example = shell.folder / "train.sbatch"
    example.write_text((EXAMPLES / "train.sbatch").read_text())
    sizes = "--nodes=2", "--cpus-per-task=2"
    slurm("sbatch", "--wait", *sizes, example, "training.steps=512", "run_dir=spread")
    assert Run(shell.folder / "spread").summary["ranks"] == 2

    apart = slurm("srun", "--mpi=none", "-n", 2, "learner", status=1)
    assert "started 2 ranks, but MPI sees 1" in apart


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


@pytest.mark.needs("openmpi-bin")
def test_open_mpi_makes_one_world_and_a_mismatch_is_caught(shell):
    flags = "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2
    run = shell.train("training.steps=512", launcher=("mpirun.openmpi", *flags, "learner"))
    assert (run.summary["ranks"], run.summary["steps"]) == (2, 512)
    mixed = shell.run("mpirun", "-n", 2, "learner", status=1, MPI4PY_MPIABI="openmpi")
    assert "started 2 ranks, but MPI sees 1" in mixed and not (shell.folder / "runs").exists()
