"""Find how the source's model is built, and see that its weights really load."""

import inspect
import re
import zlib
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from ...common.errors import listed
from ...training.faults import ModelFault, blaming
from ...training.plugins import read_config
from ..source import SourceCode
from ..spec.schema import Spec
from .signatures import Signature, literal, with_path

_LOADERS = ("from_pretrained", "from_checkpoint", "load_from_checkpoint", "load")
_WEIGHTS = (".pt", ".pth", ".bin", ".safetensors", ".ckpt", ".npz")
_PATH = re.compile(r"path|(^|_)(dir|directory|folder|file|ckpt|checkpoint|weights|root)($|_)")
_CONFIG = re.compile(r"config|cfg|args|params|opt")


@dataclass(frozen=True)
class Loaded:
    """A model, and what `ModelFacts` says of its loading."""

    model: nn.Module
    entry: Any
    load: str
    from_config: str | None
    takes_any_option: bool
    has_weights: bool
    untrained: list[str]


def load(source: SourceCode, spec: Spec) -> Loaded:
    """Load the model in the one way that its signatures and the hints allow."""
    hints, path = spec.hints.model, spec.runtime_assets.model_path
    extra = spec.expanded(hints.args)
    code, entry = source.named(spec.source_entrypoints.model, ModelFault)
    if not callable(entry):
        raise ModelFault(
            f"{code} is not a class or a function", "Correct source_entrypoints.model."
        )
    files = [f for f in ([path] if path.is_file() else path.rglob("*")) if f.suffix in _WEIGHTS]
    signature, constructed = _constructor(source, spec, code, entry)
    loader = None if hints.weights or hints.config else _loader(spec, code, entry)

    def attempt(load: str) -> tuple[str, nn.Module, set[int]]:
        with _noting_missing() as missing:
            return load, source.model(load, path, extra, 0), missing

    if loader:
        call, signature, name = loader
        if lacking := [n for n in signature.required if n != name and n not in extra]:
            raise ModelFault(
                f"{call} needs {', '.join(lacking)} beside the path",
                f"Add hints.model.args: {{{lacking[0]}: ...}} to the spec.",
            )
        expression, model, missing = with_path(
            lambda form: attempt(
                f"{call}({signature.passing(name, form.format('path'))}, **extra)"
            ),
            signature.annotation(name),
        )
    elif constructed:
        file = _weights_file(spec, files)
        expression, model, missing = attempt(
            f"with_weights({constructed}, {file})" if file else constructed
        )
    else:
        lacking = ", ".join(name for name in signature.required if name not in extra)
        raise ModelFault(
            f"{spec.source_entrypoints.model} has no from_pretrained, takes no path, and needs "
            f"{lacking}, which no config.json in {path} gives",
            "Add hints.model.args with those values, hints.model.config with the class of its "
            "config, or hints.model.loader with the class method that loads it.",
        )

    # What another seed changes was not loaded.
    own, again = _sums(model), _sums(source.model(expression, path, extra, 1))
    untrained = [
        name
        for name, parameter in model.named_parameters()
        if id(parameter) in missing or own[name] != again.get(name)
    ]
    unexplained = [n for n in untrained if not any(fnmatchcase(n, p) for p in hints.untrained)]
    if files and unexplained:
        raise ModelFault(
            listed(
                f"{expression} leaves parameters without their weights from {path}", unexplained
            ),
            "Fix the weights or their loading. If these are meant to start afresh, add "
            f"hints.model.untrained: [{unexplained[0]}, ...] to the spec; * matches any text.",
        )
    return Loaded(
        model, entry, expression, constructed, signature.takes_any, bool(files), untrained
    )


