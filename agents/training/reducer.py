"""Averages tensors across ranks: through NCCL if each rank has a GPU, and otherwise through MPI."""

import os
import socket
import tempfile
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.accel.graph.recorder import call_on_host
from rollcast.accel.pytorch.device import TorchDevice
from rollcast.agents.common.interface import Collective

_TEXT_BYTES = 320
_TIMEOUT = timedelta(days=1)
"""The longest wait for a slow rank. MPI's launcher is what ends a run that loses a rank."""


class Reducer:
    """Averages tensors across ranks. Every rank must make one at the same point."""

    def __init__(
        self, collective: Collective, device: TorchDevice, stop_capturing: Callable[..., None]
    ) -> None:
        self._collective = collective
        self._device = device
        self._group: Any = None
        names = _gather_text(collective, device.identity())
        self.all_on_host = bool(collective.gather(np.array([device.is_host])).all())
        self.ranks_on_device = names.count(names[collective.rank])
        """How many ranks, this one included, use this rank's GPU."""
        if collective.size == 1:
            return
        if all(names) and len(set(names)) == len(names):
            store = _open_store(collective)
            self._group = device.process_group(store, collective.rank, collective.size, _TIMEOUT)
            weakref.finalize(self, _release, stop_capturing, self._group)
        elif not self.all_on_host:
            stop_capturing("ranks that have no GPU of their own reduce through the host")

    @property
    def uses_nccl(self) -> bool:
        return self._group is not None

    def average(self, tensor: Tensor) -> Tensor:
        """Return the mean of every rank's tensor. The argument may be overwritten."""
        if self._collective.size == 1:
            return tensor
        if self._group:
            self._group.allreduce([tensor]).wait()
            return tensor.div_(self._collective.size)
        if self._device.is_host:
            call_on_host(self._collective.average, tensor)
            return tensor
        array = self._device.download(tensor)
        self._collective.average(array.reshape(-1))
        return self._device.upload(array)

    def copy_from_rank_zero(self, tensor: Tensor) -> None:
        if self._collective.size > 1 and tensor.numel():
            array = np.array(self._device.download(tensor), order="C")
            self._collective.broadcast(array.reshape(-1).view(np.uint8))
            tensor.copy_(self._device.upload(array))


def _release(stop_capturing: Callable[..., None], group: Any) -> None:
    """Drop the graphs while `group` lives, since NCCL waits for those that captured it."""
    stop_capturing()


def _open_store(collective: Collective) -> Any:
    """Return the store in which NCCL's ranks find each other. Rank 0 makes it."""
    distributed: Any = torch.distributed
    hosts = _gather_text(collective, socket.gethostname())
    is_first = collective.rank == 0
    if len(set(hosts)) == 1:
        # Nothing then listens beyond loopback, and only this user can read NCCL's secret id.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        path = ""
        if is_first:
            descriptor, path = tempfile.mkstemp(prefix="rollcast-nccl-")
            os.close(descriptor)
        # The last rank to let go of it deletes the file.
        return distributed.FileStore(_gather_text(collective, path)[0], collective.size)
    listener = socket.create_server(("", 0)) if is_first else None
    port = np.array([listener.getsockname()[1] if listener else 0], np.int64)
    collective.broadcast(port)
    listening = listener.detach() if listener else None
    return distributed.TCPStore(
        hosts[0], int(port[0]), collective.size, is_first, master_listen_fd=listening
    )


def _gather_text(collective: Collective, text: str) -> list[str]:
    padded = np.frombuffer(text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0"), np.uint8)
    return [row.tobytes().rstrip(b"\0").decode() for row in collective.gather(padded)]
