"""Run folders.

- `folder`: one run's, with the `receipts` of its stages
- `catalog`: all that this home knows
- `cleaning`: freeing their space
"""
