"""Find how the source's dataset is built and collated, and see that its samples stack."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

from ...training.data.sampler import Samples
from ...training.faults import DataFault
from ..reading import origin_of, read_script
from ..source import SourceCode
from ..spec.schema import Named, Spec
from .signatures import Signature, with_path

DEFAULT_COLLATE = "torch.utils.data.default_collate(samples)"
_IMAGES = re.compile(r"(image|img|picture|photo|media)s?_?(root|dir|folder|path)|^(images|imgs)$")
_MOST_READ, _GROUP = 512, 6


@dataclass(frozen=True)
class Opened:
    """A dataset, and what `DataFacts` says of it.

    Attributes:
        groups: Indexes from all over it, a batch of each of which has been collated.
    """

    samples: Samples
    entry: Any
    build: str
    takes_any_option: bool
    collate: str
    groups: list[list[int]]


def open_dataset(source: SourceCode, spec: Spec) -> Opened:
    """Build the dataset, and collate samples from all over it."""
    assets, extra = spec.runtime_assets, spec.expanded(spec.hints.dataset.args)
    code, entry = source.named(spec.source_entrypoints.dataset, DataFault)
    if not callable(entry):
        raise DataFault(
            f"{code} is not a class or a function", "Correct source_entrypoints.dataset."
        )
    signature = Signature.of(entry)
    path, images = _path_parameters(spec, signature)

    def attempt(form: str) -> tuple[str, list[Any]]:
        arguments = [signature.passing(path, form.format("path"))]
        if images and assets.image_root:
            arguments.append(f"{images}={form.format('image_root')}")
        build = f"{code}({', '.join(arguments)}, **extra)"
        return build, [
            source.dataset(build, p, assets.image_root, extra, 0) for p in assets.dataset_path
        ]

    build, datasets = with_path(attempt, signature.annotation(path))
    collate = _collate(source, spec, code, datasets[0])
    samples = source.samples(datasets, collate)
    count = min(len(samples), _MOST_READ)
    spread = [n * (len(samples) - 1) // max(1, count - 1) for n in range(count)]
    # Strided, and each with the first sample, so that any sample of another shape shows.
    stride = -(-count // (_GROUP - 1))
    groups = [([0, *spread[first::stride]] * _GROUP)[:_GROUP] for first in range(stride)]
    try:
        for group in groups:
            samples.batch(group, 0)
    except DataFault as fault:
        if collate != DEFAULT_COLLATE or not fault.cause.startswith("collating"):
            raise
        remedy = (
            "Make the samples alike, or name the source's own function in hints.dataset.collate."
        )
        raise DataFault(fault.cause, remedy) from fault
    return Opened(samples, entry, build, signature.takes_any, collate, groups)


def _path_parameters(spec: Spec, signature: Signature) -> tuple[str | None, str | None]:
    """Return the parameters that take `dataset_path` and `image_root`."""
    given, has_images = spec.hints.dataset.args, spec.runtime_assets.image_root
    free = [name for name in signature.parameters if name not in given]
    images = next(filter(_IMAGES.search, free), None) if len(free) > 1 else None
    needed = [name for name in signature.required if name in free]
    if has_images and not images and len(needed) == 2:
        images = next((name for name in needed if re.search("root|dir|folder", name)), needed[1])
    path = next((name for name in free if name != images), None)
    if images in needed and not has_images:
        raise DataFault(f"the dataset needs {images}", "Add runtime_assets.image_root to the spec.")
    if lacking := [name for name in needed if name not in (path, images)]:
        raise DataFault(
            f"the dataset needs {', '.join(lacking)} beside its path",
            f"Add hints.dataset.args: {{{lacking[0]}: ...}} to the spec.",
        )
    return path, images


def _collate(source: SourceCode, spec: Spec, code: str, dataset: Any) -> str:
    """Take the function that the hints name, or the script uses, or the dataset has beside it."""
    if entry := spec.hints.dataset.collate or _scripts_collate(source, spec, dataset):
        found, function = source.named(entry, DataFault)
    else:
        module = code.partition(".")[0]
        offered = {
            f"dataset.{name}": getattr(dataset, name) for name in dir(dataset) if "collat" in name
        }
        offered = offered or {
            f"{module}.{name}": value
            for name, value in inspect.getmembers(source.run(module))
            if "collat" in name and inspect.isfunction(value) and "torch." not in value.__module__
        }
        offered = {name: value for name, value in offered.items() if callable(value)}
        if len(offered) > 1:
            raise DataFault(
                f"it is not clear which of {', '.join(offered)} collates",
                "Add hints.dataset.collate: FILE:NAME to the spec.",
            )
        if not offered:
            return DEFAULT_COLLATE
        ((found, function),) = offered.items()
    return f"{found}()(samples)" if inspect.isclass(function) else f"{found}(samples)"


def _scripts_collate(source: SourceCode, spec: Spec, dataset: Any) -> str | None:
    file = Named.of(spec.source_entrypoints.train).file
    script = read_script(source.root / file)
    if not script.collate:
        return None
    used, line = script.collate[0].removesuffix("()"), script.collate[1]
    if re.fullmatch(r"[\w.]+", used):
        module, name = origin_of(source.root / file, used) or ("", used)
        for folder in dict.fromkeys(
            [source.root, (source.root / file).parent, source.root / "src"]
        ):
            for ending in (".py", "/__init__.py") if module else ():
                if (path := folder / f"{module.replace('.', '/')}{ending}").is_file():
                    return f"{path.relative_to(source.root)}:{name}"
        if hasattr(dataset, used.rpartition(".")[2]) or name in ("None", "default_collate"):
            return None
        if not module and "." not in used and script.is_guarded:
            return f"{file}:{used}"
    raise DataFault(
        f"{file}:{line.number} collates with {script.collate[0]}, which is out of reach",
        "Add hints.dataset.collate: FILE:NAME to the spec, with a function that takes the samples "
        "alone, in a file that does not train when it is imported.",
    )
