"""Starts a viewer and environments for it to watch, and reads what it serves and records."""

import json
import urllib.request
from contextlib import closing, contextmanager

import av

from rollcast.envserver import RemoteVectorEnv

_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def start_viewer(shell, *arguments):
    viewer = shell.start("viewer", *arguments)
    viewer.url = viewer.wait_for(r"(?s)Watch at (\S+).*ssh")[1]
    return viewer


@contextmanager
def client_of(server):
    """Open a server's environments, as a run would. Until then it has nothing to show."""
    with closing(RemoteVectorEnv(server.address)) as envs:
        envs.reset(seed=0)
        envs.step(envs.action_space.sample())
        yield envs


def get_json(url, **headers):
    with _WITHOUT_PROXY.open(urllib.request.Request(url, headers=headers), timeout=30) as reply:
        return json.load(reply)


def frames_of(video):
    with av.open(str(video)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
