"""The gates, the evidence that they return, and the reports drawn from it."""

from .evidence import Evidence

__all__ = ["Evidence"]
