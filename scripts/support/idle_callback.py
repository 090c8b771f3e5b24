"""A callback that is called for every round and episode, and does nothing."""

from rollcast.experiments import Callback


class Idle(Callback):
    def on_round(self, run):
        pass

    def on_episode(self, run, episode):
        pass
