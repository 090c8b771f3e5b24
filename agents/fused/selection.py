"""Says which learners run as programs. It loads no kernels, so any process may ask."""

from rollcast.accel.backend import Backend
from rollcast.accel.network import Network


def is_plain(network: Network) -> bool:
    """Return whether a network is only dense heads on vectors, which is what programs can run."""
    has_encoder = any(x.convs or x.layers or x.module for x in network.encoders)
    return not (has_encoder or network.core or any(x.action_features for x in network.heads))


def runs_as_program(backend: Backend, network: Network) -> bool:
    from rollcast.accel.cpu.backend import CpuBackend

    return isinstance(backend, CpuBackend) and is_plain(network)
