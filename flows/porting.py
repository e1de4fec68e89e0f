"""Port a PyTorch repository to FSDP2."""

from prefect import flow


@flow(flow_run_name="port {spec}", persist_result=False)
def port(spec: str) -> None:
    """Port a PyTorch repository to FSDP2, and prove the result."""
    raise NotImplementedError
