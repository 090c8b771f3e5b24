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
