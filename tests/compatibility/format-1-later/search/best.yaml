environment.count: 2
environment.max_episode_steps: 20
agent.unroll: 16
agent.minibatch: 16
agent.hidden:
- 8
agent.lr: 0.01
training.steps: 128
agent.schedule_steps: 1000
testing.episodes: 4
