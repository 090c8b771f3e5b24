extends: mujoco
common:
  environment: {id: Hopper-v5}
