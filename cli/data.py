"""`megaferry data`."""

from typing import Annotated, Any

from typer import Option

from ..common.text import bar, counted, printable
from ..profiles.loading import load_profile
from .options import Json, Model, Overrides, Profiles
from .output import command

_MOST_CHARACTERS = 3000


def data(
    model: Model,
    show: Annotated[int, Option(min=0, metavar="N", help="How many samples to show.")] = 3,
    profiles: Profiles = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Show what `train` would learn from data.path. A config and a tokenizer are enough."""
    with command(as_json=as_json) as (result, reporter):
        from ..training.planning.inspection import inspect_data

        profile = load_profile(profiles or (), overrides or ())
        reporter.doing("reading the data")
        found = inspect_data(model, profile, show)
        result.document, result.show = found, lambda: _show(found)


def _show(found: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.text import Text

    from ..training.data.preview import Shown
    from ..validation.reports import wording
    from .tables import say, table

    console = Console()
    # Without colours, marks take their place.
    before, after = ("", "") if console.color_system and not console.no_color else ("⟦", "⟧")

    def marked(text: str) -> Text:
        return Text(f"{before}{text}{after}", "bold green")

    for sample in map(Shown.model_validate, found["samples"]):
        say(wording.sample(sample), "bold")
        runs = sample.compact or sample.parts
        parts = ((_shortened(printable(text)), is_learned) for text, is_learned in runs)
        shown = (marked(text) if is_learned else Text(text, "dim") for text, is_learned in parts)
        console.print(Text.assemble(*shown), end="\n\n", soft_wrap=True)
    if found["samples"]:
        console.print(Text.assemble("What is ", marked("marked"), " counts in the loss.\n"))
    table(_rows(found))
    for warning in found["warnings"]:
        say(f"Warning: {warning}.", "yellow")


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    if (more := len(text) - _MOST_CHARACTERS) <= 0:
        return text
    return f"{text[:half]} [... {more:,} characters ...] {text[-half:]}"


def _rows(found: dict[str, Any]) -> list[tuple[str, str]]:
    counts, packing, held_out = found["counts"], found["packing"], found["validation"]
    learned, split = counts["learned_tokens"], sum(source["split"] for source in found["sources"])
    share, shared = learned / counts["tokens"], held_out["duplicates"]
    images = sum(source["images"] for source in found["sources"])
    rows = {
        "Samples": f"{counts['samples']:,}"
        + f"; {counts['empty_samples']:,} left out with nothing to learn"
        * bool(counts["empty_samples"])
        + f"; {counted(split, 'row')} became several" * bool(split),
        "Tokens": f"{counts['tokens']:,}, of which {learned:,} are learned ({share:.0%})",
        "Images": f"{images:,}" * bool(images),
        "Lengths": ", ".join(f"{name} {length:,}" for name, length in found["lengths"].items()),
        "Cut": f"train.seq_len={packing['seq_len']} cuts {counted(packing['cut_tokens'], 'token')} "
        f"from {counted(counts['cut_samples'], 'sample')}",
        "Packs": f"{packing['sequences']:,}, filled to {bar(packing['filled'])}",
        "Stops at": ", ".join(found["stop_tokens"]),
        "Validation": f"{counted(held_out['samples'], 'sample')}, of which {shared:,} "
        f"{'is' if shared == 1 else 'are'} trained on too" * bool(held_out["samples"]),
    }
    return [(name, text) for name, text in rows.items() if text]
