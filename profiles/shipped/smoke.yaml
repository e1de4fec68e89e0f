# The shortest run that still passes through every stage.
train:
  steps: 2
  seq_len: 32
