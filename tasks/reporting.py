"""The last task of a flow: conclude, write the reports, and log them."""

from ..validation.evidence import Evidence, Findings
from .retrying import retryable
from .run_folder import RunFolder
from .tracking import Tracker


@retryable
def report(
    findings: Findings, required: tuple[str, ...], model: str, folder: RunFolder, tracker: Tracker
) -> Evidence:
    """Give the findings their verdict, and store them in the run folder and in MLflow."""
    from ..validation.reports.pages import REPORT, write_reports

    outputs = {"checkpoint": folder.megatron, "trained": folder.trained, "hf": folder.hf}
    outputs["adapter"] = folder.adapter
    if findings.train is None:  # They would be an earlier run's.
        outputs = {"checkpoint": folder.megatron}
    paths = {name: str(path) for name, path in outputs.items() if path.exists()}
    evidence = Evidence.conclude(
        findings,
        required,
        model=model,
        stages=folder.stages,
        paths=paths | {"report": str(folder.path / REPORT)},
        mlflow=tracker.tracking,
    )
    tracker.log_evidence(evidence, write_reports(evidence, folder.path))
    if evidence.mlflow != tracker.tracking:
        evidence = evidence.model_copy(update={"mlflow": None})
        write_reports(evidence, folder.path)
    return evidence
