"""The probe: load, collate, run forward and backward, and say what was found."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...training.faults import DataFault, ModelFault, blaming
from ...validation.port_record import DataFacts, ModelFacts, Probe
from ..source import SourceCode
from ..spec.schema import Named, Spec
from ..untouched import refuse_writes
from . import fields as matching
from . import losses
from .loading import load
from .losses import Fields
from .samples import open_dataset
from .signatures import Signature, defined_at

_log = logging.getLogger(__name__)
_TRIALS = 6
_RUNS = "Fix the source. If its fields reach the wrong arguments, add hints.dataset.fields."


def probe(spec: Spec) -> Probe:
    """Run the source's model and dataset. This is for a process of its own.

    Raises:
        Fault: One of them does not work, or needs a hint.
    """
    refuse_writes(spec.source_repo_path)
    source = SourceCode(spec.source_repo_path)
    loaded, opened = load(source, spec), open_dataset(source, spec)
    model, forward, hint = loaded.model, Signature.of(loaded.model.forward), spec.hints.model.loss
    _log.info("model: %s\ndataset: %s\ncollate: %s", loaded.load, opened.build, opened.collate)
    batch = opened.samples.batch(opened.groups[0], 0)
    matched = matching.match(batch, forward, spec.hints.dataset.fields)

    def output_of(fields: Fields) -> Any:
        inputs = {name: fields[name] for name in matched.arguments}
        described = ", ".join(f"{name}={losses.shown(value)}" for name, value in inputs.items())
        with blaming(ModelFault, f"forward({described})", _RUNS):
            return model(**inputs)

    output, for_loss = output_of(source.fields(matched.arguments, batch)), dict[str, str]()
    if isinstance(hint, str) and (":" in hint or hint == "cross_entropy"):
        code, for_loss = losses.computed_loss(source, hint, matched.left)
    elif not (code := losses.find_loss(output, hint)):
        unfilled = [name for name in forward.parameters if name not in matched.arguments]
        labels = [name for name in unfilled if name in matching.LABELS]
        raise matching.missing(labels[0], batch) if labels else losses.no_loss(output)
    codes = matched.arguments | for_loss

    def loss_of(fields: Fields) -> Tensor:
        output, mode = output_of(fields), "training" if model.training else "eval"
        remedy = "Have the model give its loss in both modes, or correct hints.model.loss."
        with blaming(ModelFault, f"taking the loss, {code}, in {mode} mode", remedy):
            loss = source.run(code, output=output, **fields)
            return loss if model.training else loss.reshape(())

    def fields_of(indexes: Sequence[int]) -> tuple[int, Fields]:
        return len(indexes), source.fields(codes, opened.samples.batch(indexes, 0))

    first = fields_of(opened.groups[0])[1]
    loss = losses.check_loss(loss_of(first), code)
    with blaming(ModelFault, "the backward pass", "Fix the source."):
        loss.backward()  # pyright: ignore[reportUnknownMemberType]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    _check_uses_labels(
        forward, matched, spec, first, loss_of, weights, has_own_labels=bool(for_loss)
    )
    _log.info("loss: %s is %.4f", code, loss.item())
    for group in opened.groups:
        fields_of(group)
    trials = [[*map(fields_of, (g, g[:2], g[2:]))] for g in opened.groups[:_TRIALS]]
    blocks = _watch_blocks(model, spec.hints.model.blocks)
    weighting = losses.find_weighting(source, model, loss_of, trials)

    entries = spec.source_entrypoints
    return Probe(
        modules=source.modules,
        first_loss=loss.item(),
        model=ModelFacts(
            name=Named.of(entries.model).name,
            defined=defined_at(loaded.entry),
            forward=defined_at(model.forward),
            load=loaded.load,
            from_config=loaded.from_config,
            takes_any_option=loaded.takes_any_option,
            has_weights=loaded.has_weights,
            untrained=loaded.untrained,
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            parameter_names=[name for name, _ in model.named_parameters()],
            arguments=[*forward.parameters],
            output=losses.shown(output),
            loss=code,
            items=weighting.items,
            summed=weighting.summed,
            splits=weighting.splits,
            blocks=blocks(),
            tied=_tied(model),
        ),
        data=DataFacts(
            name=Named.of(entries.dataset).name,
            defined=defined_at(opened.entry),
            build=opened.build,
            takes_any_option=opened.takes_any_option,
            samples=len(opened.samples),
            read=len({index for group in opened.groups for index in group}),
            collate=opened.collate,
            fields=codes,
            shapes={name: losses.shown(value) for name, value in first.items()},
            for_loss=[*for_loss],
            guessed=matched.guessed,
            unused=[str(key) for key, left in matched.left.items() if left not in codes.values()],
        ),
    )


def _check_uses_labels(
    forward: Signature,
    matched: matching.Matched,
    spec: Spec,
    fields: Fields,
    loss_of: Callable[[Fields], Tensor],
    weights: Sequence[Tensor],
    *,
    has_own_labels: bool,
) -> None:
    """Refuse a loss for which a batch's labels make no difference."""
    remedy = "Give source_entrypoints.command, or say with hints.dataset.fields what goes where."
    unfilled = [n for n in forward.parameters if n in matching.LABELS and n not in fields]
    by_place = [
        n
        for n, code in matched.arguments.items()
        if code[6:-1].isdecimal() and n not in (*forward.required, *spec.hints.dataset.fields)
    ]
    if unfilled and not has_own_labels and by_place[-1:] not in ([], [*matched.arguments][:1]):
        taken = f"{matched.arguments[by_place[-1]]} goes to {by_place[-1]}"
        raise DataFault(f"the model gets no {unfilled[0]}, while {taken}", remedy)
    for name in (n for n in fields if n in matching.LABELS and isinstance(fields[n], Tensor)):
        labels, state = fields[name], torch.get_rng_state()
        others = labels.flatten().roll(1).view(labels.shape)
        own = _loss_and_gradients(loss_of(fields), weights)
        torch.set_rng_state(state)
        if not others.equal(labels):
            changed = _loss_and_gradients(loss_of({**fields, name: others}), weights)
            if all(map(torch.equal, own, changed)):
                raise ModelFault(f"the loss is the same whatever {name} holds", remedy)


