common:
  environment: {id: LunarLander-v3, count: 16, max_group_size: 8}
  training: {target_return: 240}
agents:
  ppo:
    training: {steps: 1_000_000}
    agent:
      unroll: 256
      epochs: 8
      gamma: 0.999
      gae_lambda: 0.98
      entropy_coef: 0.01
      lr: 1.0e-3
      lr_schedule: linear
      normalize_observations: true
      normalize_rewards: true
