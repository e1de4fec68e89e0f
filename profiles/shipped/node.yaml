# One node of eight GPUs. Unless a layout is given, the one that splits the model least is chosen.
machine:
  gpus: 8
train:
  precision: bf16
