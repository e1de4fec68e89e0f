# The matrix of `megaferry nightly` when none is given. It runs on two cores, without a GPU.
name: default
models: [HuggingFaceTB/SmolLM2-135M]
layouts: [{dp: 2}, {pp: 2}]
recipes:
  pretrain: {train: {recipe: pretrain}}
  lora: {train: {recipe: lora, lr: 1e-3}}
