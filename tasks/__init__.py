"""Thin, retryable wrappers around the libraries: retries, reuse of finished work, tracking.

- `conversion`: a stage, like `verification`, `training`, `porting`, `reporting`
- `gathering`: the export of a backend that does not use the bridge
- `retrying`: their one retry policy, and `stages`: how a flow's graph shows them
- `dask`: shards on a cluster
- `preflight`: what each command checks first
- `runs`: run folders
- `tracking`: MLflow
- `doctor`: what this installation has and lacks
"""

__all__: list[str] = []
