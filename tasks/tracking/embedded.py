"""Use the user's Prefect and MLflow if they are configured, and embedded ones otherwise."""

import os
import tempfile
import tomllib
from pathlib import Path

from filelock import FileLock

from ...common.errors import EnvironmentFailure
from ...common.home import home

#: What every process that reaches Prefect or MLflow is given, unless the user says otherwise.
DEFAULTS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    # A first start creates the database, which takes longer than Prefect would wait.
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    # With MLflow's own limits, one call to a server that is down blocks for four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
}


def configure() -> None:
    """Turn telemetry off, and point an unconfigured Prefect at `MEGAFERRY_HOME`."""
    defaults = dict(DEFAULTS)
    if not has_prefect_server():
        # Prefect makes its folder but no parents, and then waits for a server that cannot start.
        make_home()
        defaults["PREFECT_HOME"] = str(home() / "prefect")
        defaults["PREFECT_SERVER_EPHEMERAL_ENABLED"] = "true"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def make_home() -> None:
    """Create `MEGAFERRY_HOME`, which must be writable."""
    try:
        home().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=home()).close()
    except OSError as error:
        raise EnvironmentFailure(
            f"cannot write to {home()}: {error.strerror}",
            "Set MEGAFERRY_HOME to a writable folder.",
        ) from error


def in_turn(name: str) -> FileLock:
    """Return the lock under which one process at a time starts an embedded server or database."""
    make_home()
    return FileLock(home() / f".{name}.lock")


def has_prefect_server() -> bool:
    """Tell whether the user has named a server, in the environment or in a Prefect profile."""
    if os.environ.get("PREFECT_API_URL"):
        return True
    folder = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()
    try:
        stored = tomllib.loads((folder / "profiles.toml").read_text())
    except (OSError, tomllib.TOMLDecodeError):
        return False
    active = os.environ.get("PREFECT_PROFILE") or stored.get("active")
    return "PREFECT_API_URL" in stored.get("profiles", {}).get(active, {})


def embedded_tracking_uri() -> str:
    """Return the MLflow database that is used when `MLFLOW_TRACKING_URI` is not set."""
    return f"sqlite:///{home() / 'mlflow.db'}"


def embedded_artifacts() -> str:
    """Return where that database's runs keep their files."""
    return (home() / "artifacts").as_uri()
