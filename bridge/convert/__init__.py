"""Conversions.

- `importing`: laying out an import
- `exporting`: laying out an export
- `shards`: writing either, and publishing it
- `inspection`: what would be converted
"""