def _loss_and_gradients(loss: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    # A head of zeros gives every label the same loss.
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return [loss, *(gradient.abs().sum() for gradient in gradients)]


def _watch_blocks(model: nn.Module, hint: Sequence[str] | None) -> Callable[[], list[str]]:
    """Return what names the classes to shard, once the model has run.

    A block gathers its weights when it is called, so all ranks must call it in every pass.
    """
    classes = {type(module).__name__ for module in model.modules()}
    if unknown := [name for name in hint or () if name not in classes]:
        raise ModelFault(
            f"hints.model.blocks names {', '.join(unknown)}, and the model has no such module",
            f"Choose among {', '.join(sorted(classes))}.",
        )
    names = dict.fromkeys(type(layer).__name__ for layer in layers_of(model))
    called: set[nn.Module] = set()
    passes: Counter[nn.Module] = Counter()
    watched = [module for module in model.modules() if type(module).__name__ in names]

    def count(*_: object) -> None:
        passes.update([model, *called - {model}])
        called.clear()

    def note(module: nn.Module, *_: object) -> None:
        called.add(module)

    for module in watched:
        module.register_forward_hook(note)
    model.register_forward_hook(count)

    def blocks() -> list[str]:
        skipped = {type(module).__name__ for module in watched if passes[module] < passes[model]}
        return [name for name in names if name not in skipped] if hint is None else [*hint]

    return blocks


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost members of lists that are made of several layers themselves."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        compound = any(any(True for _ in inner.parameters()) for inner in child.children())
        if is_list and compound and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from layers_of(child)


def _tied(model: nn.Module) -> list[list[str]]:
    names: dict[int, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return [group for group in names.values() if len(group) > 1]
