"""Choosing a layout, by measuring or from tables, and running the choice."""

import json

import pytest
from configs import make_config

from rollcast.experiments.composer import fpga_model
from rollcast.experiments.composer.forecast import Cost, Shape, Stepping, best_first, round_seconds
from rollcast.experiments.composer.pearl import Traffic, rank_pairings, storage_ms
from rollcast.experiments.composer.pearl_tables import read_latencies, read_links
from rollcast.experiments.composer.table_planner import plan_from_tables
from rollcast.experiments.config.mappings import write_mapping
from rollcast.runtime.errors import RollcastError

LATENCIES = """\
,RP-update,RP-insert,RP-sample,LN,RPLN-RP-update,RPLN-RP-insert,RPLN-RP-sample,RPLN-LN
CPU,1,1,1,9,1,1,2,10
GPU7,3,3,2,4,3,3,3,5
GPU8,1,1,5,6,1,1,5,7
"""
LINKS = """"device 1, device 2",latency-ms,bandwidth-GBpms
"CPU,CPU",0.5,4E-09
"CPU,GPU7",2,8e-9
"CPU,GPU8",3,8e-9
"GPU7,GPU7",0,4e-8
"GPU8,GPU8",0,4e-8
"""
ALGORITHM = {
    "alg": "DQN", "batch_size_t": 24, "batch_size_i": 20, "replay_prioritized": "False",
    "replay_size": 900, "replay_depth": 3, "replay_fanout": 10, "env": "CartPole-v1",
    "hiddenl_sizes": [12], "in_dim": 4, "out_dim": 2,
}  # fmt: skip
FPGA = {
    "num_DSPs": 4510,
    "num_DSPs_per_MultAdd": 1,
    "freq": 250e6,
    "DDR_bandwdith": 77,
    "DDR_latency": 16,
}


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        (tmp_path / name).write_bytes(text.encode())
        return str(tmp_path / name)

    return save


def test_pearls_two_steps(saved):
    best, second, *_ = rank_pairings(read_latencies(saved("pt", LATENCIES)), 10)
    assert best == ("CPU", "GPU7", 1 + max(1 + 1, 4), 10 / 0.005) and second[:3] == (
        "CPU",
        "GPU8",
        7,
    )
    links = read_links(saved("bw", LINKS))
    traffic = Traffic(10, 2, observation=1, actions=2)
    # The learner gets 10 x 7 numbers, the actors 2 x 6 and replay 10. The bus takes 2 a ms.
    assert storage_ms("CPU", best, links, traffic) == pytest.approx(2 + 35 + 0.5 + 12 + 0.5 + 10)
    assert storage_ms("GPU8", best, links, traffic) == pytest.approx(
        3 + 35 + 2 + 35 + 3 + 6 + 3 + 5
    )


@pytest.mark.parametrize(
    "untidy",
    [
        lambda t: "\ufeff" + t.replace("\n", "\r\n"),
        lambda t: "\n" + t.lower().replace("\n", "  \n\n"),
        lambda t: t.replace("\n", ",,\r"),
    ],
)
def test_tables_read_the_same_however_they_were_saved(saved, untidy):
    assert read_latencies(saved("a", untidy(LATENCIES))) == read_latencies(saved("b", LATENCIES))
    assert read_links(saved("a", untidy(LINKS))) == read_links(saved("b", LINKS))


def test_columns_may_be_in_any_order(saved):
    backwards = "\n".join(",".join(line.split(",")[::-1]) for line in LATENCIES.splitlines())
    assert read_latencies(saved("a", backwards)) == read_latencies(saved("b", LATENCIES))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("3,3,2,4", "3,x,2,4", "pt, line 3: RP-insert is 'x'"),
        (",RP-update", "My table\n,RP-update", "pt, line 1: there must be one column 'RP-update'"),
        ("GPU8,1", "GPU7,1", "pt, line 4: each row needs a device name"),
        (",LN,", ",Learn,", "pt, line 1: there must be one column 'LN'"),
        ("0.5,4E", "0,5,4E", "bw, line 2: it has more cells"),
        ('"CPU,GPU8",3,8e-9\n', "", 'bw: The table of links has no row "CPU,GPU8"'),
    ],
)
def test_a_fault_in_a_table_is_named(saved, old, new, words):
    files = saved("pt", LATENCIES.replace(old, new)), saved("bw", LINKS.replace(old, new))
    with pytest.raises(RollcastError, match=words):
        plan_from_tables({}, *files, None, (None, None))


def test_the_fpga_model_gives_its_published_figures(saved):
    board = fpga_model.read_fpga(saved("fpga.json", FPGA))
    times = fpga_model.model(board, [4, 64, 64, 2], 32, 8192, 16).apart
    assert times == pytest.approx((7.1896e-5, 7.1896e-5, 0.0169359, 6432 / 250e3), rel=1e-5)


