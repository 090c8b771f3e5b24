format: 1
seed: 0
experiment: default
outputs: runs
num_replicas: 1
run_dir: dict-observation
init_from: null
algo_spec: null
trace: false
environment:
  id: CartPole-v1
  kwargs: {}
  wrappers:
  - TimeAwareObservation(flatten=False)
  max_episode_steps: 20
  vectorize: auto
  isolate: false
  python: null
  count: 2
  group_size: 2
  max_group_size: 64
  servers: []
  connect_timeout_s: null
  step_timeout_s: 300.0
  max_restarts: 10
agent:
  name: a2c
  unroll: 16
  minibatch: 16
  schedule_steps: 1000
  lr: 0.01
  lr_schedule: linear
  optimizer: adam
  max_grad_norm: 0.5
  gamma: 0.99
  hidden:
  - 8
  activation: tanh
  bias: true
  rescale_observations: false
  network: null
  network_kwargs: {}
  entropy_coef: 0.0
  normalize_observations: false
  center_images: false
  epochs: 1
  value_coef: 0.5
  normalize_rewards: true
  recurrent: null
  recurrent_size: 64
  gae_lambda: 1.0
layout:
  ranks: 1
  actors: 1
  workers: 1
  threads: 1
  lag: 1
  bind: null
  envs: server
  inference: auto
  learning: auto
  replay: auto
  bitstream: null
  mapping: null
training:
  steps: 128
  episodes: null
  seconds: null
  target_return: 475.0
  tasks: []
  validation:
    episodes: 10
    tasks: []
    episodes_per_task: 1
    max_tasks: null
    stochastic: false
    every_steps: null
    servers: []
checkpoint:
  every_s: 300.0
  keep: 3
  replay: true
testing:
  episodes: 4
  tasks: []
  episodes_per_task: 1
  max_tasks: null
  stochastic: false
  after_training: false
executor:
  type: local
  nodes: 1
  partition: null
  account: null
  qos: null
  time: '60'
  cpus: null
  gpus: 0
  mem: null
  setup: []
  extra: {}
  block: false
