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
      # At level 0, a student that hesitates spends most of its frames on a few pieces.
      kwargs: {crop: true, tap: true, ram: true, stack: 2, level: 9}
    training: {steps: 3_000_000}
    agent:
      teacher: rollcast.envserver.envs.tetris.teacher:button
      teacher_key: ram
      policy_keys: [pixels]
      small_cnn: true
      hidden: [256, 256]
      normalize_observations: false
      unroll: 512
      epochs: 6
      lr_schedule: linear
