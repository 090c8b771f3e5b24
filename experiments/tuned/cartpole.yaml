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
  a2c:
    environment: {count: 32}
    training: {steps: 500_000}
    agent: {unroll: 8, optimizer: adam, lr: 2.0e-3, lr_schedule: linear, normalize_rewards: true}
  impala:
    environment: {count: 32}
    training: {steps: 1_000_000}
    agent: {lr: 2.0e-3, lr_schedule: linear, entropy_coef: 0.002, normalize_rewards: true}
  reinforce:
    environment: {count: 32}
    training: {steps: 1_000_000}
    agent: {unroll: 32, lr: 5.0e-3, lr_schedule: linear}
  dqn:
    training: {steps: 50_000}
    agent:
      hidden: [256, 256]
      unroll: 32
      minibatch: 64
      updates_per_step: 0.5
      target_every: 128
      lr: 2.3e-3
      lr_schedule: linear
      double: true
      n_step: 3
      buffer_size: 100_000
      exploration_fraction: 0.16
      final_epsilon: 0.04
  apex:
    training: {steps: 100_000}
    agent:
      unroll: 32
      minibatch: 128
      updates_per_step: 0.125
      target_every: 64
      lr: 2.0e-3
      lr_schedule: linear
      buffer_size: 100_000