def _loader(spec: Spec, code: str, entry: Any) -> tuple[str, Signature, str | None] | None:
    """Return what takes the model's path, with its signature and the parameter for the path."""
    hints = spec.hints.model
    if hints.loader and not hasattr(entry, hints.loader):
        raise ModelFault(f"{code} has no {hints.loader}", "Correct hints.model.loader.")
    for name in [hints.loader] if hints.loader else _LOADERS:
        if isinstance(inspect.getattr_static(entry, name, None), classmethod | staticmethod):
            signature = Signature.of(getattr(entry, name))
            free = [parameter for parameter in signature.parameters if parameter not in hints.args]
            return f"{code}.{name}", signature, next(iter(free), None)
    if hints.loader:
        raise ModelFault(f"{code}.{hints.loader} is not a class method", "Use hints.model.weights.")
    signature = Signature.of(entry)
    free = [name for name in signature.parameters if name not in hints.args]
    named = [
        n
        for n in free
        if _PATH.search(n) and not isinstance(signature.parameters[n].default, bool | float)
    ]
    # With nothing else to go by, the one thing that it needs is the path.
    needed = [name for name in signature.required if name in free]
    if not named and len(needed) == 1 and not _CONFIG.search(needed[0]):
        plain = re.fullmatch(r"|str|.*Path.*", signature.annotation(needed[0]))
        sized = re.search(r"size|dim|^n_|num|vocab|width", needed[0])
        named = needed if plain and not sized else []
    return (code, signature, named[0]) if named else None


def _constructor(
    source: SourceCode, spec: Spec, code: str, entry: Any
) -> tuple[Signature, str | None]:
    """Return what takes the model's sizes, and a call that builds it without weights, if any."""
    signature, path, form = Signature.of(entry), spec.runtime_assets.model_path, f"{code}(**{{}})"
    kind = signature.annotation(signature.required[0]) if len(signature.required) == 1 else ""
    beside = f"{code.partition('.')[0]}.{kind.rpartition('.')[2]}"
    if spec.hints.model.config:
        config, made = source.named(spec.hints.model.config, ModelFault)
        signature, form = Signature.of(made), f"{code}({config}(**{{}}))"
    elif kind.endswith(("Config", "Args")) and hasattr(
        source.run(beside.split(".")[0]), beside.split(".")[1]
    ):
        signature, form = Signature.of(source.run(beside)), f"{code}({beside}(**{{}}))"
    stored: dict[str, Any] = {}
    if ((path if path.is_dir() else path.parent) / "config.json").is_file():
        with blaming(ModelFault, "reading config.json", "Fix the file."):
            stored = dict(read_config(path))
    given = {*spec.hints.model.args}
    fits = stored and (signature.takes_any or stored.keys() <= signature.parameters.keys())
    if fits and {*signature.required} <= given | stored.keys():
        return signature, form.format("read_config(path) | extra")
    return signature, form.format("extra") if {*signature.required} <= given else None


def _weights_file(spec: Spec, files: list[Path]) -> str | None:
    path, named = spec.runtime_assets.model_path, spec.hints.model.weights
    if path.is_file():
        return "path" if files else None
    if not named and len(files) > 1:
        raise ModelFault(
            f"{path} holds several files of weights, and the model has no loader to choose one",
            f"Add hints.model.weights: {files[0].relative_to(path)}, or another, to the spec.",
        )
    name = named or next((file.relative_to(path).as_posix() for file in files), None)
    return name and f"path / {literal(name)}"


@contextmanager
def _noting_missing() -> Generator[set[int]]:
    """Collect the parameters that `load_state_dict(strict=False)` passes over in silence."""
    original, missing, loaded = nn.Module.load_state_dict, set[int](), set[int]()
    kept: list[nn.Module] = []  # So that no id is used again.

    def noting(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = cast("Any", original(module, *args, **kwargs))
        kept.append(module)
        for name, parameter in module.named_parameters(remove_duplicate=False):
            (missing if name in result.missing_keys else loaded).add(id(parameter))
        missing.difference_update(loaded)
        return result

    nn.Module.load_state_dict = noting  # pyright: ignore[reportAttributeAccessIssue]
    try:
        yield missing
    finally:
        nn.Module.load_state_dict = original


def _sums(model: nn.Module) -> dict[str, int]:
    return {
        name: zlib.crc32(parameter.detach().reshape(-1).contiguous().view(torch.uint8).numpy().data)
        for name, parameter in model.named_parameters()
    }
