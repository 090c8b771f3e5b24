"""PPO's KL limit."""

from rollouts import agent_for, play_and_learn, recipe


def update_once(steps=0, **settings):
    agent = agent_for(recipe("Counter"), unroll=16, minibatch=12, **settings)
    return play_and_learn(agent, recipe("Counter"), steps)[1]


def test_the_kl_limit_stops_a_round_early():
    assert update_once(lr=0.01)["train/n_updates"] == 40
    assert 1 <= update_once(lr=0.01, target_kl=1e-4)["train/n_updates"] < 10
