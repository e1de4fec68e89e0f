"""`megaferry plan`."""

from typing import Any

from ..common.text import duration, size
from .options import Json, Model, Out, Overrides, Profiles
from .output import command


def plan(
    model: Model,
    out: Out = None,
    profiles: Profiles = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Say what `train` would do and cost. A config.json alone is enough."""
    with command(as_json=as_json) as (result, _):
        from ..tasks.preflight.request import Request
        from ..training.planning.forecast import forecast

        request = Request.of(model, out, profiles, overrides)
        folder = request.folder("RUN")
        found = forecast(
            model, request.profile(), output=folder.trained, workspace=folder.workspace
        )
        result.document, result.show = found, lambda: _show(found)


def _show(found: dict[str, Any]) -> None:
    from ..bridge.megatron.layouts import Layout
    from ..training.planning.fitting import gibibytes
    from ..training.planning.forecast import UTILIZATION
    from .tables import say, table

    layout, place = Layout(**found["layout"]), "GPU" if found["gpus_used"] else "CPU rank"
    needed, room = (gibibytes(found[f"{n}_bytes_per_gpu"]) for n in ("memory", "available"))
    verdict, style = ("It fits", "bold green") if found["fits"] else ("It does not fit", "bold red")
    say(f"{verdict}: each {place} needs about {needed}, and has {room}.\n", style)
    parts = (f"{name} {gibibytes(count)}" for name, count in found["memory_bytes"].items() if count)
    steps, epochs, hours, disk = (found[n] for n in ("steps", "epochs", "hours", "disk_bytes"))
    rows = {
        "Layout": f"{layout}, on {layout.ranks:,} {place}{'s' * (layout.ranks > 1)}",
        "Why": found["reason"],
        "Memory": ", ".join(parts),
        "Length": steps
        and f"{steps:,} steps, {found['tokens']:,} tokens"
        + (f", {epochs:g} epochs" if epochs else ""),
        "Disk": f"{size(found['checkpoint_bytes'])} for a checkpoint"
        + (f", {size(disk)} for the whole run" if disk else ""),
        "Time": hours and f"about {duration(hours * 3600)}, at {UTILIZATION:.0%} of the peak",
    }
    table([(name, text) for name, text in rows.items() if text])
    if others := found["alternatives"]:
        listed = (
            (str(Layout(**o["layout"])), gibibytes(o["memory_bytes_per_gpu"])) for o in others
        )
        table(listed, "Other layouts that fit", "Memory")
    if found["sbatch"]:
        say(found["sbatch"], "dim")
    for warning in found["warnings"]:
        say(f"Warning: {warning}.", "yellow")
