extends: tetris-sim
common:
  environment: {id: TetrisPlacement-v0, count: 8, max_group_size: 1}
  testing: {episodes: 10}
