"""What a recording shows: its claims, what is reused, and what it cannot settle."""

from collections.abc import Iterator

from ...validation.port_record import Claim, Entry, Item, Line, Part, Recording, Risk
from ..generating.target import TargetRepo
from ..spec.schema import Spec
from .contracts import CONTRACTS


def _updating(found: Recording) -> str:
    if found.rate:
        return f"by hand, at the rate `{found.rate}`"
    return "with " + " and ".join(
        f"`{o.name}({o.options})` in {len(o.groups)} group(s)" for o in found.optimizers
    )


def claims(found: Recording) -> Iterator[Claim]:
    """State what the script did, from the data to the step."""
    fields = "; ".join(f"`{way}` as `{found.shapes[name]}`" for name, way in found.fields.items())
    loss = (
        f"It trains on `{'; '.join(found.forward)}`."
        if found.forward
        else f"Its loss cannot be written down: {found.unwritten}."
    )
    said: list[tuple[str, str, str, Line | None]] = [
        ("fields", "fields", f"A batch has {fields}.", found.call),
        ("parameters", "loading", f"Its `{found.name}` has {found.parameters:,} parameters.", None),
        ("forward", "loss", loss, found.call),
        ("accumulation", "loop", f"A step has {found.accumulation} batch(es).", None),
        (
            "clip",
            "loop",
            f"It clips the gradient's norm at {found.clip:g}."
            if found.clip
            else "It does not clip.",
            None,
        ),
        ("scheduled", "loop", f"It updates {_updating(found)}.", found.update),
    ]
    if found.average:
        said.append(
            (
                "average",
                "loop",
                f"It averages its weights, with a decay of {found.average:g}.",
                None,
            )
        )
    for name, topic, text, line in said:
        owner, value = CONTRACTS[topic].owner, getattr(found, name)
        yield Claim(
            about="source", owner=owner, topic=topic, text=text, line=line, probe=name, value=value
        )


def inventory(spec: Spec, found: Recording) -> Iterator[Entry]:
    """List the command and the files of its loop, with what stands for each after."""
    files, command = TargetRepo(spec).files, spec.source_entrypoints.command or ""
    yield Entry(
        kind="train",
        source=command,
        needs=[f"`{file}`" for file in found.loop],
        target=str(files["config"]),
    )
    yield Entry(
        kind="model", source=found.name, needs=["the script's set-up"], target=str(files["model"])
    )
    yield Entry(
        kind="dataset",
        source=", ".join(found.fields.values()),
        needs=["the script's loop"],
        target=str(files["data"]),
    )


def items(found: Recording) -> list[Item]:
    """Say of each part of the script whether it runs as it is."""
    judged = (
        ("loading", "model", f"`{found.name}`", "the script builds it", True),
        (
            "samples",
            "batches",
            f"`{', '.join(found.fields.values())}`",
            "the script's lines make them",
            True,
        ),
        ("loop", "schedule", f"`{', '.join(found.scheduled)}`", "the script's lines set it", True),
        (
            "loss",
            "loss",
            f"`{found.call.file}:{found.call.number}`",
            "`forward` repeats its operations",
            False,
        ),
        ("loop", "optimizer", _updating(found), "the same, over the sharded weights", False),
    )
    return [
        Item(
            owner=CONTRACTS[topic].owner,
            name=name,
            contract=CONTRACTS[topic].text,
            source=has,
            verdict="reusable" if is_reused else "must adapt",
            how=how,
        )
        for topic, name, has, how, is_reused in judged
    ]


def caveats(spec: Spec, found: Recording) -> Iterator[str]:
    """Say what the verdict must."""
    if found.has_dropout:
        yield "dropout was off on both sides"
    if found.untrained:
        yield f"{found.untrained[0]} and any other weight that had no gradient is never trained"
    if found.shares(spec.acceptance.world_size) > 1 and not found.count:
        yield "a batch cannot be cut, so every rank computes all of it"


def risks(found: Recording) -> Iterator[Risk]:
    """Name what lies beyond the recorded steps."""

    def risk(owner: Part, text: str, action: str, *, is_high: bool = False) -> Risk:
        return Risk(
            phase="knowledge",
            owner=owner,
            severity="high" if is_high else "low",
            text=text,
            action=action,
        )

    for line in found.unfollowed:
        text = f"Not ported, as it needs or changes the model: `{line.text}` ({line.file})."
        yield risk(
            "config", text, "Do without it, or repeat it in the plugin's `schedule`.", is_high=True
        )
    if found.carried:
        text = (
            "State is carried from each batch to the next, and never reset, as the script may do."
        )
        yield risk(
            "model", text, "Reset it in the plugin's `forward`, if that matters.", is_high=True
        )
    text = (
        f"The loss and the update are those of the first {len(found.losses)} steps, with any "
        "numbers as they were then. The script's validation, logging and saving do not run."
    )
    yield risk("model", text, "Compare the plugin with a script that changes its loss later on.")
