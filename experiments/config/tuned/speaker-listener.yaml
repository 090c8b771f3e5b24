extends: spread
family: ["mpe2.simple_speaker_listener_v*", "mpe/simple_speaker_listener*"]
common:
  environment: {id: "mpe2.simple_speaker_listener_v4:raw_env"}
  training: {steps: 200_000}
agents:
  ppo:
    agent: {minibatch: 200}
