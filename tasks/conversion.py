"""Download, config map and sharded conversion, as tasks."""

from pathlib import Path

from prefect import unmapped
from prefect.utilities.annotations import quote

from ..bridge import hub
from ..bridge.checkpoint import open_checkpoint
from ..bridge.conversion import Conversion, default_workers
from ..bridge.exporting import plan_export
from ..bridge.importing import plan_import
from ..bridge.source import open_source
from ..profiles.settings import Convert
from ..validation.evidence import Findings
from .retrying import retryable


@retryable
def download(location: hub.Location) -> hub.Location:
    """Fetch the pinned commit's config, tokenizer and weights, and no other file."""
    hub.download(location)
    return location


@retryable
def map_config(location: hub.Location, destination: Path, options: Convert) -> Conversion:
    """Map the config, prove the plan, and lay out the checkpoint."""
    return plan_import(open_source(location, options), destination, options)


@retryable
def map_checkpoint(checkpoint: Path, destination: Path, options: Convert) -> Conversion:
    """Reverse the plan, and lay out the Hugging Face model."""
    return plan_export(open_checkpoint(checkpoint), destination, options)


@retryable
def convert_shard(conversion: Conversion, index: int) -> None:
    """Write one shard."""
    conversion.write_shard(index)


@retryable
def publish(conversion: Conversion) -> Path:
    """Rename the finished folder into place."""
    return conversion.publish()


def convert(conversion: Conversion, options: Convert) -> Findings:
    """Write the unfinished shards, each as a task that is retried alone, and publish them."""
    # Quoted, or Prefect would search every move of the plan for futures.
    whole, workers = quote(conversion), options.workers or default_workers()
    with conversion.claimed(force=True):
        pending = conversion.pending()
        for first in range(0, len(pending), workers):
            shards = convert_shard.map(unmapped(whole), pending[first : first + workers])  # pyright: ignore
            shards.wait()
            shards.result()
        publish(whole)  # pyright: ignore[reportArgumentType, reportCallIssue]
    return Findings()
