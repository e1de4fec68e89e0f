"""Run a repository's training script for its model, its batches and its rates.

- `overlay`, `stage`: the scratch copy and the surroundings in which it runs
- `skeleton`: its loop, without the model's work
- `script`: what a generated plugin asks of it
"""
