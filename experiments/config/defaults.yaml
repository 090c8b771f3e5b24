# What an agent gets where no preset has tuning for it. Every entry that fits applies, in order.
- for: [vectors]
  agents:
    ppo: {normalize_observations: true, normalize_rewards: true}
    dqn: {lr: 1.0e-3}
