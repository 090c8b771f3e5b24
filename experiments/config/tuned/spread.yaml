family: ["mpe2.simple_spread_v*", "mpe/simple_spread*"]
common:
  # `raw_env` leaves out PettingZoo's checks of actions and of the order of calls, which are slow.
  environment: {id: "mpe2.simple_spread_v4:raw_env", count: 32, max_group_size: 16}
  # A step of this game is an action by each of three players.
  training: {steps: 666_000}
agents:
  ppo:
    agent:
      unroll: 50
      minibatch: 240
      epochs: 10
      lr: 1.0e-3
      lr_schedule: linear
      gamma: 0.95
      entropy_coef: 0.01
      normalize_observations: true
      normalize_rewards: true
