"""Runs whose env server is behind a slow or a narrow link, which is a relay on loopback."""

import json
import runpy
import signal
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from processes import ALONE, ENVS, RANKS, ROOT, until
from small_runs import PACED, PACED_WRAPPER, assert_ctrl_c_saves, wait_for_progress

from rollcast.envserver.server.residents import PACKAGES

RELAY = ROOT / "scripts/support/relay.py"
SIZES = "environment.count=8", "environment.group_size=2", "agent.unroll=8", "agent.hidden=[8]"
SIZES += "agent.epochs=1", "agent.minibatch=32", "agent.schedule_steps=9999", "layout.threads=1"
SHORT = *SIZES, "training.steps=640"


def far_server(shell, *arguments, link=("--round-trip-ms", 10)):
    """Return the server, the relay, and the setting that reaches the one through the other."""
    port = runpy.run_path(str(RELAY))["free_ports"](2).start
    ports = "--bind", f"127.0.0.1:{port}", "--worker-ports", port + 1, "--workers", 1
    server = shell.start("envserver", *arguments, *ports, ROLLCAST_SHARED_MEMORY=0)
    server.wait_for("Serving")
    relay = shell.start(sys.executable, RELAY, port, 2, *link)
    relay.wait_for("Relaying")
    return server, relay, f"environment.servers=[127.0.0.2:{port}]"


@pytest.fixture(scope="module")
def far(module_shell):
    return far_server(module_shell, "cartpole", "--envs", 8)[2]


def test_a_far_server_acts_for_its_groups_and_the_weights_are_the_same(shell, cli, far):
    run = shell.train(far, *SHORT)
    assert "round trip" in run.output
    assert "acting beside the server" in run.output
    assert {actor for *_, actor in run.episodes} == {max(x for *_, x in run.episodes)} != {0}
    assert run.summary["weights_sha256"] == cli.train(*SHORT).summary["weights_sha256"]
    assert (run.summary["restarts"], run.summary["exact"]) == (0, True)


def test_each_rank_has_its_own_actor_there_and_the_weights_go_once(shell):
    *_, far = far_server(shell, "cartpole", "--envs", 8, link=("--round-trip-ms", 5, "--mbit", 80))
    wide = *SHORT, "agent.hidden=[256,256]", "layout.actors=1"
    there = shell.train(far, *wide, "layout.acts_at=server", launcher=RANKS)
    assert len({actor for *_, actor in there.episodes} - {0, 1}) == 2
    copies = there.read("profile.json")["bytes_per_step"] * 64 / (4 * 256 * 256)
    assert 0.5 < copies < 1.3
    near = shell.train(*wide, launcher=RANKS)
    assert there.summary["weights_sha256"] == near.summary["weights_sha256"]


def test_far_guests_share_the_weights_and_outlive_their_lender(shell, cli):
    port = runpy.run_path(str(RELAY))["free_ports"](1).start
    shell.start(sys.executable, RELAY, port, 1, "--round-trip-ms", 10).wait_for("Relaying")
    paced = *SIZES, PACED, "layout.actors=1", "layout.workers=1"
    command, run = shell.under_way(*ALONE, *paced, f"layout.bind=127.0.0.1:{port}")
    lender = shell.start("actor", f"127.0.0.2:{port}")
    lender.wait_for("Acting for the run")
    borrower = shell.start("actor", f"127.0.0.2:{port}")
    borrower.wait_for("Taking the weights from another guest")
    until(lambda: {1, 2} <= {actor for *_, actor in run.episodes})
    lender.send_signal(signal.SIGINT)
    lender.finish()
    before = len(run.episodes)
    until(lambda: [actor for *_, actor in run.episodes[before:]].count(2) > 4)
    assert_ctrl_c_saves(command, run)
    borrower.finish()
    steps = f"training.steps={run.summary['steps']}", "training.target_return=null"
    alone = cli.train(*SIZES, *steps, "environment.vectorize=scalar")
    assert run.summary["restarts"] == 0
    assert run.summary["weights_sha256"] == alone.summary["weights_sha256"]


