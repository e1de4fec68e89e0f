"""Conversions.

- `importing`: laying out an import
- `exporting`: laying out an export
- `quantizing`: an export in FP8
- `shards`: writing either, and publishing it
- `recognizing`: which files at a destination are an earlier one's
- `inspection`: what would be converted
"""
