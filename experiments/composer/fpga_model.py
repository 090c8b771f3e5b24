"""PEARL's model of replay and a learner on an FPGA. Its times are calculated, not measured."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from rollcast.accel.tree_shape import tree_shape
from rollcast.experiments.composer.pearl_tables import DeviceLink, Latencies, OperationTimes
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.user_files import read_object, require

_KEYS = ["num_DSPs", "num_DSPs_per_MultAdd", "freq", "DDR_bandwdith", "DDR_latency"]
_REPLAY_BATCH = 128
_BYTES_PER_SAMPLE = 24


class Fpga(NamedTuple):
    """The figures in `fpga_spec.json`."""

    dsps: float
    dsps_per_product: float
    hz: float
    ddr_gb_per_s: float
    ddr_ns: float

    @property
    def memory(self) -> DeviceLink:
        return DeviceLink(self.ddr_ns / 1e6, self.ddr_gb_per_s / 1000)


def read_fpga(file: str) -> Fpga:
    spec = read_object(file, [*_KEYS, "DDR_bandwidth"])
    if "DDR_bandwidth" in spec:  # accept the right spelling as well as PEARL's
        spec["DDR_bandwdith"] = spec["DDR_bandwidth"]
    require(file, spec, _KEYS, optional=["DDR_bandwidth"])
    for key in _KEYS:
        value = spec[key]
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise RollcastError(f"{file}: {key} is {value!r:.40}. Write a number above 0.")
    return Fpga(*(spec[key] for key in _KEYS))


def model_latencies(
    fpga: Fpga, widths: Sequence[int], batch: int, slots: int, fanout: int
) -> Latencies:
    """Return the modelled times of replay's operations and of an update on the FPGA.

    `widths` are the layers' sizes from input to output. The tree has `slots` leaves.
    """
    depth = tree_shape(slots, fanout)[1]
    cycle_ms = 1000 / fpga.hz
    memory_ms = _BYTES_PER_SAMPLE * _REPLAY_BATCH / (fpga.ddr_gb_per_s * 1e6)
    write = 2 * depth * cycle_ms + memory_ms
    sample = 2 * fanout * (_REPLAY_BATCH + depth) * cycle_ms + memory_ms
    multipliers = (fpga.dsps - 2 * depth) / fpga.dsps_per_product
    times = OperationTimes(
        write, write, sample, learner_cycles(widths, batch, multipliers) * cycle_ms
    )
    return Latencies(times, times)


def learner_cycles(widths: Sequence[int], batch: int, multipliers: float) -> float:
    """Return the clock cycles for one update, with the multipliers shared among the layers.

    A layer has a forward stage, one for its weights' gradient and, unless it is the first layer,
    a backward stage.
    """
    layers = list(pairwise(widths))
    products = sum(inputs * units * (3 if n else 2) for n, (inputs, units) in enumerate(layers))
    cycles = float(batch)
    for number, (inputs, units) in enumerate(layers):
        share = math.floor(multipliers * inputs * units / products)
        # The largest power of two that is below its share, and at least 1.
        lanes = 1 << max(0, max(0, share - 1).bit_length() - 1)
        work = batch * inputs * units
        cycles += work / min(lanes, units)
        if number:  # the backward pass, whose lanes cannot outnumber the inputs
            cycles += work / min(lanes, inputs)
    return cycles
