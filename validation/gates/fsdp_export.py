"""The `export` gate under FSDP2: the exported files, loaded again, are the trained model."""

from pathlib import Path

import torch
from torch import nn

from ...training.backends.fsdp2.building import device, fields_of, model_of
from ...training.backends.fsdp2.causal import CausalLM
from ...training.backends.fsdp2.exporting import WEIGHTS, export_dtype, gathered
from ...training.backends.fsdp2.saving import SAVED_LOSS, SavedLoss
from ...training.backends.seeding import seed_all
from ...training.job import Job
from ...training.plugins.contracts import output_of, unwrapped
from ...training.rank import feeds_of
from ..evidence import FailedCase, Findings, Location, judged

# Relative to the loss, or to 1 if that is smaller. Half precision has about two digits.
_FULL_LIMIT, _HALF_LIMIT = 1e-4, 2e-2


def check_export(job: Job, iteration: Path, exported: Path, recheck_command: str) -> Findings:
    """Compare each tensor with the iteration's, and the loss with that of the sharded model."""

    def case(symptom: str, tensor: str | None = None) -> FailedCase:
        return FailedCase(
            gate="export",
            owner="model",
            location=Location(tensor=tensor),
            symptom=symptom,
            fix_actions=["Keep all that the model learns in its state_dict, then export again."],
            recheck_command=recheck_command,
        )

    dtype, model = export_dtype(job), _reloaded(job, exported)
    found, trained = model.state_dict(), gathered(job, iteration).state_dict()
    differing = [
        name
        for name, tensor in trained.items()
        if name not in found
        or not any(found[name].equal(t.to(found[name].dtype)) for t in (tensor, tensor.to(dtype)))
    ]
    cases = [case(f"the exported {name} is not the trained one", name) for name in differing]

    saved_loss = SavedLoss.model_validate_json((iteration / SAVED_LOSS).read_bytes())
    fields = fields_of(feeds_of(job)[0].at(1), slice(saved_loss.rows))
    seed_all(job.profile.train.seed)
    with torch.no_grad():
        loss = output_of(model.to(device()).eval()(**fields)).loss.item()
    error = abs(loss - saved_loss.loss) / max(1, abs(saved_loss.loss))
    exact = dtype == torch.float32 and job.profile.train.precision == "fp32"
    limit = _FULL_LIMIT if exact else _HALF_LIMIT
    if not error <= limit:
        cases.append(case(f"the export's loss is {loss:.6g}, and the ranks' {saved_loss.loss:.6g}"))
    metrics = {"loss_error": error, "differing_tensors": len(differing), "tensors": len(trained)}
    rounded = f"the fp32 master weights are rounded to {str(dtype).removeprefix('torch.')}"
    gate = judged("export", cases, metrics, {"loss_error": limit, "differing_tensors": 0})
    return gate + Findings(lossy_steps=[] if dtype == torch.float32 else [rounded])


def _reloaded(job: Job, exported: Path) -> nn.Module:
    if not job.profile.model.model_id:
        return CausalLM.from_pretrained(exported)
    model = model_of(job)
    unwrapped(model).load_state_dict(torch.load(exported / WEIGHTS, weights_only=True))
    return model
