common:
  environment: {id: Acrobot-v1, count: 16, max_group_size: 8}
agents:
  ppo:
    training: {steps: 150_000}
    agent:
      unroll: 256
      minibatch: 128
      epochs: 4
      gae_lambda: 0.94
      normalize_observations: true
      normalize_rewards: true
  a2c:
    training: {steps: 120_000}
    agent:
      unroll: 8
      optimizer: adam
      lr: 2.0e-3
      lr_schedule: linear
      normalize_observations: true
      normalize_rewards: true
  dqn:
    training: {steps: 70_000}
    agent:
      hidden: [128, 128]
      unroll: 16
      minibatch: 128
      target_every: 100
      lr: 1.0e-3
      lr_schedule: linear
      double: true
      n_step: 3
      buffer_size: 50_000
      exploration_fraction: 0.12
  rainbow:
    training: {steps: 100_000}
    agent:
      hidden: [64, 64]
      layer_norm: true
      unroll: 16
      minibatch: 64
      target_every: 32
      lr: 1.5e-3
      lr_schedule: linear
      n_step: 2
      priority_alpha: 0.2
      initial_noise: 0.3
      atoms: 21
      min_return: -100
      max_return: 0
      buffer_size: 40_000
      normalize_observations: true
