# Supervised fine-tuning of all weights, with the loss on the assistant's tokens.
train:
  recipe: sft
  steps: 200
  seq_len: 1024
  global_batch: 16
  lr: 2.0e-5
  schedule: cosine
  warmup_steps: 10
  save_every: 100
  keep_last: 2
