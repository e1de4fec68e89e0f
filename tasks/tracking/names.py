"""What a flow's run is called, in Prefect and in MLflow."""

from importlib.resources import files
from pathlib import Path

from prefect.context import FlowRunContext
from prefect.runtime import flow_run

from ...common.secrets import redacted

_LONGEST = 80
#: The lists from which Prefect makes up a name's two words.
_WORDS = (
    ("adjective", "adjective_near", "noun_adjective", "prefix", "size"),
    ("animal", "animal_breed", "animal_legendary"),
)


def typed_name() -> str | None:
    """Return the name that somebody gave this run of a deployment. Prefect does not record that."""
    context = FlowRunContext.get()
    if not (context and context.flow_run and context.flow_run.deployment_id):
        return None
    words, lists = context.flow_run.name.split("-"), files("coolname.data")
    is_made_up = len(words) == len(_WORDS) and all(
        any(word in (lists / f"{name}.txt").read_text().split() for name in names)
        for word, names in zip(words, _WORDS, strict=True)
    )
    return None if is_made_up else context.flow_run.name


def what_differs() -> str:
    """Return the end of a name: the run's profiles and settings, briefly."""
    given = flow_run.parameters
    profiles = (Path(profile).stem for profile in given.get("profiles") or ())
    pairs = (redacted(override).partition("=") for override in given.get("overrides") or ())
    settings = (f"{key.rpartition('.')[2]}={value.rpartition('/')[2]}" for key, _, value in pairs)
    words = ", ".join([*profiles, *settings])
    return f" ({words if len(words) <= _LONGEST else words[:_LONGEST] + '...'})" * bool(words)
