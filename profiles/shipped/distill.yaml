# Learn the distribution of distill.teacher on the answers of chats, or on all of a text.
train:
  recipe: sft
  objective: distill
  epochs: 1
  seq_len: 1024
  global_batch: 16
  lr: 2.0e-5
  schedule: linear
  save_every: 100
  keep_last: 2
