# `prefect deploy --all` registers these with the server that PREFECT_API_URL names.
# The entry points are modules, so a worker needs megaferry installed, but no checkout.
name: megaferry
pull: []

deployments:
  - name: default
    entrypoint: megaferry.flows.migration:migrate
    description: Take a Hugging Face model into Megatron-Core, prove it, train it and bring it back.
    parameters:
      model: HuggingFaceTB/SmolLM2-135M
    work_pool:
      name: megaferry
  - name: default
    entrypoint: megaferry.flows.training:train
    description: Train a model or a checkpoint by a recipe, and export it. Run again, it resumes.
    parameters:
      model: HuggingFaceTB/SmolLM2-135M
    work_pool:
      name: megaferry
