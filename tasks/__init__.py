"""Thin, retryable wrappers around the libraries: retries, reuse of finished work, tracking."""

__all__: list[str] = []
