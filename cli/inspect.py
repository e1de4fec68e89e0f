"""`megaferry inspect`."""

import shlex
from pathlib import Path
from typing import Any

from ..common.text import size
from ..profiles.loading import load_profile
from .options import Json, Model, Overrides, Profiles
from .output import command


def inspect(
    model: Model, profiles: Profiles = None, overrides: Overrides = None, as_json: Json = False
) -> None:
    """Show how a model would be converted (config.json is enough), or what a checkpoint holds."""
    with command(as_json=as_json) as (result, _):
        from ..bridge.convert.inspection import inspect_model

        found = inspect_model(model, load_profile(profiles or (), overrides or ()).convert)
        result.document, result.show = found.document, lambda: _show(found.document)
        if found.refusal:
            raise found.refusal


def _show(found: dict[str, Any]) -> None:
    from .tables import say, table

    say(f"{found['model']}\n", "bold")
    if checkpoint := found.get("checkpoint"):
        table(_held(checkpoint))
    else:
        table(
            [(f["name"], f["fate"], f["reason"]) for f in found["fields"]], "Field", "Fate", "Why"
        )
    if tensors := found.get("tensors"):
        table(
            [(f"{t['count']:,}", t["fate"], t["reason"]) for t in tensors], "Tensors", "Fate", "Why"
        )
    if not {"checkpoint_bytes", "family"} <= found.keys():
        return
    estimate = "" if tensors or checkpoint else ", estimated from the config alone"
    vision = found.get("vision")
    uncounted = ", without the tower, whose size the weights tell" if vision and not tensors else ""
    fitting = (f"{kind} {', '.join(map(str, sizes))}" for kind, sizes in found["layouts"].items())
    table(
        [
            ("Family", f"{vision}, around {found['family']}" if vision else found["family"]),
            ("Parameters", f"{found['parameters']:,}{uncounted}"),
            ("Disk", f"{size(found['checkpoint_bytes'])} for the checkpoint{estimate}"),
            ("Layouts", "; ".join(fitting)),
            *(("Lossy step", step) for step in found["lossy_steps"]),
        ]
    )
    launch = found["megatron_lm"]
    if vision:
        say(
            "Megatron-LM's scripts take text models alone. For a checkpoint that the command below "
            "loads, import it with --set convert.text_only=true.\n",
            "yellow",
        )
    if launch["layer_spec"]:
        say(
            "Stock Megatron-LM would load this model and compute something else, or fail. It needs "
            f"the layer spec {launch['layer_spec']}, so install megaferry beside it.\n",
            "yellow",
        )
    say("In Megatron-LM, with your own flags for data and training:", "bold")
    start = shlex.quote(str(Path(found["model"]).parent)) if checkpoint else "CHECKPOINT"
    say(f"{launch['command']} --pretrained-checkpoint {start}")


def _held(checkpoint: dict[str, Any]) -> list[tuple[str, str]]:
    parts = [f"weights in {checkpoint['dtype']}"] * checkpoint["has_weights"]
    parts += [f"an {part}" for part in ("optimizer", "adapter") if checkpoint[f"has_{part}"]]
    source = checkpoint["source"]
    rows = {
        "Holds": f"{', '.join(parts)}, as {checkpoint['format']}",
        "From": f"{source}{', and trained since' * checkpoint['trained']}"
        if source
        else "another tool",
        "Iterations": ", ".join(checkpoint["iterations"]),
        "Flags": checkpoint["flags_file"],
    }
    return [(name, text) for name, text in rows.items() if text]
