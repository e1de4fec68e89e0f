"""The Megatron-Core backend. Importing its modules imports Megatron-Core."""

from ....common.extensions import hide_unusable

__all__: list[str] = []

hide_unusable()
