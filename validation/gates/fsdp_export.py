"""The `export` gate under FSDP2: the exported files, loaded again, are the trained model."""

import re
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from ...bridge.convert.exporting import widening
from ...common.device import device
from ...training.backends.fsdp2.building import is_text_only, model_of
from ...training.backends.fsdp2.causal import CausalLM
from ...training.backends.fsdp2.exporting import WEIGHTS, export_dtype, gathered, source_dtype
from ...training.backends.fsdp2.learner import first_loss
from ...training.backends.fsdp2.saving import SAVED_LOSS, SavedLoss
from ...training.job import Job
from ...training.objectives import objective_of
from ...training.plugins.contracts import unwrapped
from ..evidence import FailedCase, Findings, Location, judged

# Relative to the loss, or to 1 if that is smaller. Half precision has about two digits.
_FULL_LIMIT, _HALF_LIMIT = 1e-4, 2e-2


def check_export(
    job: Job, iteration: Path, exported: Path, recheck_command: str, adapter: Path | None = None
) -> Findings:
    """Compare each tensor with the iteration's, and each loss with that of the sharded model."""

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
    trained = gathered(job, iteration).state_dict()
    # What a ported script carries from batch to batch is no weight, and is not exported.
    carried = {name: t for name, t in trained.items() if re.fullmatch(r"carried\d+", name)}
    model.load_state_dict(carried, strict=False)
    found = model.state_dict()
    differing = [
        name
        for name, tensor in trained.items()
        if name not in found
        or not any(found[name].equal(t.to(found[name].dtype)) for t in (tensor, tensor.to(dtype)))
    ]
    cases = [case(f"the exported {name} is not the trained one", name) for name in differing]

    saved = SavedLoss.model_validate_json((iteration / SAVED_LOSS).read_bytes())
    exact = dtype == torch.float32 and job.profile.train.precision == "fp32"
    limit, objective = _FULL_LIMIT if exact else _HALF_LIMIT, objective_of(job)
    errors: dict[str, float] = {}

    @torch.no_grad()
    def compare(metric: str, what: str, loaded: nn.Module) -> None:
        loss = first_loss(job, objective, loaded.to(device()).eval(), saved.rows)
        errors[metric] = abs(loss - saved.loss) / max(1, abs(saved.loss))
        if not errors[metric] <= limit:
            cases.append(case(f"the {what}'s loss is {loss:.6g}, and the ranks' {saved.loss:.6g}"))

    compare("loss_error", "export", model)
    metrics = {"differing_tensors": len(differing), "tensors": len(trained)}
    del model, found, trained
    if adapter:
        compare("adapter_loss_error", "adapter", _with_adapter(job, adapter))
    rounded = f"the fp32 master weights are rounded to {str(dtype).removeprefix('torch.')}"
    limits = dict.fromkeys(errors, limit) | {"differing_tensors": 0}
    gate = judged("export", cases, errors | metrics, limits)
    if dtype != torch.float32:
        return gate + Findings(lossy_steps=[rounded])
    source = None if job.profile.convert.dtype else source_dtype(job)
    return gate + Findings(warnings=widening(source, "float32") if source else [])


def _reloaded(job: Job, exported: Path) -> nn.Module:
    if not job.profile.model.model_id:
        (loaded := CausalLM.from_pretrained(exported)).add_predictors(
            exported, job.prediction_depths
        )
        return loaded
    model = model_of(job)
    unwrapped(model).load_state_dict(torch.load(exported / WEIGHTS, weights_only=True))
    return model


def _with_adapter(job: Job, adapter: Path) -> nn.Module:
    import peft

    model = CausalLM.from_pretrained(
        job.checkpoint, text_only=is_text_only(job), context=job.profile.train.context
    )
    if job.added_tokens:
        model.add_tokens(job.added_tokens, job.vocabulary)
    model.model = cast("Any", peft.PeftModel).from_pretrained(model.model, adapter)
    return model
