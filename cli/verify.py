"""`megaferry verify`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..profiles.errors import InputError
from ..profiles.loading import load_profile
from .options import Checkpoint, Force, Iteration, Json, Model, Overrides, Profiles
from .output import command


def verify(
    model: Model,
    checkpoint: Checkpoint,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where the reports go. The default is under MEGAFERRY_HOME."),
    ] = None,
    iteration: Iteration = None,
    profiles: Profiles = None,
    overrides: Overrides = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Prove that a Megatron checkpoint from any tool is the same model as MODEL."""
    with command(as_json=as_json) as (result, reporter):
        from ..bridge import hub
        from ..bridge.checkpoint import open_checkpoint
        from ..bridge.source import open_source, read_config
        from ..training.job import choose_layout
        from ..validation.evidence import VERIFICATION, Evidence
        from ..validation.subject import Subject, recheck_command
        from .evidence import present

        profile = load_profile(profiles or (), overrides or ())
        opened, location = open_checkpoint(checkpoint, iteration), hub.locate(model)
        choose_layout(read_config(location, profile.convert).architecture, profile)
        folder = _folder(out, [location.folder, opened.folder], force=force)
        source = open_source(location, profile.convert).check()
        again = recheck_command(str(location), opened.folder, profile)

        reporter.doing("verify: loading Megatron-Core and transformers")
        from ..validation import verification
        from ..validation.reports.pages import REPORT, write_reports

        subject = Subject(source, opened, profile, again)
        findings = verification.verify(subject, lambda gate: reporter.doing(f"verify: {gate}"))
        paths = {"report": str(folder / REPORT)}
        evidence = Evidence.conclude(findings, VERIFICATION, model=location.name, paths=paths)
        write_reports(evidence, folder)
        present(evidence, result)


def _folder(out: Path | None, sources: list[Path], *, force: bool) -> Path:
    """Choose the reports' folder. They may replace an earlier verification's, but no run's."""
    from ..profiles.home import home
    from ..tasks.run_folder import key
    from ..validation.evidence import FILE, Evidence

    folder = (out or home() / "runs" / f"verify-{key(sources)[:8]}").expanduser().resolve()
    if inside := next((source for source in sources if folder.is_relative_to(source)), None):
        raise InputError(f"{folder} lies in {inside}, which is only read", "Give another --out.")
    if not next(path for path in (folder, *folder.parents) if path.exists()).is_dir():
        raise InputError(f"{folder} is no folder", "Give another --out.")
    if not force and (folder / FILE).exists() and Evidence.read(folder).stages:
        raise InputError(
            f"{folder} holds the evidence of a whole run",
            "Give another --out, or --force to replace it.",
        )
    return folder
