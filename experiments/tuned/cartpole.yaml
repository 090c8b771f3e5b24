common:
  environment: {id: CartPole-v1, count: 8, max_group_size: 64}
  training: {target_return: 475}
agents:
  ppo:
    training: {steps: 100_000}
    agent:
      unroll: 32
      minibatch: 256
      epochs: 20
      gamma: 0.98
      gae_lambda: 0.8
      lr: 1.0e-3
      lr_schedule: linear
      clip_schedule: linear
