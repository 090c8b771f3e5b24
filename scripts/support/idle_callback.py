"""A callback that is called after every round, and does nothing."""

from rollcast.experiments import Callback


class Idle(Callback):
    def on_round(self, run):
        pass