def test_by_steps_the_profile_blames_the_round_trips(shell, cli, far):
    run = shell.train(far, *SHORT, "layout.acts_at=learner")
    assert "acting here, by steps" in run.output
    profile = json.loads(cli.run("rollcast", "profile", run.path, "--json"))
    assert profile["limit"]["stage"] == "slow link"
    assert profile["layout"]["link"]["round_trip_ms"] >= 10
    assert 16 < profile["bytes_per_step"] < 1000


def test_acting_that_is_not_compiled_stays_here_and_says_why(shell, far):
    eager = far, *SIZES, "agent.fused=false", "training.steps=64"
    assert "if the agent's acting were compiled" in shell.train(*eager).output
    assert "cannot be" in shell.train(*eager, "layout.acts_at=server", status=1).output


RESIDENTS_IMPORTS = """
import builtins, sys
plain = builtins.__import__
def noting(name, scope=None, *rest, **options):
    if (scope or {}).get("__name__", "").startswith("rollcast."):
        print(name.partition(".")[0])
    return plain(name, scope, *rest, **options)
builtins.__import__ = noting
from rollcast.actors import compiled_collector, resident
resident.load_backend(learns=False)
"""


def test_a_light_server_names_all_that_a_resident_needs(shell):
    imported = set(shell.run(sys.executable, "-c", RESIDENTS_IMPORTS).split())
    light = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["envserver"]
    known = {*light, *PACKAGES, "llvmlite", "rollcast"}  # Numba brings llvmlite
    for module, names in packages_distributions().items():
        assert module not in imported or known & {name.lower() for name in names}, module
    assert "numba" in imported


def test_a_narrow_link_carries_images_compressed_and_by_steps(shell, cli):
    sizes = "environment.count=2", "agent.unroll=8", "agent.minibatch=16", "training.steps=64"
    sizes += "agent.epochs=1", "layout.threads=1"
    *_, narrow = far_server(shell, "pong", "--envs", 2, link=("--mbit", 20, "--round-trip-ms", 2))
    run = shell.train(narrow, *sizes)
    assert "compressed: acting here, by steps" in run.output
    assert run.read("profile.json")["bytes_per_step"] < 84 * 84 / 4
    near = cli.train("environment=pong", *sizes)
    assert run.summary["weights_sha256"] == near.summary["weights_sha256"]


def test_a_fault_beside_the_server_voids_the_credit_that_was_sent_ahead(shell, cli):
    once = "--kwarg", "fault=raise", "--kwarg", f"marker={shell.folder / 'failed'}"
    *_, far = far_server(shell, f"{ENVS}:Fragile", "--envs", 8, *once)
    run = shell.train(far, *SHORT)
    assert ("beside the server" in run.output, run.summary["restarts"]) == (True, 1)
    sound = cli.train(f"environment.id={ENVS}:Fragile", "environment.kwargs.fault=none", *SHORT)
    assert run.summary["weights_sha256"] == sound.summary["weights_sha256"]


def test_a_run_is_exact_through_a_cut_link_and_a_killed_resident(shell, cli):
    served = "cartpole", "--envs", 4, "--wrapper", PACED_WRAPPER
    server, relay, far = far_server(shell, *served)
    both = far.replace("]", "," + far_server(shell, *served)[2].partition("[")[2])
    command, run = shell.under_way(*ALONE, both, *SIZES)

    def joins():
        return command.output.count("has joined")

    relay.send_signal(signal.SIGUSR1)
    until(lambda: "No env server answered" in (run.path / "train.log").read_text())
    relay.send_signal(signal.SIGUSR1)
    until(lambda: joins() == 3)
    wait_for_progress(run)
    (resident,) = server.descendants("resident")
    resident.kill()
    until(lambda: joins() == 4)
    wait_for_progress(run)
    command.terminate()
    command.finish(143)
    until(lambda: not server.descendants("resident"))
    steps = f"training.steps={run.summary['steps']}", "training.target_return=null"
    unbroken = cli.train(*SIZES, *steps, "environment.vectorize=scalar")
    assert run.summary["weights_sha256"] == unbroken.summary["weights_sha256"]
    assert run.summary["exact"] is not False
