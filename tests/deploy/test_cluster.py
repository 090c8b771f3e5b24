"""A run on several hosts, which are network namespaces on this machine."""

import secrets
import subprocess
from contextlib import ExitStack

import pytest
from processes import ALONE, until
from small_runs import PACED_WRAPPER, SMALL, wait_for_progress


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
    on_learner, on_server, on_guest = (("ip", "netns", "exec", name) for name in hosts[1:])
    shell.run("rollcast", "keygen")
    guest = shell.start(*on_guest, "actor", "10.77.0.1:5600", "--connect-timeout", 200)
    cartpole = ("cartpole", "--wrapper", PACED_WRAPPER, "--workers", 1)
    shell.start(*on_server, "envserver", *cartpole, "--bind", "tcp://*:5555")
    served = ("environment.servers=[10.77.0.2:5555]", "environment.connect_timeout_s=200")
    settings = ("layout.bind=*:5600", "environment.group_size=4", *SMALL)
    command, run = shell.under_way(*on_learner, *ALONE, *served, *settings)
    until(lambda: any(actor == 1 for *_, actor in run.episodes))
    shell.run(*on_guest, "viewer", "10.77.0.2:5555", "--record", "far.mp4", "--seconds", 0.2)
    keyless = shell.run(*on_guest, "actor", "10.77.0.1:5600", status=1, ROLLCAST_KEY="none")
    assert "needs a key" in keyless

    for port in (2, 3):  # unplug the server and the guest
        ip(f"-n {switch} link set port{port} nomaster")
    command.wait_for(r"Restarting. Actor 1 on \S+ died, or the link to it was cut")
    command.wait_for(r"Restarting. Group \d failed: .*the link to it was cut")
    guest.wait_for("Lost the run")
    for port in (2, 3):
        ip(f"-n {switch} link set port{port} master hub")
    until(lambda: any(actor == 2 for *_, actor in run.episodes))
    wait_for_progress(run)
    command.terminate()
    command.finish(143)
    guest.finish()
    assert run.summary["restarts"] == 2
