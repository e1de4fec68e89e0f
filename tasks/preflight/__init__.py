"""What each command checks before weights are fetched or Prefect is started.

- `request`: what it was asked, and how that is checked only once
- `training`, `verification`, `porting`, `nightly`: the checks, and the job that each returns
"""
