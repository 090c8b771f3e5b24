family: ["MinAtar/*"]
common:
  # Some games never end for a good player. Gymnax's have this limit too.
  environment: {id: MinAtar/Breakout-v1, max_episode_steps: 1000, count: 64, max_group_size: 64}
  training: {steps: 10_000_000}
agents:
  ppo:
    agent:
      small_cnn: true
      unroll: 64
      minibatch: 512
      epochs: 3
      lr: 2.0e-3
      lr_schedule: linear
      entropy_coef: 0.01
  pqn:
    agent:
      small_cnn: true
      unroll: 32
      minibatch: 128
      epochs: 2
      exploration_fraction: 0.03
