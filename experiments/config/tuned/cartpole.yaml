common:
  environment: {id: CartPole-v1, count: 8, max_group_size: 64}
  training: {target_return: 475}
agents:
  ppo:
    training: {steps: 150_000}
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
      unroll: 32
      minibatch: 128
      target_every: 64
      lr: 2.3e-3
      lr_schedule: linear
      double: true
      dueling: true
      # Falls are rare and far off. Short returns and a clipped error both learn to ignore them.
      n_step: 20
      huber_delta: 100
      gamma: 0.995
      normalize_observations: true
      buffer_size: 100_000
      exploration_fraction: 0.16
      final_epsilon: 0.04
  apex:
    training: {steps: 80_000}
    agent:
      unroll: 32
      minibatch: 128
      n_step: 20
      updates_per_step: 0.125
      target_every: 64
      lr: 2.0e-3
      lr_schedule: linear
      buffer_size: 100_000
  pqn:
    environment: {count: 32}
    training: {steps: 200_000}
    agent:
      minibatch: 256
      epochs: 2
      lr: 2.0e-3
      q_lambda: 0.95
      exploration_fraction: 0.2
      normalize_rewards: true
  sac:
    training: {steps: 99_000}
    agent:
      hidden: [64, 64]
      unroll: 16
      minibatch: 128
      updates_per_step: 0.0625
      n_step: 10
      lr: 3.0e-3
      lr_schedule: linear
      tau: 0.05
      temperature: 0.1
      target_entropy: 0.1
      # Ten-step returns from much older policies would mislead the critics.
      buffer_size: 10_000
      normalize_observations: true
