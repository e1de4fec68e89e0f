"""Download, config map and sharded conversion, as tasks."""

# Prefect's types do not follow `quote` and `unmapped`.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false

import logging
import time
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect import unmapped
from prefect.futures import as_completed
from prefect.task_runners import ThreadPoolTaskRunner
from prefect.utilities.annotations import quote

from ..bridge.convert.exporting import plan_export
from ..bridge.convert.importing import prepare_import
from ..bridge.convert.shards import Conversion, default_workers
from ..bridge.hf import hub
from ..bridge.megatron.checkpoint import open_checkpoint
from ..common.text import bytes_done
from ..profiles.cluster import Cluster
from ..profiles.settings import Convert
from ..training.backends.merging import with_base
from .dask import StoredConversion, dask_runner
from .retrying import retryable

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 5


@retryable
def download(location: hub.Location) -> hub.Location:
    """Fetch the pinned commit's config, tokenizer and weights, and no other file."""
    hub.download(location)
    return location


@retryable
def map_import(model: str, destination: Path, options: Convert, force: bool) -> Conversion:
    """Check the destination, download a model, and lay out its checkpoint."""
    return prepare_import(model, destination, options, force=force)


@retryable
def map_checkpoint(
    checkpoint: Path,
    destination: Path,
    options: Convert,
    like: str | None = None,
    iteration: int | None = None,
) -> Conversion:
    """Reverse the plan, and lay out the Hugging Face model."""
    opened = with_base(open_checkpoint(checkpoint, iteration), options)
    return plan_export(opened, destination, options, like)


@retryable
def convert_shard(conversion: Conversion | StoredConversion, index: int) -> int:
    """Write one shard, and return its size."""
    opened = conversion.open() if isinstance(conversion, StoredConversion) else conversion
    opened.write_shard(index)
    return opened.shards[index].nbytes


@retryable
def publish(conversion: Conversion, force: bool) -> Path:
    """Rename the finished folder into place."""
    return conversion.publish(force=force)


def convert(
    conversion: Conversion, options: Convert, cluster: Cluster, *, force: bool = True
) -> None:
    """Write the unfinished shards, each as a task that is retried alone, and publish them."""
    with conversion.claimed(force=force):
        pending = conversion.pending()
        earlier = conversion.nbytes - sum(conversion.shards[index].nbytes for index in pending)
        with _runner(conversion, options, cluster) as (runner, handed):
            done, started = 0, time.monotonic()
            shown = started
            each = {"conversion": unmapped(handed), "index": pending}
            for shard in as_completed(runner.map(convert_shard, each) if pending else []):
                done += shard.result()
                if (now := time.monotonic()) - shown >= _SECONDS_BETWEEN_LINES:
                    shown, text = now, bytes_done(earlier, done, conversion.nbytes, now - started)
                    _log.info("  %s", text, extra={"started": True})
        publish(quote(conversion), force)  # pyright: ignore[reportArgumentType, reportCallIssue]


@contextmanager
def _runner(
    conversion: Conversion, options: Convert, cluster: Cluster
) -> Generator[tuple[Any, Any]]:
    """Yield what runs the shards' tasks, and the conversion in the form that they take it in."""
    if cluster.dask:
        with dask_runner(cluster.dask) as runner:
            yield runner, StoredConversion.of(conversion)
    else:
        with ThreadPoolTaskRunner(options.workers or default_workers()) as runner:
            # Quoted, or Prefect would search every move of the plan for futures.
            yield runner, quote(conversion)
