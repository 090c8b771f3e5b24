# What an agent gets where no preset has tuning for it. Every entry that fits applies, in order.
# scripts/defaults.py measures them. None has a schedule, so that a run can always be extended.
- observations: [vectors]
  agents:
    ppo: &normalized {normalize_observations: true, normalize_rewards: true}
    a2c: *normalized
    impala: *normalized
    pqn: *normalized
    alphazero: *normalized
    dqn: *normalized
    apex: *normalized
    rainbow: *normalized
    reinforce: &observations {normalize_observations: true}
    ddpg: *observations
    td3: *observations
    sac: *observations
    tqc: *observations

- observations: [vectors, categories, small images]
  agents:
    dqn: {lr: 1.0e-3}
    apex: {lr: 1.0e-3}
    rainbow: {lr: 1.0e-3, normalize_rewards: true}  # so that returns fall among its atoms
    pqn: {lr: 1.0e-3, q_lambda: 0.9}

- observations: [vectors, small images]
  agents:
    dqn: {double: true, n_step: 3}

- observations: [vectors, categories, small images]
  actions: discrete
  agents:
    sac: {lr: 1.0e-3, updates_per_step: 0.25, temperature: 0.1, normalize_rewards: true}

- observations: [small images]
  agents:
    ppo: {lr: 1.0e-3, epochs: 4, entropy_coef: 0.01}

- observations: [large images]
  agents:
    ppo: {lr: 2.5e-4, epochs: 4, entropy_coef: 0.01}
    rainbow: {normalize_rewards: true}
