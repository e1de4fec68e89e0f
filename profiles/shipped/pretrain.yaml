# Continued pretraining on text. Add train.init=random to start from a config alone.
train:
  recipe: pretrain
  steps: 1000
  seq_len: 1024
  global_batch: 64
  lr: 1.0e-4
  schedule: cosine
  warmup_steps: 50
  min_lr: 1.0e-5
  adam_beta2: 0.95
  weight_decay: 0.1
  save_every: 200
  keep_last: 2
