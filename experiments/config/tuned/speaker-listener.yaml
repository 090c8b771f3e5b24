extends: spread
common:
  environment: {id: mpe2.simple_speaker_listener_v4}
  training: {steps: 200_000}
agents:
  ppo:
    agent: {minibatch: 400}
