"""Finding slow and hung ranks, and damaged files.

- `stragglers`: scoring each rank, by NVRx's kernel times or by our `timing`
- `health`: heartbeats, SIGTERM and memory
- `damage`: checking tokens and checkpoints before they are read
"""
