"""Which of a model's weights `train.freeze` keeps as they are."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from ...bridge.boxes import point, whole
from ...bridge.hf.config import HFConfig
from ...bridge.plan import Plan
from ...common.errors import InputError
from ...profiles.training import Train

#: The words of the setting, each with the components that it stands for.
_PARTS = {"vision": ("vision",), "projector": ("projector", "deepstack"), "language": ("language",)}


def frozen_names(components: Mapping[str, str], train: Train, *, has_images: bool) -> set[str]:
    """Choose among weights, each with its component. Without images, no tower learns.

    Raises:
        InputError: An entry names no weight, or none would be left to train.
    """
    frozen = {name for name, part in components.items() if part != "language" and not has_images}
    for entry in train.freeze:
        if not (named := _named(components, entry)):
            parts = [word for word in _PARTS if _named(components, word)]
            raise InputError(
                f"train.freeze: this model has no weight that is {entry}",
                f"Give {', '.join(parts)}, or a glob of names such as {[*components][-2]}.",
            )
        if train.adapts and any(components[name] == "language" for name in named):
            raise InputError(
                f"train.freeze has {entry}, and train.recipe={train.recipe} freezes all weights",
                "Choose where adapters go with lora.targets.",
            )
        frozen |= named
    if len(frozen) == len(components):
        reason = "" if has_images or "language" not in train.freeze else ": the data has no image"
        raise InputError(f"train.freeze leaves nothing to train{reason}", "Name less in it.")
    return frozen


def _named(components: Mapping[str, str], entry: str) -> set[str]:
    if parts := _PARTS.get(entry.lower()):
        return {name for name, component in components.items() if component in parts}
    # A module's name stands for all its weights.
    return {n for n in components if fnmatchcase(n, entry) or fnmatchcase(n, f"{entry}.*")}


def frozen_sources(
    config: HFConfig, names: Sequence[str], train: Train, *, has_images: bool
) -> tuple[Plan, set[str]]:
    """Return a plan, and which of its Hugging Face tensors are frozen.

    Globs name either the tensors of the model's files, or the weights of transformers' modules.

    Raises:
        InputError: As for `frozen_names`, or only a part of one of Megatron's weights is named.
    """
    plans = [config.plan(loaded=True), config.plan(dict.fromkeys(names))]
    components = [
        {m.source: p.tower_keys.get(m.target, "language") for m in p.moves} for p in plans
    ]
    fitting = (n for n in (0, 1) if all(_named(components[n], entry) for entry in train.freeze))
    plan = plans[chosen := next(fitting, 0)]
    frozen = frozen_names(components[chosen], train, has_images=has_images)
    for weight in plan.weights if train.freeze else ():
        layer = point(weight.index(None))
        box = layer + whole(plan.megatron[weight.key][len(layer) :])
        sources = {move.source for _, move in plan.to_megatron.into(weight.key, box)}
        if sources & frozen and (others := sorted(sources - frozen)):
            raise InputError(
                f"train.freeze has {min(sources & frozen)}, which in Megatron-Core is one weight "
                f"with {others[0]}",
                "Freeze both or neither, or set train.backend=fsdp2.",
            )
    return plan, frozen
