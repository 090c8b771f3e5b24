format: 1
seed: 0
experiment: default
outputs: runs
num_replicas: 1
run_dir: pong
init_from: null
algo_spec: null
trace: false
environment:
  id: PongNoFrameskip-v4
  kwargs:
    preprocess: false
    frameskip: 4
  wrappers:
  - rollcast.envserver.envs.pong:FrameDifferences
  max_episode_steps: null
  vectorize: auto
  isolate: false
  python: null
  count: 8
  group_size: 8
  max_group_size: 8
  servers: []
  connect_timeout_s: null
  step_timeout_s: 300.0
  max_restarts: 10
agent:
  name: reinforce
  unroll: 2
  minibatch: null
  schedule_steps: 1
  lr: 0.0001
  lr_schedule: constant
  optimizer: rmsprop
  max_grad_norm: null
  gamma: 0.99
  hidden:
  - 200
  activation: relu
  bias: false
  rescale_observations: false
  network: null
  network_kwargs: {}
  entropy_coef: 0.0
  normalize_observations: false
  center_images: false
  episodes_per_update: 10
  reward_ends_return: true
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
  steps: 1
  episodes: null
  seconds: null
  target_return: null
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
  episodes: 10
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
