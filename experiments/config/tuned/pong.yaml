extends: atari
family: ["ALE/Pong-v5"]
common:
  environment: {id: PongNoFrameskip-v4}
agents:
  ppo:
    agent: {lr: 3.0e-4, clip: 0.2, gae_lambda: 0.9, center_images: true}
  # The classic recipe: 6400-200-1 on frame differences.
  reinforce:
    environment:
      kwargs: {preprocess: false, frameskip: 4}
      wrappers: ["rollcast.envserver.envs.pong:FrameDifferences"]
    training: {steps: 100_000_000}
    agent:
      hidden: [200]
      activation: relu
      bias: false
      optimizer: rmsprop
      lr: 1.0e-4
      max_grad_norm: null
      reward_ends_return: true
