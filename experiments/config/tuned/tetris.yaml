family: ["Tetris[AB]-v[0-3]"]
common:
  environment: {id: TetrisA-v3, count: 8}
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
  distill:
    environment:
      kwargs: {crop: true, tap: true, ram: true, stack: 2}
    training: {steps: 2_000_000}
    agent:
      teacher: rollcast.envserver.envs.tetris.teacher:button
      teacher_key: ram
      policy_keys: [pixels]
      small_cnn: true
      hidden: [256, 256]
      normalize_observations: false
      unroll: 256
      epochs: 6
      lr_schedule: linear
