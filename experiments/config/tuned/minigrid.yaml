family: ["MiniGrid-*"]
common:
  environment:
    id: MiniGrid-DoorKey-5x5-v0
    wrappers: ["rollcast.envserver.envs.minigrid:OneHotView"]
    count: 16
    max_group_size: 8
  training: {steps: 300_000}
agents:
  ppo:
    training: {steps: 100_000}
    agent:
      small_cnn: true
      unroll: 64
      epochs: 4
      lr: 1.0e-3
      lr_schedule: linear
      entropy_coef: 0.01
