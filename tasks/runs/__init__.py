"""Run folders.

- `folder`: one run's, with its receipts
- `catalog`: all that this home knows
- `cleaning`: freeing their space
"""
