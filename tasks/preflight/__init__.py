"""What each command checks before weights are fetched or Prefect is started, one to a file.

`shared` has the checks of every flow that trains.
"""
