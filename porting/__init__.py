"""Probe another repository, generate its FSDP2 plugins, and prove them."""

__all__: list[str] = []
