"""Chooses a job's layout: by measuring this machine, or from PEARL's tables of another."""

import json
from typing import Any

from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import choose_device
from rollcast.deploy.composer import fpga_model
from rollcast.deploy.composer.mappings import KEYS, device_named, why_not
from rollcast.deploy.composer.pearl import Traffic, rank_pairings, storage_ms
from rollcast.deploy.composer.tables import read_latencies, read_links
from rollcast.envserver.making import describe
from rollcast.experiments.algo_specs import dimensions
from rollcast.experiments.expanding import expand
from rollcast.experiments.overrides import Settings
from rollcast.experiments.presets import compose
from rollcast.runtime.children import Child, stop_children
from rollcast.runtime.errors import RollcastError

_PEARLS_BATCHES, _PEARLS_TREE, _PEARLS_HIDDEN = (512, 256), (8192, 16), (64, 64)


def measure(settings: Settings, launched: int | None = None) -> dict[str, Any]:
    """In a process of its own, so that the simulator and the devices stay out of this one."""
    if settings.get("layout.bitstream"):
        raise RollcastError("A bitstream settles where a run acts. Set its layout by hand.")
    plain = expand(settings) | {"executor.type": "local", "num_replicas": 1, "executor": "local"}
    spec = {"settings": json.loads(json.dumps(plain, default=str)), "launched": launched}
    child = Child("Measuring", "rollcast.experiments.surveying", spec)
    try:
        result = child.report(None) or {}
    finally:
        stop_children([child])
    if problem := (best := result["placements"][0])["cannot_run"]:
        raise RollcastError(f"No layout can run this job: {problem}. Leave more to be chosen.")
    return {
        "mapping": {key: best[key] for key in KEYS},
        "steps_per_second": best["steps_per_second"],
        **result,
    }


def with_auto_mapping(settings: Settings, launched: int | None = None) -> Settings:
    print("Timing this job's parts, to choose its layout.", flush=True)
    result = measure(settings, launched)
    chosen = {
        f"layout.{key}": value for key, value in result["mapping"].items() if key != "storage"
    }
    words = " ".join(f"{key}={value}" for key, value in chosen.items())
    print(f"Chose {words}, for about {result['steps_per_second']:,.0f} steps/s.", flush=True)
    return settings | chosen | {"layout.mapping": None}


def plan_from_tables(
    settings: Settings,
    latencies: str,
    links: str,
    fpga: str | None,
    batches: tuple[int | None, int | None],
) -> dict[str, Any]:
    """Sizes that are not given are a replay agent's, or else PEARL's defaults."""
    devices, hops, config = read_latencies(latencies), read_links(links), compose(settings)
    agent, usual, tree = config.agent.model_dump(), _PEARLS_BATCHES, _PEARLS_TREE
    if "buffer_size" in agent:
        usual = agent["minibatch"], (config.environment.count or 1) * agent["unroll"]
        tree = agent["buffer_size"], agent["fanout"]
    inputs, outputs = dimensions(describe(config.environment.recipe))
    traffic = Traffic(batches[0] or usual[0], batches[1] or usual[1], inputs, outputs)
    modelled = {}
    if fpga:
        board, widths = (
            fpga_model.read_fpga(fpga),
            [inputs, *(agent.get("hidden") or _PEARLS_HIDDEN), outputs],
        )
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
        or why_not("storage", device_named(chosen)),
        "storage_ms": storage,
        "placements": [
            p._asdict() | {"cannot_run": absent[p.replay] or absent[p.learner]} for p in pairings
        ],
        **modelled,
    }


def _why_not_here(name: str) -> str:
    if problem := why_not("learning", device := device_named(name)):
        return problem
    try:
        choose_device(device, False)
    except DeviceError:
        return f"There is no {name} here"
    return ""
