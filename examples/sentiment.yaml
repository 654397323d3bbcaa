# Controlled sentiment, as in the DPO paper. examples/sentiment.py gives it its prompts.
output: runs/sentiment
model:
  name: distilbert/distilgpt2
data:
  eval_share: 0.1
  max_length: 48
train:
  batch_size: 16
  max_steps: 40
  learning_rate: 6.0e-5
  schedule: linear
loss:
  type: dpo
  beta: 0.1
online:
  samples: 4
  max_new_tokens: 20
  judge:
    type: classifier
    name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
