# Preference tuning of all weights, on rows of prompt, chosen and rejected.
# For adapters, which need no second model, add train.recipe=lora and a rate ten times as high.
train:
  recipe: sft
  objective: dpo
  epochs: 1
  seq_len: 1024
  global_batch: 16
  lr: 1.0e-6
  schedule: linear
  save_every: 100
  keep_last: 2
