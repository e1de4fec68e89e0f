"""Prefect's side of the flows.

- `server`: reaching it
- `up`: a `prefect_server`, a worker and MLflow's UI, as `programs` beside this one
- `crashes`: ending the runs that a killed flow has left open
- `notifying`: telling people of a failure
"""
