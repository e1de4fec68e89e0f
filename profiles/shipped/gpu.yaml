# One GPU.
machine:
  gpus: 1
train:
  precision: bf16
