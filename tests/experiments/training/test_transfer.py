"""Weights are matched by name, whichever layers are frozen."""

import json

import pytest
import torch
from processes import ALONE

from rollcast.experiments import load_policy

NETWORK = """
from torch import nn

class Net(nn.Module):
    def __init__(self, space, freeze="{}"):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        for name in freeze:
            getattr(self, name).requires_grad_(False)

    def forward(self, x):
        return self.b(self.a(x).tanh())
"""
SHORT = "agent.unroll=8", "agent.minibatch=16", "environment.count=2", "training.steps=32"
DQN = "agent=dqn", "agent.warmup_steps=0"


def written(cli, frozen=""):
    (cli.folder / "net.py").write_text(NETWORK.format(frozen))
    return f"agent.network={cli.folder}/net.py:Net"


def tensors_of(run):
    policy = load_policy(run.path)
    return {name: net.state_dict() for name, net in policy.networks.items()}


def as_format_1(run):
    path = run.checkpoint.path
    (path / "checksums.json").unlink()
    document = json.loads((path / "checkpoint.json").read_text()) | {"format": 1}
    del document["layout"]
    (path / "checkpoint.json").write_text(json.dumps(document))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "agent", "is_old"),
    [("''", "a", (), False), ("a", "b", DQN, False), ("a", "''", (), False), ("a", "b", (), True)],
)
def test_init_from_keeps_every_weight_when_other_layers_are_frozen(
    cli, before, after, agent, is_old
):
    words = *SHORT, *agent, written(cli)
    source = cli.train(*words, f"agent.network_kwargs.freeze={before}", "agent.lr=0.1")
    if is_old:
        as_format_1(source)
    still = *words, f"agent.network_kwargs.freeze={after}", "agent.lr=1e-12"
    run = cli.train(*still, f"init_from={source.path}")
    again = cli.train(*still, f"init_from={run.path}")
    for each in (run, again):
        torch.testing.assert_close(tensors_of(each), tensors_of(source))
    state = run.checkpoint.state
    for name in (name for name in state if "target_" in name):
        assert (state[name] == state[name.replace("target_", "")]).all()


@pytest.mark.subprocess
def test_after_an_edit_swaps_the_frozen_layer_init_from_works_and_the_rest_are_refused(cli, shell):
    source = cli.train(*SHORT, written(cli, "a"), "agent.lr=0.1")
    expected = tensors_of(source)
    written(cli, "b")
    for words in (("rollcast", "test"), (*ALONE, "executor=debug", "--resume")):
        assert "b.weight was trained, and is now frozen" in shell.run(*words, source.path, status=1)
    run = shell.train(*SHORT, "executor=debug", "agent.lr=1e-12", f"init_from={source.path}")
    (cli.folder / "edited.py").write_text(NETWORK.format("b"))
    policy = load_policy(run.path, f"agent.network={cli.folder}/edited.py:Net")
    torch.testing.assert_close({k: x.state_dict() for k, x in policy.networks.items()}, expected)
