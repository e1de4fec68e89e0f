"""A conversion alone, in either direction, on this machine or on a cluster."""

import time
from functools import partial
from pathlib import Path

from ..bridge.convert.shards import Conversion
from ..common.errors import InputError
from ..common.text import size
from ..profiles.loading import load_profile
from ..tasks import conversion as tasks
from ..tasks.reporting import summarize
from ..tasks.stages import stage
from ..tasks.tracking.tracker import tracked
from ..validation.reports.rendering import as_markdown
from .job import job


@job
def convert(
    checkpoint: str,
    model: str | None = None,
    out: str | None = None,
    like: str | None = None,
    iteration: int | None = None,
    profiles: list[str] | None = None,
    overrides: list[str] | None = None,
    force: bool = False,
) -> Path:
    """Import `model` as `checkpoint`, or export `checkpoint` to `out`. It runs no gate.

    Args:
        checkpoint: The Megatron checkpoint that is written or read.
        model: To import: a Hub id, with an optional `@revision`, or a folder.
        out: To export: the Hugging Face folder to write.
        like: For an export, a model with the config and tokenizer that the checkpoint lacks.
        iteration: For an export, which iteration. The default is the latest.
        profiles: Names of shipped profiles, or YAML files. Later ones win.
        overrides: Settings as `KEY=VALUE`. They win over the profiles.
        force: Replace what the destination holds.
    """
    profile = load_profile(profiles or (), overrides or ())
    if model and not (out or like or iteration is not None):
        lay_out = partial(tasks.map_import, model, Path(checkpoint), profile.convert, force)
    elif out and not model:
        lay_out = partial(
            tasks.map_checkpoint, Path(checkpoint), Path(out), profile.convert, like, iteration
        )
    else:
        raise InputError(
            "this is neither an import nor an export",
            "Give `checkpoint` with either `model`, or `out` and perhaps `like` and `iteration`.",
        )
    conversion: Conversion = stage("config map", lay_out)
    source, written = model or checkpoint, conversion.staging.destination
    with tracked(f"convert {source}", source, profile) as tracker:
        started = time.monotonic()
        write = partial(tasks.convert, conversion, profile.convert, profile.cluster, force=force)
        stage("import" if model else "export", write)
        seconds = time.monotonic() - started
        tracker.log_metrics({"bytes": conversion.nbytes, "seconds": seconds}, 0)
        tracker.end("FINISHED")
        lines = [f"Wrote {size(conversion.nbytes)} to {written} in {seconds:.1f} s."]
        lines += [f"Lossy step: {step}." for step in conversion.lossy_steps]
        summarize("\n\n".join(map(as_markdown, lines)), tracker)
    return written
