"""`megaferry eval`."""

from typing import Annotated, Any

from typer import Argument

from ..common.text import counted, printable
from ..profiles.loading import load_profile
from .options import Json, Overrides, Profiles
from .output import command


def evaluate(
    model: Annotated[
        str,
        Argument(metavar="MODEL|CHECKPOINT", help="A Hub id, a folder or a Megatron checkpoint."),
    ],
    profiles: Profiles = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Give the loss on data.path, counted as train.recipe counts it."""
    with command(as_json=as_json) as (result, reporter):
        from ..validation.evaluation.loss import evaluate_loss

        profile = load_profile(profiles or (), overrides or ())
        reporter.doing("evaluating")
        found = evaluate_loss(model, profile)
        result.document, result.show = found, lambda: _show(found)


def _show(found: dict[str, Any]) -> None:
    loss, perplexity = (
        float("nan") if found[name] is None else found[name] for name in ("loss", "perplexity")
    )
    lines = [
        f"Loss {loss:.4f}, perplexity {perplexity:,.2f}, over {counted(found['tokens'], 'token')}."
    ]
    print(printable("\n".join([*lines, *(f"Warning: {text}." for text in found["warnings"])])))
