# Several nodes of eight GPUs, in a Slurm allocation. Set machine.nodes to its size.
machine:
  nodes: 4
  gpus: 8
train:
  precision: bf16
  background_save: true
