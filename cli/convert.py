"""`megaferry import` and `megaferry export`."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..common.errors import InputError
from ..common.text import printable, size
from ..profiles.loading import load_profile
from ..profiles.settings import Convert
from .options import Checkpoint, Force, Iteration, Json, Model, Overrides, Profiles
from .output import Result, command
from .progress import Reporter

if TYPE_CHECKING:
    from ..bridge.convert.shards import Conversion

_log = logging.getLogger(__name__)


def import_model(
    model: Model,
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT", help="The folder to write.")],
    profiles: Profiles = None,
    overrides: Overrides = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Convert a Hugging Face model to a Megatron checkpoint."""
    with command(as_json=as_json) as (result, reporter):
        from ..bridge.allocation import returning_large_blocks
        from ..bridge.convert.importing import prepare_import

        options = _options(profiles or (), overrides or ())
        with returning_large_blocks():
            conversion = prepare_import(model, checkpoint, options, force=force)
        _run(conversion, "import", result, reporter, force=force, workers=options.workers)


def export_checkpoint(
    checkpoint: Checkpoint,
    folder: Annotated[Path, Argument(metavar="DIR", help="The folder to write.")],
    like: Annotated[
        str | None,
        Option(metavar="MODEL", help="Take the config and tokenizer from this model."),
    ] = None,
    iteration: Iteration = None,
    shard_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="The largest file, such as 2GB. The default is 5GB."),
    ] = None,
    dtype: Annotated[
        str | None,
        Option(metavar="fp32|bf16|fp16|source", help="Cast the weights. The default keeps each."),
    ] = None,
    adapter: Annotated[
        bool, Option("--adapter", help="Write the adapter that was trained, as peft stores it.")
    ] = False,
    profiles: Profiles = None,
    overrides: Overrides = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Convert a Megatron checkpoint from any tool to a Hugging Face model."""
    with command(as_json=as_json) as (result, reporter):
        from ..bridge.convert.exporting import plan_export
        from ..bridge.megatron import record
        from ..bridge.megatron.checkpoint import open_checkpoint

        flags = {"convert.shard_size": shard_size, "convert.dtype": dtype}
        given = [*(overrides or ()), *(f"{key}={value}" for key, value in flags.items() if value)]
        options = _options(profiles or (), given)
        if adapter and (any(flags.values()) or options.quantize):
            raise InputError(
                "an adapter is one file, in the type that was trained",
                "Leave out --dtype, --shard-size and convert.quantize.",
            )
        if adapter:
            conversion = _adapter_export(checkpoint, iteration, folder, like)
        else:
            # An export needs no `_extra_state`, of which every expert has two.
            opened = replace(open_checkpoint(checkpoint, iteration), items=())
            if (opened.folder / record.BASE).exists():
                from ..training.backends.merging import with_base

                opened = with_base(opened, options)
            conversion = plan_export(opened, folder, options, like)
            del opened  # Its headers are large where there are very many tensors.
        _run(conversion, "export", result, reporter, force=force, workers=options.workers)


def _adapter_export(
    checkpoint: Path, iteration: int | None, folder: Path, base: str | None
) -> "Conversion":
    from ..bridge.megatron.checkpoint import iteration_folder
    from ..training.backends.adapters import plan_adapter_export

    saved = iteration_folder(checkpoint.expanduser().resolve(), iteration)
    return plan_adapter_export(saved, folder, base)


def _options(profiles: Sequence[str], overrides: Sequence[str]) -> Convert:
    profile = load_profile(profiles, overrides)
    if profile.cluster.dask:
        _log.warning("cluster.dask is for the flows, such as convert/default; this converts here")
    return profile.convert


def _run(
    conversion: "Conversion",
    verb: str,
    result: Result,
    reporter: Reporter,
    *,
    force: bool,
    workers: int | None,
) -> None:
    started, total = time.monotonic(), conversion.nbytes
    earlier = len(conversion.shards) - len(conversion.pending())
    path = conversion.run(force=force, workers=workers, progress=reporter.copying(verb, total))
    seconds = time.monotonic() - started
    result.document = {
        "path": str(path),
        "bytes": total,
        "seconds": round(seconds, 3),
        "shards": len(conversion.shards),
        "resumed_shards": earlier,
        "lossy_steps": list(conversion.lossy_steps),
        "warnings": list(conversion.warnings),
    }
    lines = [f"Wrote {size(total)} to {path} in {seconds:.1f} s."]
    lines += [f"{earlier} of {len(conversion.shards)} shards were done already."] if earlier else []
    lines += [f"Lossy step: {step}." for step in conversion.lossy_steps]
    lines += [f"Warning: {warning}." for warning in conversion.warnings]
    result.show = lambda: print(printable("\n".join(lines)))
