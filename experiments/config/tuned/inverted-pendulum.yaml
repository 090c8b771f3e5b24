common:
  environment: {id: InvertedPendulum-v5, count: 8, max_group_size: 8}
agents:
  ppo:
    training: {steps: 60_000}
    agent: {minibatch: 128, lr: 1.0e-3, lr_schedule: linear, normalize_observations: true, normalize_rewards: true}
  sac:
    training: {steps: 20_000}
    agent:
      hidden: [64, 64]
      minibatch: 128
      lr: 2.0e-3
      lr_schedule: linear
      tau: 0.01
      buffer_size: 200_000
