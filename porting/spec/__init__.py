"""A port's spec.

- `schema`: its fields
- `inputs`: reading and checking one
"""
