"""The verification gates. Each takes a `Subject` and returns `Findings`."""
