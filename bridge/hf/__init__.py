"""A Hugging Face model.

- `hub`: finding and fetching it
- `config`: its `config.json`, mapped
- `source`: all of it, opened for reading
"""
