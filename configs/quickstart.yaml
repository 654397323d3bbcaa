# Teaches a small chat model to answer in one line. About two minutes on two CPU cores.
output: runs/quickstart
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/brevity.jsonl # 48 model-written, model-labelled pairs
  chat_template: true
  eval_share: 0.16
loss:
  type: cdpo
  epsilon: 0.1
  sft_weight: 1.0 # A new habit needs the chosen replies made likelier, not only preferred.
train:
  batch_size: 8
  epochs: 3
  learning_rate: 5.0e-5
