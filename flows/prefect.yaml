# `prefect deploy --all` registers these with the server that PREFECT_API_URL names, and so does
# `megaferry up`. Each takes its description and its parameters from its flow.
# The entry points are modules, so a worker needs megaferry installed, but no checkout.
name: megaferry
pull: []

definitions:
  pool: &pool {name: megaferry}

deployments:
  - name: default
    entrypoint: megaferry.flows.migration.migrate
    work_pool: *pool
    parameters: {model: HuggingFaceTB/SmolLM2-135M}
  - name: default
    entrypoint: megaferry.flows.conversion.convert
    work_pool: *pool
  - name: default
    entrypoint: megaferry.flows.verification.verify
    work_pool: *pool
  - name: default
    entrypoint: megaferry.flows.training.train
    work_pool: *pool
  - name: default
    entrypoint: megaferry.flows.porting.port
    work_pool: *pool
  - name: default
    entrypoint: megaferry.flows.regression.nightly
    work_pool: *pool
    # Two at once would each take the other's load for a slowdown.
    concurrency_limit: 1
    schedules:
      - {slug: nightly, cron: "0 2 * * *", timezone: UTC}
