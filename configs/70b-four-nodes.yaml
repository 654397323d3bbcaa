# A 70B model on four nodes with eight 80 GB GPUs each. Not yet run: `prefray plan` gives its memory.
output: s3://my-bucket/runs/70b
model:
  name: allenai/Llama-3.1-Tulu-3-70B-SFT
data:
  train: allenai/llama-3.1-tulu-3-70b-preference-mixture
  eval_share: 0.01
  max_length: 4096
train:
  batch_size: 256
  learning_rate: 2.0e-7
trainer:
  workers: 32
  gpus: 1           # Wait for GPUs, and never start on a CPU.
reference:
  gpus: 2           # 131 GiB of weights, spread by layer. 16 of these score before training.
checkpoint:
  every: 100
cluster:
  wait: 1800        # For nodes that are still joining, or replacing a lost one.
