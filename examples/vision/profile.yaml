# Teaches SmolVLM-256M-Instruct what three flags mean. Run it where `draw.py flags` was run.
train:
  recipe: lora
  steps: 24
  seq_len: 96
  global_batch: 3
  lr: 1.5e-3
  schedule: linear
data:
  path: flags/chats.jsonl
  # One tile of 64 tokens for each picture, and not 17.
  image_options: {do_image_splitting: false}
