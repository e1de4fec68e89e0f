"""Discovery and mapping: what the source has, and what of it serves as it is."""

import sys
from collections.abc import Iterator

from ...validation.port_record import DataFacts, Entry, Item, ModelFacts, Probe
from ..gates.contracts import CONTRACTS
from ..reading import imports_of
from ..spec.schema import Named, Spec
from .target import TargetRepo


def inventory(spec: Spec, probe: Probe) -> Iterator[Entry]:
    """List the entry points and the assets, with what each needs and what stands for it after."""
    files, entries, assets = TargetRepo(spec).files, spec.source_entrypoints, spec.runtime_assets
    hints, with_images = spec.hints, "image_root" in probe.data.build
    needs = {
        "train": [],
        "model": ["model_path", *hints.model.args],
        "dataset": ["dataset_path", *(["image_root"] if with_images else []), *hints.dataset.args],
    }
    for kind, file in zip(needs, (files["config"], files["model"], files["data"]), strict=True):
        entry = getattr(entries, kind)
        imported = imports_of(spec.source_repo_path / Named.of(entry).file)
        modules = [name for name in imported if name not in sys.stdlib_module_names]
        needed = [f"`{name}`" for name in needs[kind]] + [
            f"the module `{name}`" for name in modules
        ]
        yield Entry(kind=kind, source=entry, needs=needed, target=str(file))
    yield Entry(
        kind="model_path", source=str(assets.model_path), needs=[], target="model.model_path"
    )
    for kind, paths in (("dataset_path", assets.dataset_path), ("image_root", [assets.image_root])):
        for path in filter(None, paths):
            yield Entry(kind=kind, source=str(path), needs=[], target=f"data.dataset_param.{kind}")


def items(spec: Spec, probe: Probe) -> list[Item]:
    """Judge each point of the contracts. What is reusable comes first."""
    name, script = spec.model_identity.name, spec.source_entrypoints.train
    judged = [
        *_model_items(probe.model),
        *_data_items(probe.data),
        _item("ids", "ids", "no registry", f"register both plugins as `{name}`"),
        _item("loop", "training loop", f"`{script}`", "`megaferry train` and a profile"),
    ]
    return sorted(judged, key=lambda item: item.verdict != "reusable")


def _model_items(model: ModelFacts) -> Iterator[Item]:
    yield _item("loss", "computation", f"`{model.name}`", "imported", reusable=True)
    own = ".from_pretrained(" in model.load
    yield _item("loading", "from_pretrained", f"`{model.load}`", "call that", reusable=own)
    has = f"`{model.from_config}`" if model.from_config else "only a loader"
    yield _item("loading", "_from_config", has, "build it without its weights")
    how = f"`.loss` is `{model.loss}`"
    yield _item("loss", "loss", f"`{model.output}`", how, reusable=model.loss == "output.loss")
    if model.items or model.summed:
        has = "a sum" if model.summed else f"a mean over `{model.items}`"
        yield _item("loss", "reduction", has, "join the micro-batches in the same way")
    if model.blocks:
        yield _item("sharding", "blocks", f"layers of `{', '.join(model.blocks)}`", "shard each")
    for names in model.tied:
        yield _item("sharding", "tied weights", f"`{' = '.join(names)}`", "keep them in one shard")


def _data_items(data: DataFacts) -> Iterator[Item]:
    yield _item("samples", "length and items", f"`{data.build}`", "imported", reusable=True)
    own = "default_collate" not in data.collate
    has = "a function of its own" if own else "no function of its own"
    yield _item("samples", "collation", has, f"`{data.collate}`", reusable=own)
    as_named = all(code == f'batch["{name}"]' for name, code in data.fields.items())
    has = f"`{', '.join(data.fields.values())}`"
    how = f"a dict of `{', '.join(data.fields)}`"
    how += f", without `{', '.join(data.unused)}`" if data.unused else ""
    yield _item("fields", "fields", has, how, reusable=as_named and not data.unused)


def _item(topic: str, name: str, has: str, how: str, *, reusable: bool = False) -> Item:
    contract, verdict = CONTRACTS[topic], "reusable" if reusable else "must adapt"
    return Item(
        owner=contract.owner,
        name=name,
        contract=contract.text,
        source=has,
        verdict=verdict,
        how=how,
    )
