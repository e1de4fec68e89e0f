# Teaches SmolLM2-135M-Instruct to answer like a ferryman, in a few minutes on two cores.
# The chats are model-written. Run it from the repository's root.
train:
  recipe: lora
  steps: 12
  seq_len: 72
  global_batch: 2
  lr: 2.0e-3
data:
  path: examples/lora/ferryman.jsonl
