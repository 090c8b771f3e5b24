"""Mapping files and PEARL's algorithm files, as sources of settings."""

import pytest
from configs import make_config
from pearl_files import ALGO_SPEC, saved

from rollcast.envserver.local.factory import describe
from rollcast.experiments.config.algo_specs import check_dimensions
from rollcast.experiments.config.mappings import write_mapping
from rollcast.runtime.errors import RollcastError


def test_a_mapping_is_never_written_over(tmp_path):
    file = saved(tmp_path / "mapping.json", "by hand")
    backup = write_mapping(file, {"ranks": 2})
    assert backup.read_text() == "by hand"
    assert write_mapping(file, {"ranks": 2}) is None  # the same mapping needs no backup
    assert len(list(tmp_path.iterdir())) == 2


def test_typed_settings_override_a_mapping(tmp_path):
    untidy = '\ufeff{"learner": " gpu2",\r\n "ds": "CPU", "RM": "cpu"}'
    file = saved(tmp_path / "mapping.json", untidy)
    layout = make_config({"layout.mapping": file, "layout.replay": "opencl"}).layout
    assert layout.learning == "cuda:1"
    assert layout.replay == "opencl"


def test_typed_settings_override_an_algorithm_file(tmp_path):
    file = saved(
        tmp_path / "algo.json", ALGO_SPEC | {"replay_size": 900.0, "hiddenl_sizes": [12.0]}
    )
    config = make_config({"algo_spec": file, "agent.minibatch": 8})
    agent = config.agent
    assert agent.minibatch == 8
    assert agent.name == "dqn"
    assert agent.prioritized is False
    assert agent.hidden == (12,)
    assert agent.buffer_size == 900
    assert agent.fanout == 10
    assert config.environment.count * agent.unroll == 20


@pytest.mark.parametrize(
    ("key", "content", "message"),
    [
        ("layout.mapping", {"DS": "GPU1"}, "host's memory"),
        ("layout.mapping", {"Learner": "FPGA"}, "only acts on an FPGA"),
        ("layout.mapping", {"Lerner": "CPU"}, "Did you mean Learner"),
        ("layout.mapping", '{\n"RM": "CPU",,}', "line 2"),
        ("layout.mapping", {"ranks": 0}, "file.json: ranks is 0"),
        ("layout.mapping", {"format": 2}, "Upgrade"),
        ("algo_spec", ALGO_SPEC | {"batch_size_t": "many"}, "batch_size_t is 'many'"),
        ("algo_spec", ALGO_SPEC | {"in_dim": float("nan")}, "in_dim is nan"),
        ("algo_spec", {"alg": "DQN"}, "has no batch_size_t, batch_size_i, .*hiddenl_sizes. Add"),
    ],
)
def test_a_file_that_cannot_be_run_says_why(tmp_path, key, content, message):
    with pytest.raises(RollcastError, match=message):
        make_config({key: saved(tmp_path / "file.json", content)})


def test_keys_that_set_nothing_are_checked_only_if_they_are_there(tmp_path):
    unused = "in_dim", "out_dim", "replay_depth"
    spec = {key: value for key, value in ALGO_SPEC.items() if key not in unused}
    file = saved(tmp_path / "algo.json", spec)
    cartpole = describe(make_config({"algo_spec": file}).environment.recipe)
    check_dimensions(file, cartpole)
    with pytest.raises(RollcastError, match=r"Make out_dim 2\.$"):
        check_dimensions(saved(tmp_path / "algo.json", spec | {"out_dim": 3}), cartpole)
