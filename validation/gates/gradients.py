"""The `gradients` gate: one backward pass on both sides, mapped through the plan."""

# Megatron-Core and transformers are not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ...bridge.components import LANGUAGE
from ...bridge.model.live import stream_live
from ...bridge.plan import Plan
from ..evidence import Findings, judged, skipped, within
from ..models import memory
from ..models.image_probe import image_probes
from ..models.megatron_model import open_megatron_model
from ..models.probes import make_probes
from ..models.reference import open_reference
from ..models.routing import Routing
from ..models.trace import FLOOR, IN_FP64, MARGIN, Expectation
from ..subject import RECONVERT, Subject, weight_behind

_TOKENS = 48
# Gradients pass through the model twice, so their cap is wider than that of activations.
_CAP = 5e-3
# A gradient this far below the largest is compared as if it were that large. Some, such as that of
# a key's bias, are zero but for rounding.
_NEGLIGIBLE = 1e-3


class _Expected(NamedTuple):
    gradient: Tensor
    noise: float


def check(subject: Subject) -> Findings:
    """Compare the gradient of every weight, under Hugging Face's names."""
    needed, available = memory.needed(subject, memory.BACKWARD), memory.available(subject)
    if needed > available:
        sizes = f"{needed / 2**30:,.1f} GiB, and {available / 2**30:,.1f} GiB are available"
        return skipped("gradients", f"a backward pass needs {sizes}", for_now=True)
    # One image brings a gradient to the tower, and its words one to all the rest.
    seen, _ = image_probes(subject, most=1)
    batch = Expectation(seen or [make_probes(subject)[0][0].shortened(_TOKENS)])
    plan, figures, is_noise = _compare(subject, batch, torch.float32)
    notes: list[str] = []
    if is_noise and not all(within(*pair) for pair in figures.values()) and 2 * needed <= available:
        plan, figures, _ = _compare(subject, Expectation(batch.probes), torch.float64)
        notes.append(IN_FP64)

    failing = [name for name, pair in figures.items() if not within(*pair)]
    worst = max(failing or figures, key=lambda name: _excess(*figures[name]))
    error, limit = figures[worst]
    weight = weight_behind(plan, worst) if worst in plan.hf_shapes else None
    case = subject.case(
        "gradients",
        f"{len(failing)} gradients differ, most of all that of {worst} "
        f"(relative error {error:.2g}, limit {limit:.2g})",
        "If the logits gate failed too, fix that first: it names where the fault begins.",
        RECONVERT,
        location=subject.place_of(weight.key, weight.layer) if weight else None,
    )
    metrics = {
        "relative_error": error,
        "differing_gradients": len(failing),
        "tensors": len(figures),
    }
    limits = {"relative_error": limit, "differing_gradients": 0}
    return judged("gradients", [case] if failing else [], metrics, limits, notes)


def _compare(
    subject: Subject, batch: Expectation, dtype: torch.dtype
) -> tuple[Plan, dict[str, tuple[float, float]], bool]:
    """Return the plan, each gradient's error and limit, and whether rounding explains them all."""
    expected, names = _reference_gradients(subject, batch, dtype)
    plan = subject.source.config.plan(names, loaded=True)
    largest = max(_rms(found.gradient) for found in expected.values())

    figures: dict[str, tuple[float, float]] = {}
    is_noise = True
    with open_megatron_model(subject, dtype) as megatron:
        _loss(megatron.run_beside(batch, Routing())[0][0], batch).backward()
        for parameter in megatron.model.parameters():
            gradient = parameter.grad
            parameter.data = torch.zeros_like(parameter) if gradient is None else gradient
        for buffer in megatron.model.buffers():
            buffer.zero_()
        for name, gradient in stream_live(megatron.model, plan, shifted=False):
            if wanted := expected.pop(name, None):
                scale = max(_rms(wanted.gradient), _NEGLIGIBLE * largest, 1e-30)
                error = _rms(gradient.cpu() - wanted.gradient) / scale
                limit = MARGIN * wanted.noise / scale + FLOOR
                figures[name] = error, min(_CAP, limit)
                is_noise &= within(error, limit)
    figures |= dict.fromkeys(expected, (math.nan, _CAP))  # Weights that the plan never reached.
    return plan, figures, is_noise


def _reference_gradients(
    subject: Subject, batch: Expectation, dtype: torch.dtype
) -> tuple[dict[str, _Expected], dict[str, None]]:
    """Return each weight's gradient with its noise, and the names of all the model's tensors."""
    with open_reference(subject, dtype) as reference:
        model = reference.model
        rename = LANGUAGE.own_name if subject.source.config.text_only else str
        weights = {new: p for name, p in model.named_parameters() if (new := rename(name))}
        names = dict.fromkeys(filter(None, map(rename, model.state_dict())))
        model.requires_grad_(True)
        plain, nudged = reference.run_with_noise_baseline(batch)
        derive = partial(torch.autograd.grad, inputs=[*weights.values()], materialize_grads=True)
        gradients = derive(_loss(plain, batch), retain_graph=True)
        noisy = derive(_loss(nudged, batch))
        pairs = zip(weights, gradients, noisy, strict=True)
        expected = {name: _Expected(a.cpu(), _rms(a - b)) for name, a, b in pairs}
        del model, weights, derive, plain, nudged, noisy, pairs
    return expected, names


def _loss(logits: Tensor, batch: Expectation) -> Tensor:
    return cross_entropy(logits[:-1], batch.probes[0].ids[1:].to(logits.device))


def _rms(tensor: Tensor) -> float:
    return float(tensor.square().mean().sqrt())


def _excess(error: float, limit: float) -> float:
    return math.inf if math.isnan(error / limit) else error / limit
