"""`rollcast check ADDRESS`."""

import re
import sys

from processes import EXAMPLES

OLD_GYM_ENV = """
from gymnasium.spaces import Discrete
class Old:
    observation_space = action_space = Discrete(2)
    def reset(self): return 0
    def step(self, action): return 1, 1.0, True, {}
    def close(self): pass
"""


def test_rollcasts_own_server_passes_every_check(shell, cli):
    server = shell.serve("Taxi-v4", "--workers=1")
    assert cli.run("rollcast", "check", server.address).count("ok ") == 11
    for reason in ("Another run holds", "The peer speaks protocol version 127", "'unheard_of'"):
        assert re.search(rf"Refused a client at 127.0.0.1: .*{reason}", server.output)


def test_the_checks_that_a_faulty_server_fails_are_named(shell, cli):
    source = (EXAMPLES / "standalone_server.py").read_text()
    source = source.replace('header["seq"] != group.seq or not group.reply', "True")
    source = source.replace('"busy"', '"full"')
    (shell.folder / "faulty.py").write_text(source)
    (shell.folder / "old.py").write_text(OLD_GYM_ENV)
    server = shell.start(sys.executable, "faulty.py", "old.py:Old")
    address = server.wait_for(r"Serving \S+ at (\S+) ")[1]
    output = cli.run("rollcast", "check", address, status=1)
    assert re.findall(r"FAILED +(.{20})", output) == [
        "It serves one run at",
        "A repeated seq gets ",
    ]
    assert "Refused a client: 'Another run holds" in server.output
