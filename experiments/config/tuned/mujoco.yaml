common:
  environment: {count: 8, max_group_size: 8}
  training: {steps: 1_000_000}
agents:
  sac:
    agent:
      # A quarter of the usual updates, with larger steps.
      updates_per_step: 0.25
      lr: 1.0e-3
      lr_schedule: cosine
      tau: 0.02
      warmup_steps: 10_000
  ppo:
    agent:
      unroll: 256
      minibatch: 64
      lr_schedule: linear
      normalize_observations: true
      normalize_rewards: true
