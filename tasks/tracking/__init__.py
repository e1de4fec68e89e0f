"""Where the evidence is kept.

- `embedded`: the user's Prefect and MLflow, or our own, such as a command's `temporary_server`
- `store`: reaching MLflow
- `tracker`: logging a run, under one of `names`, and to `mirrors` such as TensorBoard
- `run_record`: what it has logged, for `uploading` after an outage
- `open_runs`: those that would stay running if their flow were killed
- `baselines`: the nightly's good runs
"""
