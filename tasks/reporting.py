"""The last task of a flow: conclude, write the reports, and log them."""

from pathlib import Path

from prefect.artifacts import create_markdown_artifact

from ..validation.evidence import Evidence, Findings
from ..validation.reports.files import REPORT, VERIFICATION_REPORT
from .retrying import retryable
from .runs.folder import RunFolder
from .stages import stage
from .tracking import run_record
from .tracking.tracker import Tracker


def report(
    findings: Findings, required: tuple[str, ...], model: str, folder: RunFolder, tracker: Tracker
) -> Evidence:
    """Give the findings their verdict, and store them in the run folder, MLflow and Prefect."""
    stored: list[Evidence] = []
    # It returns nothing, since a failed verdict is not this stage's failure.
    stage(
        "report", lambda: stored.append(record_evidence(findings, required, model, folder, tracker))
    )
    # Outside the task, or the flow run's page would fold the summary away.
    summarize((folder.path / VERIFICATION_REPORT).read_text(), tracker)
    return stored[0]


@retryable
def record_evidence(
    findings: Findings, required: tuple[str, ...], model: str, folder: RunFolder, tracker: Tracker
) -> Evidence:
    """Conclude, and store the evidence."""
    outputs = {"checkpoint": folder.megatron, "trained": folder.trained, "hf": folder.hf}
    outputs["adapter"] = folder.adapter
    if findings.train is None:  # They would be an earlier run's.
        outputs = {"checkpoint": folder.megatron}
    paths = {name: str(path) for name, path in outputs.items() if _is_written(folder, path)}
    paths["report"] = str(folder.path / REPORT)
    findings += Findings(warnings=folder.warnings())
    evidence = Evidence.conclude(findings, required, model=model, stages=folder.stages, paths=paths)
    return store_evidence(evidence, folder.path, tracker)


def _is_written(folder: RunFolder, output: Path) -> bool:
    return output.exists() if output == folder.trained else bool(folder.own_files(output))


def store_evidence(evidence: Evidence, folder: Path, tracker: Tracker) -> Evidence:
    """Write the reports and log them. If MLflow fails, keep what `megaferry upload` needs."""
    from ..validation.reports.pages import write_reports

    tracker.reconnect()
    evidence = evidence.model_copy(update={"mlflow": tracker.tracking})
    files = write_reports(evidence, folder)
    # Before MLflow has it, so that a kill leaves it waiting for an upload.
    tracker.run_record.write(folder)
    evidence = evidence.model_copy(update={"warnings": Evidence.read(folder).warnings})
    tracker.log_evidence(evidence, files)
    if tracker.store:
        (folder / run_record.FILE).unlink()
    elif evidence.mlflow:
        write_reports(evidence := evidence.model_copy(update={"mlflow": None}), folder)
    return evidence


def summarize(markdown: str, tracker: Tracker) -> None:
    """Attach a summary to the flow run, which leads to the MLflow run."""
    if tracker.link:
        where = f"[Open the evidence in MLflow]({tracker.link})"
    elif tracking := tracker.tracking:
        where = f"MLflow run `{tracking.run_id}` in `{tracking.tracking_uri}`"
    else:
        where = "MLflow could not be reached; `megaferry upload` sends the evidence later."
    key = f"{tracker.run_record.tags['job']}-summary"
    create_markdown_artifact(f"{where}\n\n{markdown}", key, tracker.run_record.name)
