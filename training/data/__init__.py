"""From a user's files to global batches: read, check, tokenize once, pack, shuffle and blend."""

__all__: list[str] = []
