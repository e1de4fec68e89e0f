"""The `prediction` gate: Megatron-Core's multi-token-prediction layers against transformers'."""

# Megatron-Core and transformers are not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUnknownLambdaType=false

from math import prod
from typing import Any

import torch
from torch import Tensor

from ...bridge.model.build import build_chunks, single_rank
from ...bridge.model.live import fill_from_store, to_torch
from ...bridge.model.loading import sharded_tensors
from ...bridge.plan import Plan
from ...bridge.tensors import read
from ...common.device import device
from ...training.backends.fsdp2.prediction import Predictor
from ...training.backends.megatron.prediction import first_weights
from ..evidence import Findings, Location, judged, skipped, within
from ..models import memory
from ..models.megatron_model import config_for
from ..models.pretrained import config_of
from ..models.trace import CAP, FLOOR, MARGIN, nudged, relative_error
from ..subject import RECONVERT, Subject

_TOKENS = 64


def has_layers(subject: Subject) -> bool:
    """Tell whether the source has such layers, of a family that runs them."""
    return bool(subject.source.config.prediction_depths(subject.source.plan.carried))


@torch.no_grad()
def check(subject: Subject) -> Findings:
    """Give both sides the same hidden states and embeddings, so that neither needs its model."""
    source = subject.source
    plan = source.config.plan_with_prediction(source.store.tensors)
    own = {name: info for name, info in source.store.tensors.items() if name in plan.predicting.hf}
    if problems := plan.predicting.mismatches(own):
        return skipped("prediction", "in the source, {} {}".format(*next(iter(problems.items()))))
    if not subject.checkpoint.record:
        return skipped("prediction", "another tool wrote the checkpoint")
    needed = 2 * memory.FORWARD * sum(prod(shape) for shape in plan.predicting.hf.values())
    if needed > memory.available(subject):
        return skipped("prediction", f"the layers need {needed / 2**30:,.1f} GiB", for_now=True)

    depths = source.config.prediction_depths(source.plan.carried)
    shape = (depths + 1, 2, _TOKENS, subject.model.hidden_size)
    hidden, *embedded = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device())
    expected = _in_transformers(subject, hidden, embedded)
    found = _in_megatron(subject, plan, hidden, embedded)
    figures: list[tuple[float, float]] = []
    for ours, (theirs, noisy) in zip(found, (pair.chunk(2) for pair in expected), strict=True):
        limit = min(CAP, MARGIN * float(relative_error(noisy, theirs).min()) + FLOOR)
        # A near-tie between experts may spoil one of the two rows, and a fault spoils both.
        figures.append((float(relative_error(ours, theirs).min()), limit))
    wrong = [depth for depth, pair in enumerate(figures) if not within(*pair)]
    error, limit = figures[wrong[0]] if wrong else max(figures)
    cases = [
        subject.case(
            "prediction",
            f"multi-token-prediction layer {depth} differs "
            f"(relative error {error:.2g}, limit {limit:.2g})",
            RECONVERT,
            location=Location(layer=subject.model.num_layers + depth, module="mtp"),
        )
        for depth in wrong[:1]
    ]
    metrics = {"relative_error": error, "layers": depths}
    return judged("prediction", cases, metrics, {"relative_error": limit})


def _in_transformers(subject: Subject, hidden: Tensor, embedded: list[Tensor]) -> list[Tensor]:
    """Return each depth's output for the rows, and then for copies that are off by a rounding."""
    source = subject.source
    config = config_of(subject, source.location.folder, own_code=False).get_text_config()
    config._attn_implementation = config._experts_implementation = "eager"
    vars(config).pop("quantization_config", None)
    tensors = {name: to_torch(read(source.store, name)) for name in source.plan.carried}
    states = [nudged(hidden.repeat(2, 1, 1))]
    for depth, tokens in enumerate(embedded):
        predictor = Predictor(config, tensors, depth).to(device()).eval()
        states.append(predictor(states[-1], tokens.repeat(2, 1, 1)))
    return states[1:]


def _in_megatron(
    subject: Subject, plan: Plan, hidden: Tensor, embedded: list[Tensor]
) -> list[Tensor]:
    weights, found, waiting = first_weights(plan, subject.checkpoint.carried), [], [*embedded]
    with single_rank():
        # The decoder's memory is never written to, and so costs nothing.
        config = config_for(subject, torch.float32, use_cpu_initialization=True)
        cpu, depths = torch.device("cpu"), len(embedded)
        (model,) = build_chunks(subject.model, config, on=cpu, depths=depths, vocab_size=1)
        for part in (model.mtp, model.embedding):
            part.to(device())
        slices = [s for s in sharded_tensors([model]) if plan.first_key(s.key) in weights.tensors]
        fill_from_store(slices, plan, weights)

        def keep(_norm: Any, _inputs: Any, output: Tensor) -> None:
            found.append(output.transpose(0, 1))

        for layer in model.mtp.layers:
            layer.final_layernorm.register_forward_hook(keep)
        model.decoder.forward = lambda **_: hidden.transpose(0, 1)
        model.embedding.forward = lambda *_, **__: waiting.pop(0).transpose(0, 1)
        zeros = hidden.new_zeros((depths, 2, *hidden.shape[:2]), dtype=torch.long)
        arguments: dict[str, Any] = dict.fromkeys(("input_ids", "position_ids"), zeros[0, 0])
        arguments["output_processor"] = lambda hidden_states, **_: hidden_states
        model.eval()(
            **arguments, decoder_input=hidden.transpose(0, 1), attention_mask=None, ahead=zeros
        )
    return found
