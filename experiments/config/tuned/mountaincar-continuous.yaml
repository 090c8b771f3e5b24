common:
  environment: {id: MountainCarContinuous-v0, count: 8, max_group_size: 8}
agents:
  ddpg:
    training: {steps: 50_000}
    agent:
      hidden: [64, 64]
      unroll: 16
      minibatch: 128
      updates_per_step: 0.25
      rescale_observations: true
      lr: 5.0e-4
      lr_schedule: linear
      tau: 0.03
      # A wasted swing must cost more than the critic's error.
      gamma: 0.98
      n_step: 3
      warmup_steps: 8000
      # An untrained critic can drive the actor to one end of its range for good.
      critic_warmup_steps: 4000
      buffer_size: 300_000
      noise: ou
      noise_std: 0.8
      noise_decay: 0.03
