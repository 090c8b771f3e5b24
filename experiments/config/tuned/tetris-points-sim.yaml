common:
  environment: {id: TetrisPointsSim-v0, count: 128, max_group_size: 128, max_episode_steps: 1000}
  training: {steps: 4_000_000}
agents:
  ppo:
    agent:
      critic_keys: [surface, piece, next_piece]
      hidden: [64, 32]
      activation: relu
      unroll: 64
      minibatch: 512
      epochs: 2
      gamma: 0.995
      gae_lambda: 0.85
      lr: 2.0e-3
      lr_schedule: linear
      entropy_coef: 0.01
      entropy_coef_schedule: linear
      normalize_rewards: true
