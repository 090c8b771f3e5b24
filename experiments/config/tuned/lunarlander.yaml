common:
  environment: {id: LunarLander-v3, count: 16, max_group_size: 8}
  training: {target_return: 240}
agents:
  ppo:
    training: {steps: 1_000_000}
    agent:
      unroll: 128
      epochs: 8
      gamma: 0.995
      gae_lambda: 0.96
      entropy_coef: 0.005
      lr: 1.5e-3
      lr_schedule: linear
      normalize_observations: true
      normalize_rewards: true
  bc:
    training: {steps: 16_000, target_return: null}
    agent: {hidden: [64, 64], lr: 5.0e-3}
