# Ranks on the CPU, over gloo, even where there are GPUs.
machine:
  gpus: 0
train:
  precision: fp32
