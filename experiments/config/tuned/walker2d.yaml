extends: mujoco
common:
  environment: {id: Walker2d-v5}
agents:
  ppo:
    agent:
      # With a shorter view, some seeds sprint and fall.
      gamma: 0.995
      gae_lambda: 0.92
      initial_std: 0.7
      lr: 6.0e-4
      minibatch: 256
