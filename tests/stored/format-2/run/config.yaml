output: run
cache_dir: null
seed: 0
trackers: []
model:
  name: model
  revision: null
  trust_remote_code: false
  chat_template: null
  precision: fp32
  lora: null
data:
  train:
  - path: pairs.jsonl
    subset: null
    split: null
    revision: null
    weight: null
    columns: null
  eval: []
  eval_share: 0.2
  columns:
    prompt: null
    system: null
    tools: null
    chosen: null
    rejected: null
    score_chosen: null
    score_rejected: null
    response_a: null
    response_b: null
    vote: null
    responses: null
    scores: null
    ranks: null
    soft_label: null
    weight: null
    annotator: null
    votes: {}
  chat_template: false
  date: '2027-01-05'
  max_length: 1024
  max_skipped: 0.2
  shuffle: true
loss:
  type: auto
  beta: 0.1
  epsilon: null
  gamma: null
  sft_weight: 0.0
  length_average: false
noise:
  correct_length_bias: false
  folds: 3
train:
  batch_size: 4
  epochs: 2
  max_steps: null
  learning_rate: 0.01
  schedule: cosine
  warmup: 0.1
  weight_decay: 0.0
  max_grad_norm: 1.0
eval:
  every: null
  win_rate: null
trainer:
  workers: 1
  cpus: null
  labels: {}
  accelerator: null
  gpus: null
  backend: torch
  zero_stage: null
  offload: false
  tokens_per_pack: null
  recompute: null
reference:
  workers: 1
  cpus: null
  labels: {}
  accelerator: null
  name: null
  revision: null
  gpus: null
checkpoint:
  every: 200
  keep: 2
cluster:
  wait: null
  timeout: 3600.0
  restarts: 5
online: null
