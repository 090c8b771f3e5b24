"""Chooses a job's devices from PEARL's tables, which may describe another machine."""

from typing import Any

from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import choose_device
from rollcast.envserver.local.factory import describe
from rollcast.experiments.composer import fpga_model
from rollcast.experiments.composer.pearl import Traffic, missing_links, rank_pairings, storage_ms
from rollcast.experiments.composer.pearl_tables import read_latencies, read_links
from rollcast.experiments.config.algo_specs import dimensions
from rollcast.experiments.config.mappings import from_pearl_device, why_unsupported
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.resolve import resolve
from rollcast.runtime.errors import RollcastError

# PEARL's defaults.
_DEFAULT_BATCHES = (512, 256)  # to train on, and to insert
_DEFAULT_TREE = (8192, 16)  # leaves, and fanout
_DEFAULT_HIDDEN = (64, 64)


def plan_from_tables(
    settings: Settings,
    latencies: str,
    links: str,
    fpga: str | None,
    batches: tuple[int | None, int | None],
) -> dict[str, Any]:
    """Return the best mapping, and the figures for every alternative.

    `latencies`, `links` and `fpga` name files. `batches` are the sizes to train on and to insert.
    One that is None is taken from the agent if that has replay, or else from PEARL's defaults.
    """
    devices = read_latencies(latencies)
    link_table = read_links(links)
    config = resolve(settings)
    agent = config.agent.model_dump()
    default_batches = _DEFAULT_BATCHES
    tree = _DEFAULT_TREE
    if "buffer_size" in agent:
        default_batches = agent["minibatch"], (config.environment.count or 1) * agent["unroll"]
        tree = agent["buffer_size"], agent["fanout"]
    inputs, outputs = dimensions(describe(config.environment.recipe))
    train_batch = batches[0] or default_batches[0]
    insert_batch = batches[1] or default_batches[1]
    traffic = Traffic(train_batch, insert_batch, inputs, outputs)
    modelled = {}
    if fpga:
        board = fpga_model.read_fpga(fpga)
        widths = [inputs, *(agent.get("hidden") or _DEFAULT_HIDDEN), outputs]
        devices["FPGA"] = fpga_model.model_latencies(board, widths, train_batch, *tree)
        link_table.setdefault(frozenset(["FPGA"]), board.memory)
        modelled = {"modelled_fpga_ms": devices["FPGA"].apart._asdict()}
    pairings = rank_pairings(devices, train_batch)
    best = pairings[0]
    if missing := missing_links(devices, best, link_table):
        rows = " or ".join(f'"{",".join(pair)}"' for pair in missing)
        raise RollcastError(f"{links}: The table of links has no row {rows}. Add what is missing.")
    storage = {device: storage_ms(device, best, link_table, traffic) for device in devices}
    problems = {device: _why_unavailable(device) for device in devices}
    chosen = min(storage, key=storage.__getitem__)
    return {
        "mapping": {"DS": chosen, "RM": best.replay, "Learner": best.learner},
        "samples_per_second": best.samples_per_second,
        "iteration_ms": best.iteration_ms,
        "train_batch": train_batch,
        "insert_batch": insert_batch,
        "cannot_run": problems[best.replay]
        or problems[best.learner]
        or why_unsupported("storage", from_pearl_device(chosen)),
        "storage_ms": storage,
        "placements": [
            p._asdict() | {"cannot_run": problems[p.replay] or problems[p.learner]}
            for p in pairings
        ],
        **modelled,
    }


def _why_unavailable(name: str) -> str:
    """Return why this machine cannot learn on the device that PEARL calls `name`, or ""."""
    device = from_pearl_device(name)
    if problem := why_unsupported("learning", device):
        return problem
    try:
        choose_device(device, False)
    except DeviceError:
        return f"There is no {name} here that Rollcast can use"
    return ""
