"""Planning from PEARL's tables: reading them, its method, and its model of an FPGA."""

import json

import pytest
from pearl_files import LATENCIES, LINKS, resaved, saved

from rollcast.experiments.composer import fpga_model
from rollcast.experiments.composer.pearl import Traffic, rank_pairings, storage_ms
from rollcast.experiments.composer.pearl_tables import read_latencies, read_links
from rollcast.experiments.composer.table_planner import plan_from_tables
from rollcast.runtime.errors import RollcastError

FPGA = {
    "num_DSPs": 4510,
    "num_DSPs_per_MultAdd": 1,
    "freq": 250e6,
    "DDR_bandwdith": 77,
    "DDR_latency": 16,
}


@pytest.fixture
def latencies(tmp_path):
    return saved(tmp_path / "PT.csv", LATENCIES)


@pytest.fixture
def links(tmp_path):
    return saved(tmp_path / "BW.csv", LINKS)


def test_replay_and_the_learner_are_placed_first_and_then_the_storage(latencies, links):
    best, second, *_ = rank_pairings(read_latencies(latencies), train_batch=10)
    assert best == ("CPU", "GPU7", 1 + max(1 + 1, 4), 10 / 0.005)
    assert second[:3] == ("CPU", "GPU8", 7)

    traffic = Traffic(train_batch=10, insert_batch=2, observation=1, actions=2)
    # The learner gets 10 x 7 numbers, the actors 2 x 6 and replay 10. The bus takes 2 a ms.
    on_cpu = storage_ms("CPU", best, read_links(links), traffic)
    assert on_cpu == pytest.approx(2 + 35 + 0.5 + 12 + 0.5 + 10)
    on_other_gpu = storage_ms("GPU8", best, read_links(links), traffic)
    assert on_other_gpu == pytest.approx(3 + 35 + 2 + 35 + 3 + 6 + 3 + 5)


@pytest.mark.parametrize(
    "untidy",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.lower().replace("\n", "  \n\n"),
        lambda text: text.replace("\n", ",,\r"),
        lambda text: resaved(text, ";"),
        lambda text: resaved(text, "\t"),
        lambda text: resaved(text, ";", decimal=","),
        lambda text: resaved(text, ",", decimal=","),
        lambda text: "sep=;\nMy table, from May\n" + resaved(text, ";"),
        lambda text: text + "Total,1,1" + (",1" * 6 if "LN" in text else ""),
    ],
    ids=[
        "Windows",
        "lower case",
        "padded",
        ";",
        "tabs",
        "; and 0,5",
        "quoted 0,5",
        "title",
        "total",
    ],
)
def test_tables_read_the_same_however_they_were_saved(tmp_path, latencies, links, untidy):
    file = tmp_path / "untidy.csv"
    assert read_latencies(saved(file, untidy(LATENCIES))) == read_latencies(latencies)
    assert read_links(saved(file, untidy(LINKS))) == read_links(links)


def test_columns_may_be_in_any_order(tmp_path, latencies):
    backwards = "\n".join(",".join(line.split(",")[::-1]) for line in LATENCIES.splitlines())
    assert read_latencies(saved(tmp_path / "backwards.csv", backwards)) == read_latencies(latencies)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3,3,2,4", "3,x,2,4", "pt, line 3: RP-insert is 'x'"),
        (",RP-update", "GPU9,1,1,1,1,1,1,1,1\n,RP-update", "pt, line 1: this row is above"),
        ("GPU8,1", "GPU7,1", "pt, line 4: each row needs a device name"),
        (",RP-sample,LN,", ",a,b,", "pt, line 1: there is no column 'RP-sample', 'LN'"),
        (",RPLN-LN", ",RPLN-LN,ln", "pt, line 1: there is more than one column 'LN'"),
        ("0.5,4E", "0,5,4E", "bw, line 2: it has more cells"),
        ('"CPU,GPU8",3,8e-9\n', "", 'bw: The table of links has no row "CPU,GPU8"'),
        ('"CPU,GPU', '"CPU,TPU', 'no row "CPU,GPU7" or "CPU,GPU8"'),
    ],
)
def test_a_fault_in_a_table_is_named(tmp_path, old, new, message):
    latencies = saved(tmp_path / "pt", LATENCIES.replace(old, new))
    links = saved(tmp_path / "bw", LINKS.replace(old, new))
    with pytest.raises(RollcastError, match=message):
        plan_from_tables({}, latencies, links, fpga=None, batches=(None, None))


def test_a_decimal_comma_does_not_shift_a_row_into_an_unnamed_column(tmp_path):
    file = saved(tmp_path / "pt", "Device" + LATENCIES.replace("CPU,1,", "CPU,0,5,"))
    with pytest.raises(RollcastError, match="line 2: it has more cells"):
        read_latencies(file)


def test_every_key_that_an_fpga_file_lacks_is_named(tmp_path):
    file = saved(tmp_path / "fpga.json", {"num_DSPs": 1, "frequ": 1, "DDR_bandwidth": 1})
    message = "no num_DSPs_per_MultAdd, freq, DDR_latency. Add them, or respell frequ.$"
    with pytest.raises(RollcastError, match=message):
        fpga_model.read_fpga(file)


def test_the_fpga_model_gives_its_published_figures(tmp_path):
    board = fpga_model.read_fpga(saved(tmp_path / "fpga.json", FPGA))
    times = fpga_model.model_latencies(board, [4, 64, 64, 2], batch=32, slots=8192, fanout=16)
    assert times.apart == pytest.approx((7.1896e-5, 7.1896e-5, 0.0169359, 6432 / 250e3), rel=1e-5)


def test_planning_writes_pearls_mapping_and_marks_what_is_not_here(cli, latencies, links):
    tables = "--latencies", latencies, "--links", links
    result = json.loads(cli.run("rollcast", "compose", *tables, "--train-batch=10", "--json"))
    assert result["samples_per_second"] == 2000
    assert "no GPU7" in result["cannot_run"]
    mapping = json.loads((cli.folder / "mapping.json").read_text())
    assert mapping["RM"] == "CPU"
    assert mapping["Learner"] == "GPU7"
