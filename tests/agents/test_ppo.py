"""PPO's KL limit and its schedules."""

from rollouts import agent_for, play_and_learn, recipe


def update_once(steps=0, **settings):
    agent = agent_for(recipe("Counter"), unroll=16, minibatch=12, **settings)
    return play_and_learn(agent, recipe("Counter"), steps)[1]


def test_the_kl_limit_stops_a_round_early():
    assert update_once(lr=0.01)["train/n_updates"] == 40
    assert 1 <= update_once(lr=0.01, target_kl=1e-4)["train/n_updates"] < 10


def test_linear_schedules_fall_to_zero():
    linear = {"lr": 0.4, "lr_schedule": "linear", "clip_schedule": "linear", "schedule_steps": 100}
    metrics = update_once(75, **linear)
    assert metrics["train/learning_rate"] == 0.1
    assert metrics["train/clip_range"] == 0.05
    assert update_once(150, **linear)["train/learning_rate"] == 0
