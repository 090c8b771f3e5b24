"""The stand-alone server, under a Python that has old `gym`."""

import sys

import pytest
from processes import ENVS, EXAMPLES

from rollcast.envserver import RemoteEnv


@pytest.fixture
def old_python(shell):
    """A virtual environment with old gym, on Python 3.8 if the machine has one."""
    variables = {"PYENV_VERSION": "3.8", "UV_PYTHON_DOWNLOADS": "never"}
    if shell.start("uv", "venv", "--python=3.8", "old", **variables).wait():
        shell.run("uv", "venv", f"--python={sys.executable}", "old")
    shell.run("uv", "pip", "install", "--python=old", "gym==0.24.1", "pyzmq", "msgpack")
    return shell.folder / "old/bin/python"


def test_it_keeps_to_the_protocol_and_is_trained_against(shell, cli, old_python):
    script = EXAMPLES / "standalone_server.py"
    server = shell.start(old_python, script, "CartPole-v1", "--max-episode-steps=5")
    address = server.wait_for(r"Serving \S+ at (\S+) ")[1]
    assert cli.run("rollcast", "check", address).count("ok ") == 10
    with RemoteEnv(address) as env:
        env.reset(seed=0)
        flags = [env.step(t % 2)[2:4] for t in range(5)]
    assert flags[-2:] == [(False, False), (False, True)]

    run = shell.train(
        "environment=cartpole",
        f"environment.id={ENVS.with_name('old_gym.py')}:Crashing",
        "environment.kwargs.marker=crashed",
        f"environment.python={old_python}",
        "environment.group_size=4",
        "layout.actors=1",
        "training.steps=8000",
    )
    assert run.summary["restarts"] == 1
    assert "exited with status 3" in run.output
    assert shell.score(run, 10) > 80

    failed = shell.train("environment.id=Absent-v0", f"environment.python={old_python}", status=1)
    assert "Absent" in failed.output
