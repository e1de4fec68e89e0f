"""`megaferry port`."""


def port() -> None:
    """Port a PyTorch repository to FSDP2, and prove the result."""
    raise NotImplementedError
