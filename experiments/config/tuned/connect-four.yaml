family: ["classic/connect_four*", "pettingzoo.classic.connect_four*"]
common:
  environment:
    # `raw_env` leaves out PettingZoo's slow checks. The action mask keeps every move legal.
    id: "pettingzoo.classic.connect_four.connect_four:raw_env"
    count: 128
    max_group_size: 64
  training: {steps: 6_000_000}
  agent:
    # Games against early versions teach it to punish mistakes, which good play alone does not.
    self_play: {pool: 10, every_steps: 1_000_000, against_past: 0.5}
agents:
  ppo:
    agent:
      hidden: [256, 128]
      activation: relu
      unroll: 64
      minibatch: 512
      epochs: 3
      lr: 6.0e-4
      gae_lambda: 0.9
      entropy_coef: 0.1
  alphazero:
    environment: {count: 512, max_group_size: 256}
    training: {steps: 9_000_000}
    testing: {search: 256}
    agent:
      self_play: {pool: 0}
      network: "rollcast.agents.networks.board:Board"
      hidden: [128]
      unroll: 16
      minibatch: 512
      epochs: 4
      gamma: 1.0
      prior_temperature: 1.5
      # Random openings vary the games. Random moves later on would keep it from learning endings.
      random_opening: 7
      random_share: 0.03
      lr: 2.0e-3
      lr_schedule: linear
