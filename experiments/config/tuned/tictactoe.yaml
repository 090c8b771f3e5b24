extends: connect-four
family: ["classic/tictactoe*", "pettingzoo.classic.tictactoe*"]
common:
  environment: {id: "pettingzoo.classic.tictactoe.tictactoe:raw_env"}
  training: {steps: 2_000_000}
  agent:
    # Games against early versions teach it to punish mistakes, which good play alone does not.
    self_play: {every_steps: 1_000_000, against_past: 0.7}
agents:
  ppo:
    agent: {hidden: [128, 128], unroll: 32, minibatch: 256, epochs: 4, entropy_coef: 0.1}
