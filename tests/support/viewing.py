"""Starts a viewer and environments for it to watch, and reads what it serves and records."""

import json
import urllib.request
from contextlib import closing, contextmanager

import av
from processes import until

from rollcast.envserver import RemoteVectorEnv
from rollcast.viewer.dashboard import Dashboard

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


def first_previews(target, count):
    """Watch from this process until `count` environments have a picture."""
    with closing(Dashboard(target, max_envs=count, fps=30)) as dashboard:

        def has_all():
            dashboard.request_pictures()
            dashboard.update()
            return len(dashboard.tiles) == count

        until(has_all)
        return [tile.preview for tile in dashboard.tiles.values()]


def get_json(url, **headers):
    with _WITHOUT_PROXY.open(urllib.request.Request(url, headers=headers), timeout=30) as reply:
        return json.load(reply)


def frames_of(video):
    with av.open(str(video)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
