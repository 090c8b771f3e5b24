"""Reading `device.in` and `algo.in`."""

import pytest
from configs import make_config
from fpga_designs import BOARD, SIZES

from rollcast.accel.fpga.specs import read_algo_spec, read_device_spec
from rollcast.runtime.errors import RollcastError


def test_specs_are_read_by_key_however_they_were_typed(tmp_path):
    spec = tmp_path / "spec.in"
    spec.write_bytes(b"\xef\xbb\xbf# mine\r\n\r\nk: 2\r\nM\t32 \r\n N = 8\r\nT 64 # steps")
    assert read_algo_spec(spec) == SIZES
    config = make_config({"algo_spec": str(spec), "agent.minibatch": 16})
    assert config.environment.count == 8
    assert config.agent.unroll == 64
    assert config.agent.minibatch == 16
    assert config.agent.epochs == 2
    assert make_config({"algo_spec": str(spec), "agent": "dqn"}).agent.updates_per_step == 2 / 512
    earlier = tmp_path / "earlier.yaml"
    earlier.write_text("agent: {unroll: 5, minibatch: 8}")
    both = {"config_path": str(earlier), "algo_spec": str(spec)}
    agent = make_config(both | {"agent.minibatch": 16}).agent
    assert agent.unroll == 64
    assert agent.minibatch == 16
    spec.write_text("PLRAM 128\nDDR 4 \nplatform =a_board_1")
    assert read_device_spec(spec) == BOARD


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_algo_spec, "N 8\nT 1,024\nM 1\nK 1", "T is '1,024'"),
        (read_algo_spec, "N 8\nT 1\nM 1", "has no K"),
        (read_algo_spec, "N 8\nN 9", "line 2: N has two values"),
        (read_algo_spec, "platform=x", "no key 'platform'"),
        (read_device_spec, "PLRAM 1", "has no platform and no memory"),
        (read_device_spec, "platform=x\nDDR 0", "has no memory"),
        (read_device_spec, "platform=$(shell reboot)\nDDR 1", "platform's name"),
    ],
)
def test_a_spec_that_cannot_be_read_says_why(tmp_path, read, text, message):
    (tmp_path / "spec.in").write_text(text)
    with pytest.raises(RollcastError, match=message):
        read(tmp_path / "spec.in")
