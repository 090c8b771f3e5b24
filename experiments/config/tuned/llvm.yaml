family: [Llvm-v0]
common:
  environment: {id: Llvm-v1, count: 16, max_group_size: 4}
  training:
    steps: 1_000_000
    tasks: [csmith/train]
    validation: {tasks: [csmith/validation]}
  testing: {tasks: [csmith/test]}
agents:
  ppo:
    agent:
      hidden: [128, 128]
      unroll: 45
      minibatch: 120
      epochs: 8
      gamma: 0.9
      gae_lambda: 0.7
      lr: 1.0e-3
      entropy_coef: 0.02
      normalize_observations: true
      normalize_rewards: true
  a2c: &gradient
    agent:
      hidden: [128, 128]
      unroll: 9
      optimizer: adam
      lr: 1.0e-3
      entropy_coef: 0.02
      normalize_observations: true
      normalize_rewards: true
  impala: *gradient
  apex:
    agent: {hidden: [128, 128], minibatch: 64, lr: 1.0e-3, buffer_size: 200_000}
