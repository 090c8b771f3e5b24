extends: mujoco
common:
  environment: {id: Hopper-v5}
agents:
  ppo:
    agent:
      # With a shorter view, some seeds sprint and fall. With a longer one, they stand still.
      gamma: 0.995
      gae_lambda: 0.97
      initial_std: 1.0
      hidden: [64, 64]
      minibatch: 64
