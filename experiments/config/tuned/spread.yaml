common:
  environment: {id: mpe2.simple_spread_v4, count: 32, max_group_size: 16}
  # A step of this game is an action by each of three players.
  training: {steps: 666_000}
agents:
  ppo:
    agent:
      unroll: 50
      minibatch: 480
      epochs: 10
      lr: 1.5e-3
      lr_schedule: linear
      gamma: 0.95
      entropy_coef: 0.01
      normalize_observations: true
      normalize_rewards: true
