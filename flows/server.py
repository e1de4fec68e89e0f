"""Reach Prefect before a flow starts, so that its absence is a message and not a traceback."""

import re

from prefect.client.orchestration import get_client

from ..profiles.errors import EnvironmentFailure


def reach_prefect() -> None:
    """Start the embedded server, or check that the configured one answers."""
    try:
        with get_client(sync_client=True) as client:
            client.hello().raise_for_status()
    except Exception as error:
        reason = re.sub(r"//[^/@]+@", "//", str(error).partition("\n")[0])
        raise EnvironmentFailure(
            f"cannot reach Prefect: {reason}",
            "Check PREFECT_API_URL, or unset it to use the embedded server.",
        ) from error
