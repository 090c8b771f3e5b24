"""Chooses a job's devices from PEARL's tables of a machine that need not be here."""

from typing import Any

from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import choose_device
from rollcast.envserver.local.factory import describe
from rollcast.experiments.composer import fpga_model
from rollcast.experiments.composer.pearl import Traffic, rank_pairings, storage_ms
from rollcast.experiments.composer.pearl_tables import read_latencies, read_links
from rollcast.experiments.config.algo_specs import dimensions
from rollcast.experiments.config.mappings import from_pearl_device, why_unsupported
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.resolve import resolve
from rollcast.runtime.errors import RollcastError

_PEARLS_BATCHES = (512, 256)
_PEARLS_TREE = (8192, 16)
_PEARLS_HIDDEN = (64, 64)


def plan_from_tables(
    settings: Settings,
    latencies: str,
    links: str,
    fpga: str | None,
    batches: tuple[int | None, int | None],
) -> dict[str, Any]:
    """Sizes that are not given are a replay agent's, or else PEARL's defaults."""
    devices = read_latencies(latencies)
    hops = read_links(links)
    config = resolve(settings)
    agent = config.agent.model_dump()
    usual = _PEARLS_BATCHES
    tree = _PEARLS_TREE
    if "buffer_size" in agent:
        usual = agent["minibatch"], (config.environment.count or 1) * agent["unroll"]
        tree = agent["buffer_size"], agent["fanout"]
    inputs, outputs = dimensions(describe(config.environment.recipe))
    traffic = Traffic(batches[0] or usual[0], batches[1] or usual[1], inputs, outputs)
    modelled = {}
    if fpga:
        board = fpga_model.read_fpga(fpga)
        widths = [inputs, *(agent.get("hidden") or _PEARLS_HIDDEN), outputs]
        devices["FPGA"] = fpga_model.model(board, widths, traffic.train_batch, *tree)
        hops.setdefault(frozenset(["FPGA"]), board.memory)
        modelled = {"modelled_fpga_ms": devices["FPGA"].apart._asdict()}
    best, *_ = pairings = rank_pairings(devices, traffic.train_batch)
    try:
        storage = {device: storage_ms(device, best, hops, traffic) for device in devices}
    except RollcastError as gap:
        raise RollcastError(f"{links}: {gap}") from None
    absent = {device: _why_not_here(device) for device in devices}
    chosen = min(storage, key=storage.__getitem__)
    return {
        "mapping": {"DS": chosen, "RM": best.replay, "Learner": best.learner},
        "samples_per_second": best.samples_per_second,
        "iteration_ms": best.iteration_ms,
        "train_batch": traffic.train_batch,
        "insert_batch": traffic.insert_batch,
        "cannot_run": absent[best.replay]
        or absent[best.learner]
        or why_unsupported("storage", from_pearl_device(chosen)),
        "storage_ms": storage,
        "placements": [
            p._asdict() | {"cannot_run": absent[p.replay] or absent[p.learner]} for p in pairings
        ],
        **modelled,
    }


def _why_not_here(name: str) -> str:
    if problem := why_unsupported("learning", device := from_pearl_device(name)):
        return problem
    try:
        choose_device(device, False)
    except DeviceError:
        return f"There is no {name} here"
    return ""
