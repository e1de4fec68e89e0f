"""Probe another repository, and generate its FSDP2 plugins."""

__all__: list[str] = []
