# DPO on Anthropic's HH-RLHF from the hub, whose rows are whole transcripts.
output: runs/hh
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: Anthropic/hh-rlhf
  eval_share: 0.01
  chat_template: true
loss:
  type: dpo
train:
  batch_size: 32
eval:
  every: 200
