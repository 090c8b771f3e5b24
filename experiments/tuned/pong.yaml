extends: atari
common:
  environment: {id: PongNoFrameskip-v4}
