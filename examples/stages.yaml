# From demonstrations to a reward model, DPO and online training. examples/stages.py makes the data.
output: runs/stages
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  eval_share: 0.25
train:
  batch_size: 16
  learning_rate: 3.0e-5
checkpoint:
  every: null
stages:
  sft:
    data: {train: runs/stages-data/demonstrations.jsonl}
    loss: {type: sft}
  reward:
    data: {train: runs/stages-data/pairs.jsonl}
    model: {head: reward}
  dpo:
    data: {train: runs/stages-data/pairs.jsonl}
    loss: {type: dpo}
    train: {learning_rate: 2.0e-6}
  online:
    data: {train: runs/stages-data/prompts.jsonl}
    loss: {type: dpo}
    train: {learning_rate: 4.0e-5, max_steps: 10}
    online:
      max_new_tokens: 10
      judge: {type: classifier, stage: reward}
