"""The gates, one to a file. Each returns `Findings`, and those of `verify` take a `Subject`."""
