"""Reading a profile summary that Xilinx's XRT wrote."""

import pytest
from pearl_files import resaved

from rollcast.accel.fpga.xrt import read_summary
from rollcast.runtime.errors import RollcastError

SUMMARY = """Profile Summary
Flow mode: System Run

Top Kernel Execution
Kernel,Duration (ms),
top,9,

Kernel Execution
Kernel,Average Time (ms),Number Of Enqueues,Total Time (ms),
top,0.5,4,2,
other,1.5,2,3,

Data Transfer: Host to Global Memory
Context: Number of Devices,Transfer Type,Number Of Buffer Transfers,Transfer Rate (MB/s),\
Average Bandwidth Utilization (%),Average Buffer Size (KB),Total Time (ms),Average Time (ms),
context0:1,READ,4,N/A,N/A,0.1,N/A,N/A,
context0:1,WRITE,4,2.5,0.01,0.3,0.8,0.2,
TITLE:A newer table
ENTRY:1,2,

Data Transfer: Kernels to Global Memory
"""


def read_text_as_summary(folder, text):
    file = folder / "summary.csv"
    file.write_bytes(text.encode())
    return read_summary(str(file))


@pytest.mark.parametrize(
    "text",
    [
        SUMMARY,
        "\ufeff" + SUMMARY.replace("\n", " \r\n\r\n"),
        SUMMARY.replace("Time", "TIME").replace(",\n", "\n"),
        SUMMARY.replace("\n", ",,,\r"),
        resaved(SUMMARY, ";", decimal=","),
        resaved(SUMMARY, "\t"),
    ],
    ids=[
        "as written",
        "Windows",
        "capitals",
        "padded with CR",
        "; and 0,5",
        "tabs",
    ],
)
def test_a_summary_is_read_by_its_names_however_it_was_saved(tmp_path, text):
    summary = read_text_as_summary(tmp_path, text)
    kernels = [(row["kernel"], row["average_ms"]) for row in summary["kernels"]]
    assert kernels == [("top", 0.5), ("other", 1.5)]
    pcie = {row["direction"]: (row["average_kb"], row["average_ms"]) for row in summary["pcie"]}
    assert pcie == {"host to device": (0.3, 0.2), "device to host": (0.1, None)}
    assert summary["ddr"] == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.5,", "fast,", "line 10: Average Time"),
        ("Enqueues,Total", "Calls,All", "line 9: there is no column 'Number Of Enqueues', 'Total"),
        ("0.5,", "0,5,", "line 10: it has more cells"),
    ],
)
def test_a_damaged_summary_says_what_is_wrong(tmp_path, old, new, message):
    with pytest.raises(RollcastError, match=message):
        read_text_as_summary(tmp_path, SUMMARY.replace(old, new))


def test_some_other_table_is_not_taken_for_an_empty_summary(tmp_path):
    with pytest.raises(RollcastError, match="no table"):
        read_text_as_summary(tmp_path, "a,b\n1,2")


def test_a_newer_xrts_name_for_the_share_of_peak_bandwidth_is_known(tmp_path):
    share = "Bandwidth Utilization With Respect To {} Port Configuration (%)"
    header = (
        "Compute Unit/Port Name,Memory Resources,Transfer Type,Number Of Transfers,"
        f"Transfer Rate (MB/s),{share.format('Current')},{share.format('Ideal')},"
        "Average Size (KB),Average Latency (ns),"
    )
    text = f"{SUMMARY}{header}\ntop_1/In,DDR[0],READ,4,600,50,3.125,0.3,200,\n"
    (row,) = read_text_as_summary(tmp_path, text)["ddr"]
    assert row["percent_of_peak"] == 3.125