def test_planning_writes_pearls_mapping_and_marks_what_is_not_here(shell, saved):
    tables = "--latencies", saved("pt", LATENCIES), "--links", saved("bw", LINKS)
    result = json.loads(shell.run("rollcast", "compose", *tables, "--train-batch=10", "--json"))
    assert result["samples_per_second"] == 2000 and "no GPU7" in result["cannot_run"]
    written = json.loads((shell.folder / "mapping.json").read_text())
    assert (written["RM"], written["Learner"]) == ("CPU", "GPU7")


def test_a_mapping_is_never_written_over(saved, tmp_path):
    file = saved("m.json", "by hand")
    assert write_mapping(file, {"ranks": 2}).read_text() == "by hand"
    assert write_mapping(file, {"ranks": 2}) is None and len(list(tmp_path.iterdir())) == 2


def test_a_mapping_and_an_algorithm_go_under_what_is_typed(saved):
    pearls = saved("m.json", '\ufeff{"learner": " gpu2",\r\n "ds": "CPU", "RM": "cpu"}')
    layout = make_config({"layout.mapping": pearls, "layout.replay": "opencl"}).layout
    assert (layout.learning, layout.replay) == ("cuda:1", "opencl")
    config = make_config(
        {"algo_spec": saved("a.json", ALGORITHM | {"replay_size": 900.0}), "agent.minibatch": 8}
    )
    agent = config.agent
    assert (agent.name, agent.prioritized, agent.minibatch, agent.hidden) == (
        "dqn",
        False,
        8,
        (12,),
    )
    assert (config.environment.count * agent.unroll, agent.buffer_size, agent.fanout) == (
        20,
        900,
        10,
    )


@pytest.mark.parametrize(
    ("key", "content", "words"),
    [
        ("layout.mapping", {"DS": "GPU1"}, "host's memory"),
        ("layout.mapping", {"Learner": "FPGA"}, "only acts on an FPGA"),
        ("layout.mapping", {"Lerner": "CPU"}, "Did you mean Learner"),
        ("layout.mapping", '{\n"RM": "CPU",,}', "line 2"),
        ("layout.mapping", {"ranks": 0}, "file.json: ranks is 0"),
        ("layout.mapping", {"format": 2}, "Upgrade"),
        ("algo_spec", ALGORITHM | {"batch_size_t": "many"}, "batch_size_t is 'many'"),
        ("algo_spec", ALGORITHM | {"in_dim": float("nan")}, "in_dim is nan"),
        ("algo_spec", {"alg": "DQN"}, "has no batch_size_t"),
    ],
)
def test_a_file_that_cannot_be_run_says_why(saved, key, content, words):
    with pytest.raises(RollcastError, match=words):
        make_config({key: saved("file.json", content)})


def test_the_forecast_takes_the_slowest_stage_or_all_the_cores():
    waits = Stepping(Cost(1, 0), 0, 1)
    shape = Shape(2, 1, 4, 1, 2, 10, overlapped=True)
    assert round_seconds(shape, waits, Cost(0, 0)) == pytest.approx(20)  # two groups a worker
    assert round_seconds(shape._replace(overlapped=False), waits, Cost(5, 5)) == 25
    assert round_seconds(shape, Stepping(Cost(1, 1), 0, 1), Cost(10, 20)) == (40 + 20) / 2
    row = dict.fromkeys(["inference", "learning", "replay"], "cpu") | {
        "actors": 1,
        "cannot_run": "",
    }
    rows = [
        row | {"ranks": 4, "steps_per_second": 999, "cannot_run": "no"},
        row | {"ranks": 2, "steps_per_second": 101},
        row | {"ranks": 1, "steps_per_second": 100},
        row | {"ranks": 3, "steps_per_second": 50},
    ]
    assert [placement["ranks"] for placement in best_first(rows)] == [1, 2, 3, 4]


def test_what_is_measured_here_can_be_trained_with_and_changes_no_hyperparameter(shell, saved):
    job = (
        f"algo_spec={saved('a.json', ALGORITHM | {'replay_prioritized': 'True'})}",
        "layout.inference=cpu",
        "layout.replay=cpu",
    )
    result = json.loads(shell.run("rollcast", "compose", *job, "--json", "--out=m.json"))
    timed = {row["primitive"] for row in result["primitives"]}
    assert timed >= {
        "env step",
        "wire",
        "inference",
        "learner",
        "replay insert",
        "replay sample",
        "replay update",
    }
    assert not result["placements"][0]["cannot_run"] and result["links"][0]["gb_per_s"] > 0
    assert any("host's memory" in placement["cannot_run"] for placement in result["placements"])
    run = shell.train(*job, "layout.mapping=m.json", "training.steps=1100")
    assert run.summary["ranks"] == result["mapping"]["ranks"] and "minibatch 24" in run.output


def test_auto_composes_and_then_trains(shell):
    fixed = "layout.ranks=1", "layout.learning=cpu", "layout.inference=cpu"
    run = shell.train("layout.mapping=auto", *fixed, "training.steps=256")
    assert "Chose layout.inference=cpu" in run.output and run.summary["steps"] == 256
