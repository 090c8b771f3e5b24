extends: mujoco
common:
  environment: {id: Ant-v5}
