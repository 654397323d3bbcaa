# An 8B model on one node with eight 80 GB GPUs. Not yet run: `prefray plan` gives its memory.
output: /mnt/shared/runs/8b
model:
  name: allenai/Llama-3.1-Tulu-3-8B-SFT
data:
  train: allenai/llama-3.1-tulu-3-8b-preference-mixture
  eval_share: 0.01
  max_length: 4096
train:
  batch_size: 128
  learning_rate: 5.0e-7
trainer:
  workers: 8        # FSDP2. The reference has the same GPUs first, and then gives them up.
  gpus: 1           # Wait for GPUs, and never start on a CPU.
checkpoint:
  every: 200
