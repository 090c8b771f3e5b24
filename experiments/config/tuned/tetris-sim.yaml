common:
  environment: {id: TetrisSim-v0, count: 128, max_group_size: 64}
  training: {steps: 1_000_000}
agents:
  ppo:
    agent:
      hidden: [32, 32]
      unroll: 32
      minibatch: 512
      epochs: 2
      gamma: 0.95
      gae_lambda: 0.8
      lr: 3.0e-3
      lr_schedule: linear
      normalize_rewards: true
