"""The plugins and the profile of a port.

- `mapping`: what of the source serves as it is
- `rendering`: their text, from `templates`
- `target`: writing them
"""
