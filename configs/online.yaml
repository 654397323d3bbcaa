# Online training with a judge in Python: a small chat model learns to speak to its reader.
output: runs/online
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/brevity.jsonl # Only its prompts are used.
  chat_template: true
  eval_share: 0.25
train:
  batch_size: 9
  max_steps: 12
  learning_rate: 1.0e-4
loss:
  type: dpo
online:
  samples: 4
  max_new_tokens: 20
  judge:
    path: examples/rewards.py:mentions
    options: {words: [you, your]}
