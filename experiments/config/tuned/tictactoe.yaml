extends: connect-four
family: ["classic/tictactoe*", "pettingzoo.classic.tictactoe*"]
common:
  environment: {id: "pettingzoo.classic.tictactoe.tictactoe:raw_env"}
  training: {steps: 2_000_000}
  agent:
    self_play: {against_past: 0.7}
agents:
  ppo:
    agent: {hidden: [128, 128], unroll: 32, minibatch: 256, epochs: 4, lr: 1.0e-3}
  alphazero:
    environment: {count: 32, max_group_size: 16}
    training: {steps: 20_000}
    testing: {search: 32}
    agent:
      network: null
      hidden: [128, 128]
      minibatch: 64
      simulations: 16
      prior_temperature: 2.0
      random_opening: 0
      random_share: 0.25
      search_value_share: 1.0
      lr: 1.0e-3
