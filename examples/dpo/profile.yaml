# Teaches SmolLM2-135M-Instruct to prefer direct answers. Run it where `pairs.py pairs` was run.
train:
  recipe: lora
  objective: dpo
  epochs: 1
  seq_len: 48
  global_batch: 8
  lr: 3.0e-4
data:
  path: pairs/train.jsonl
  validation: pairs/validation.jsonl
