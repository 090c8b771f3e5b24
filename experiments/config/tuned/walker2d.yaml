extends: mujoco
common:
  environment: {id: Walker2d-v5}
