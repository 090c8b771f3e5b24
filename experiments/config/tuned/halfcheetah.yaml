extends: mujoco
common:
  environment: {id: HalfCheetah-v5}
