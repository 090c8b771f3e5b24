family: ["FetchReach-v*"]
common:
  environment: {id: FetchReach-v4, count: 8, max_group_size: 8}
  training: {steps: 16_000}
agents:
  tqc: &hindsight
    agent:
      hindsight: future
      hidden: [64, 64]
      minibatch: 128
      unroll: 8
      updates_per_step: 0.25
      gamma: 0.95
      lr: 2.0e-3
      lr_schedule: linear
      tau: 0.02
      buffer_size: 100_000
      normalize_observations: true
  sac: *hindsight
  td3: *hindsight
  ddpg: *hindsight
