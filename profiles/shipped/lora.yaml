# Supervised fine-tuning of low-rank adapters on every dense linear layer.
train:
  recipe: lora
  steps: 200
  seq_len: 1024
  global_batch: 16
  lr: 2.0e-4
  schedule: cosine
  warmup_steps: 10
  save_every: 100
  keep_last: 2
