# Teaches SmolLM2-135M to answer as SmolLM2-135M-Instruct does. Run it from the repository's root.
train:
  recipe: sft
  objective: distill
  epochs: 1
  seq_len: 48
  global_batch: 2
  lr: 5.0e-5
distill:
  teacher: HuggingFaceTB/SmolLM2-135M-Instruct
  weight: 1
data:
  path: examples/lora/ferryman.jsonl
  chat_template: examples/distill/chatml.jinja
  validation_fraction: 0.25
