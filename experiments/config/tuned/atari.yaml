family: ["ALE/*", "*NoFrameskip-v[04]"]
common:
  environment: {count: 8, max_group_size: 8}
  training: {steps: 10_000_000}
  testing: {episodes: 10}
agents:
  ppo:
    agent:
      unroll: 128
      minibatch: 256
      epochs: 4
      lr: 2.5e-4
      lr_schedule: linear
      clip: 0.1
      clip_schedule: linear
      entropy_coef: 0.01
  a2c:
    environment: {count: 16}
    agent: {entropy_coef: 0.01, value_coef: 0.25}
  dqn:
    agent: {warmup_steps: 100_000, final_epsilon: 0.01}
  apex:
    agent: {warmup_steps: 50_000, minibatch: 512, updates_per_step: 0.004, target_every: 2500}
  rainbow:
    agent:
      lr: 6.25e-5
      optimizer_epsilon: 1.5e-4
      warmup_steps: 20_000
      target_every: 2000
      priority_alpha: 0.5
