"""Small examples of PEARL's files, and a way to save them."""

import csv
import io
import json

LATENCIES = """\
,RP-update,RP-insert,RP-sample,LN,RPLN-RP-update,RPLN-RP-insert,RPLN-RP-sample,RPLN-LN
CPU,1,1,1,9,1,1,2,10
GPU7,3,3,2,4,3,3,3,5
GPU8,1,1,5,6,1,1,5,7
"""
LINKS = """\
"device 1, device 2",latency-ms,bandwidth-GBpms
"CPU,CPU",0.5,4E-09
"CPU,GPU7",2,8e-9
"CPU,GPU8",3,8e-9
"GPU7,GPU7",0,4e-8
"GPU8,GPU8",0,4e-8
"""
ALGO_SPEC = {
    "alg": "DQN",
    "batch_size_t": 24,
    "batch_size_i": 20,
    "replay_prioritized": "False",
    "replay_size": 900,
    "replay_depth": 3,
    "replay_fanout": 10,
    "env": "CartPole-v1",
    "hiddenl_sizes": [12],
    "in_dim": 4,
    "out_dim": 2,
}


def saved(path, content):
    """Write text exactly as it is, or anything else as JSON. Return the path as a string."""
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    path.write_bytes(text.encode())
    return str(path)


def resaved(text, delimiter, decimal="."):
    """Return a table as a spreadsheet saves it, with another delimiter or decimal mark."""
    output = io.StringIO()
    rows = ([cell.replace(".", decimal) for cell in row] for row in csv.reader(io.StringIO(text)))
    csv.writer(output, delimiter=delimiter).writerows(rows)
    return output.getvalue()
