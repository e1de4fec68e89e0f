"""Finding slow and hung ranks.

- `stragglers`: scoring each rank, by NVRx's kernel times or by our `timing`
- `health`: heartbeats, SIGTERM and memory
"""
