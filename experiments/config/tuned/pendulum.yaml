common:
  environment: {id: Pendulum-v1, count: 8, max_group_size: 8}
agents:
  ppo:
    training: {steps: 200_000}
    agent:
      unroll: 256
      minibatch: 128
      # With a shorter view, some seeds never learn to swing up from rest.
      gamma: 0.975
      gae_lambda: 0.9
      lr: 1.0e-3
      lr_schedule: linear
      normalize_observations: true
      normalize_rewards: true
  ddpg: &replay
    training: {steps: 20_000}
    agent:
      hidden: [64, 64]
      minibatch: 128
      gamma: 0.98
      lr: 2.0e-3
      lr_schedule: linear
      tau: 0.01
      buffer_size: 200_000
  td3: *replay
  sac: *replay
  td7:
    environment: {count: null}
    training: {steps: 35_000}
  tqc:
    training: {steps: 16_000}
    agent: &fewer_updates
      hidden: [64, 64]
      unroll: 8
      minibatch: 128
      updates_per_step: 0.25
      gamma: 0.98
      lr: 3.0e-3
      lr_schedule: linear
      tau: 0.03
      buffer_size: 200_000
  crossq:
    training: {steps: 20_000}
    agent:
      <<: *fewer_updates
      critic_hidden: [64, 64]
      policy_delay: 2
      updates_per_step: 0.5
      lr: 2.0e-3
