# Online training with a judge in Python: a small chat model learns to answer briefly.
output: runs/online
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/brevity.jsonl # Only its prompts are used.
  chat_template: true
  eval_share: 0.25
train:
  batch_size: 6
  max_steps: 12
  learning_rate: 2.0e-5
loss:
  type: dpo
online:
  samples: 4
  max_new_tokens: 48
  unfinished_penalty: 10
  judge:
    path: examples/rewards.py:brevity
    options: {words: 12}
