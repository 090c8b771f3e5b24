extends: atari
family: ["ALE/Pong-v5"]
common:
  environment: {id: PongNoFrameskip-v4}
agents:
  ppo:
    training: {steps: 3_000_000}
    agent: {lr: 3.0e-4, clip: 0.2, gae_lambda: 0.9, center_images: true}
  # The classic recipe: 6400-200-1 on frame differences.
  reinforce:
    environment:
      kwargs: {preprocess: false, frameskip: 4}
      wrappers: ["rollcast.envserver.envs.pong:FrameDifferences"]
    training: {steps: 15_000_000}
    agent:
      hidden: [200]
      activation: relu
      bias: false
      optimizer: rmsprop
      # The recipe sums a batch's gradients. Their mean is too small for the default epsilon.
      optimizer_epsilon: 1.0e-9
      lr: 1.5e-3
      episodes_per_update: 4
      max_grad_norm: null
      reward_ends_return: true
