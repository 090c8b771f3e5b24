extends: tetris-crop-sim
common:
  # Isolated, so that a test's emulators use every core.
  environment: {id: TetrisCrop-v0, count: 8, max_group_size: 1, isolate: true}
  testing: {episodes: 10}
