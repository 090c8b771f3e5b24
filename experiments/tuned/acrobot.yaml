common:
  environment: {id: Acrobot-v1, count: 16, max_group_size: 8}
agents:
  ppo:
    training: {steps: 300_000}
    agent:
      unroll: 256
      minibatch: 128
      epochs: 4
      gae_lambda: 0.94
      normalize_observations: true
      normalize_rewards: true
