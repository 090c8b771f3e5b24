"""Times acting and a training step against batch size, on each backend here and in plain torch.

Arrays start and end on the host, as they do in a run. The CPU has one thread; use an idle machine.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from statistics import median

import numpy as np
import torch
from matplotlib.figure import Figure
from support.runs import table_row
from torch import nn

from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import choose_device, load_backend
from rollcast.accel.network import Conv, Dense, Encoder, Head, Network, initial_parameters
from rollcast.runtime.ownership import claim_process

NATURE = Encoder(
    (4, 84, 84), (Conv(32, 8, 4), Conv(64, 4, 2), Conv(64, 3, 1)), (Dense(512, "relu"),), 1 / 255
)
NETWORKS = {
    "CartPole 4-64-64-2": Network(
        (Encoder((4,)),), (Head((Dense(64, "tanh"), Dense(64, "tanh"), Dense(2))),)
    ),
    "Pong 6400-200-1": Network(
        (Encoder((6400,)),), (Head((Dense(200, "relu", bias=False), Dense(1, bias=False))),)
    ),
    "Nature CNN": Network((NATURE,), (Head((Dense(6),)),)),
}
BATCHES = 1, 8, 64, 256
JOBS = "inference", "training"
Step = Callable[[np.ndarray], object]


def rollcast_step(network: Network, device: str, job: str) -> Step:
    parameters = initial_parameters(network, np.random.default_rng(0))
    backend = load_backend(device, learns=job == "training")
    model = backend.model(network, parameters)
    adam = backend.optimizer("adam", parameters)

    def train(x: np.ndarray) -> None:
        (y,), tape = model.forward([x])
        adam.step(model.backward(tape, [(y - 1) * (2 / y.size)])[0], 1e-5)
        backend.pull(parameters[:1])  # waits for the device

    return train if job == "training" else lambda x: model.infer([x])


def torch_step(network: Network, device: str, job: str) -> Step:
    (encoder,) = network.encoders
    (head,) = network.heads
    layers = []
    channels = encoder.shape[0]
    width = encoder.flat_size
    for conv in encoder.convs:
        layers += [nn.Conv2d(channels, conv.channels, conv.kernel, conv.stride), nn.ReLU(True)]
        channels = conv.channels
    layers.append(nn.Flatten())
    for layer in (*encoder.layers, *head.layers):
        layers.append(nn.Linear(width, layer.units, layer.bias))
        width = layer.units
        layers += {"tanh": [nn.Tanh()], "relu": [nn.ReLU()], "linear": []}[layer.activation]
    # Torch's convolutions are quickest on images that are stored channels last.
    model = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
    adam = torch.optim.Adam(model.parameters(), 1e-5, eps=1e-5, fused=True)

    def forward(x: np.ndarray) -> torch.Tensor:
        inputs = torch.from_numpy(x).to(device)
        if encoder.convs:
            inputs = inputs.to(torch.float32, memory_format=torch.channels_last).div_(255)
        return model(inputs)

    def train(x: np.ndarray) -> float:
        adam.zero_grad()
        loss = (forward(x) - 1).square().mean()
        loss.backward()
        adam.step()
        return loss.item()

    return train if job == "training" else torch.no_grad()(lambda x: forward(x).cpu().numpy())


def implementations() -> Iterator[tuple[str, Callable[..., Step], str]]:
    """Yield a label, a maker of steps and a device, for each way to run a network here."""
    for family in ("cpu", "cuda", "opencl"):
        with suppress(DeviceError):
            device = choose_device(family, heavy=False)
            yield family, rollcast_step, device
            if family != "opencl":
                yield f"plain torch, {family}", torch_step, device


def median_milliseconds(step: Step, network: Network, batch: int) -> float:
    """Time one step. Images are noise, so the CPU backend finds no repeated windows to skip."""
    (encoder,) = network.encoders
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(batch, *encoder.shape), dtype=np.uint8)
    x = x if encoder.convs else x / np.float32(256)
    for _ in range(2):  # warm up
        step(x)
    timestamps = [time.perf_counter()]
    while len(timestamps) < 4 or timestamps[-1] - timestamps[0] < 0.3:
        step(x)
        timestamps.append(time.perf_counter())
    return 1000 * median(np.diff(timestamps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="backends.png")
    out = parser.parse_args().plot
    claim_process()
    torch.set_num_threads(1)
    figure = Figure(figsize=(12, 6.4), dpi=90, layout="constrained")
    table_row("Milliseconds", "On", *(f"Batch {batch}" for batch in BATCHES))
    table_row("---", "---", *["--:"] * len(BATCHES))
    for job, row in zip(JOBS, figure.subplots(len(JOBS), len(NETWORKS)), strict=True):
        for (name, network), axes in zip(NETWORKS.items(), row, strict=True):
            for colour, (label, make, device) in enumerate(implementations()):
                with suppress(DeviceError):  # OpenCL does not train convolutions
                    step = make(network, device, job)
                    times = [median_milliseconds(step, network, batch) for batch in BATCHES]
                    table_row(f"{name}, {job}", label, *(f"{ms:.3g}" for ms in times))
                    axes.loglog(
                        BATCHES,
                        times,
                        "o-" if make is rollcast_step else "s--",
                        color=f"C{colour}",
                        label=label,
                    )
            axes.set(title=f"{name}, {job}", xlabel="Batch", ylabel="Milliseconds")
            axes.set_xticks(BATCHES, map(str, BATCHES))
            axes.tick_params(axis="x", which="minor", bottom=False)
            axes.grid(alpha=0.25)
    figure.axes[0].legend()
    figure.savefig(out)


if __name__ == "__main__":
    main()
