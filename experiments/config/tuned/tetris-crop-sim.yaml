common:
  environment: {id: TetrisCropSim-v0, count: 256, max_group_size: 256}
  training: {steps: 3_000_000}
agents:
  distill:
    agent:
      teacher: rollcast.envserver.envs.tetris.teacher:Teacher
      network: rollcast.agents.networks.tetris:ColumnScorer
      hidden: [64]
      normalize_observations: false
      unroll: 16
      minibatch: 256
      epochs: 2
      lr: 5.0e-3
      lr_schedule: linear
