common:
  environment: {id: Pendulum-v1, count: 8, max_group_size: 8}
agents:
  ppo:
    training: {steps: 200_000}
    agent:
      unroll: 256
      minibatch: 128
      gamma: 0.9
      lr: 1.0e-3
      lr_schedule: linear
      normalize_observations: true
      normalize_rewards: true
