"""The last task of a flow: conclude, write the reports, and log them."""

from pathlib import Path

from prefect.artifacts import create_markdown_artifact

from ..validation.evidence import Evidence, Findings
from .retrying import retryable
from .runs.folder import RunFolder
from .tracking import run_record
from .tracking.tracker import Tracker


def report(
    findings: Findings, required: tuple[str, ...], model: str, folder: RunFolder, tracker: Tracker
) -> Evidence:
    """Give the findings their verdict, and store them in the run folder, MLflow and Prefect."""
    from ..validation.reports.pages import VERIFICATION_REPORT

    evidence = record_evidence(findings, required, model, folder, tracker)
    # Outside the task, or the flow run's page would fold the summary away.
    summarize((folder.path / VERIFICATION_REPORT).read_text(), tracker)
    return evidence


@retryable
def record_evidence(
    findings: Findings, required: tuple[str, ...], model: str, folder: RunFolder, tracker: Tracker
) -> Evidence:
    """Conclude, and store the evidence."""
    from ..validation.reports.pages import REPORT

    outputs = {"checkpoint": folder.megatron, "trained": folder.trained, "hf": folder.hf}
    outputs["adapter"] = folder.adapter
    if findings.train is None:  # They would be an earlier run's.
        outputs = {"checkpoint": folder.megatron}
    paths = {name: str(path) for name, path in outputs.items() if path.exists()}
    paths["report"] = str(folder.path / REPORT)
    evidence = Evidence.conclude(findings, required, model=model, stages=folder.stages, paths=paths)
    return store_evidence(evidence, folder.path, tracker)


def store_evidence(evidence: Evidence, folder: Path, tracker: Tracker) -> Evidence:
    """Write the reports and log them. If MLflow fails, keep what `megaferry upload` needs."""
    from ..validation.reports.pages import write_reports

    evidence = evidence.model_copy(update={"mlflow": tracker.tracking})
    tracker.log_evidence(evidence, write_reports(evidence, folder))
    if not tracker.failure:
        (folder / run_record.FILE).unlink(missing_ok=True)
        return evidence
    tracker.run_record.write(folder)
    if evidence.mlflow:
        evidence = evidence.model_copy(update={"mlflow": None})
        write_reports(evidence, folder)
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
