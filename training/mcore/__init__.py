"""The Megatron-Core backend. Importing its modules imports Megatron-Core."""

__all__: list[str] = []
