# An 8B model on one 24 GB GPU, with QLoRA. Not yet run: `prefray plan` gives its memory.
output: runs/8b-24gb
model:
  name: allenai/Llama-3.1-Tulu-3-8B-SFT
  lora: {}
  quantize: nf4
data:
  train: allenai/llama-3.1-tulu-3-8b-preference-mixture
  max_length: 4096  # It may be up to 65536.
trainer:
  gpus: 1           # Wait for a GPU, and never start on a CPU.
