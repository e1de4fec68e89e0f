"""Have transformers load the source."""

# transformers is not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from ...bridge.formats.files import read_json
from ...bridge.formats.quantized import BlockFP8
from ...bridge.hf import hub
from ...bridge.hf.source import WRAPPERS
from ...bridge.tensors import PRECISIONS
from ...bridge.vision.config import TEXT, TOWER
from ...common.device import device
from ...common.errors import InputError
from ..subject import Subject
from . import memory
from .dequantizing import needs_a_copy, write_dequantized


class ReferenceFailure(InputError):
    """transformers cannot load the source, so there is nothing to compare with."""


def runs_own_code(subject: Subject) -> bool:
    """Tell whether the reference is the code that came with the model."""
    config = subject.source.config
    # Images go through transformers' own tower, so its wrapper is the one to be compared with.
    return (
        subject.profile.verify.trust_remote_code
        and "auto_map" in config.entries
        and not config.vision
    )


def stand_in(subject: Subject) -> str | None:
    """Return the type of model as which transformers runs one that it has no class for."""
    config = subject.source.config
    return None if runs_own_code(subject) or config.vision else config.family.runs_as


def config_of(subject: Subject, folder: Path, *, own_code: bool = True) -> Any:
    """Return transformers' config of the source, or of a copy of it."""
    config, is_trusted = subject.source.config, own_code and runs_own_code(subject)
    if (kind := config.family.runs_as) and not (is_trusted or config.vision or config.text_only):
        return transformers.AutoConfig.for_model(
            **read_json(folder / hub.CONFIG) | {"model_type": kind}
        )
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=is_trusted)


def load(subject: Subject, dtype: torch.dtype, scratch: Path) -> Any:
    """Return the model, which may keep files in `scratch`."""
    source, folder, options = subject.source, subject.source.location.folder, dict[str, Any]()
    # A declared lossy step is repeated here, without the bridge, so only rounding noise remains.
    streams = memory.must_stream(subject, dtype)
    quantization = source.config.quantization
    stored = _type_to_load(subject, streams=streams) or dtype
    if needs_a_copy(source):
        folder = write_dequantized(source, scratch / "dequantized")
    elif quantization:
        kind = FineGrainedFP8Config if isinstance(quantization, BlockFP8) else Mxfp4Config
        options["quantization_config"] = kind(dequantize=True)
    if source.is_wrapped:
        options["key_mapping"] = {WRAPPERS: ""}
    try:
        config = config_of(subject, folder)
        options |= _on_disk(subject, config, scratch) if streams else {"device_map": {"": device()}}
        model: Any = auto_class(subject, config).from_pretrained(
            folder,
            config=config,
            dtype=stored,
            # A tower's scores would fill the memory, and both sides have the same tower.
            attn_implementation={"": "eager", TEXT: "eager", TOWER: "sdpa"}
            if source.config.vision
            else "eager",
            experts_implementation="eager",
            trust_remote_code=runs_own_code(subject),
            **options,
        )
    except Exception as error:
        raise _failure(subject, error) from error
    if stored != dtype:
        _widen(model, dtype)
    return model.eval()


def _on_disk(subject: Subject, config: Any, scratch: Path) -> dict[str, Any]:
    """Return the options by which every layer of the text model stays on disk until its turn."""
    options: dict[str, Any] = {"offload_folder": str(scratch)}
    if not subject.source.config.vision:
        room: dict[Any, int] = {device().index: 1} if device().type == "cuda" else {}
        return options | {"device_map": "auto", "max_memory": room | {"cpu": 1}}
    with torch.device("meta"):
        whole = auto_class(subject, config).from_config(deepcopy(config))
    text = {whole.get_decoder(), whole.get_output_embeddings()}

    def places(module: nn.Module, path: str) -> Iterator[tuple[str, object]]:
        for name, child in module.named_children():
            if child in text:
                yield path + name, "disk"
            elif text.isdisjoint(child.modules()):
                # Towers read weights of modules that they do not call, so they are held whole.
                yield path + name, device().index if device().type == "cuda" else "cpu"
            else:
                yield from places(child, f"{path}{name}.")

    return options | {"device_map": dict(places(whole, ""))}


def auto_class(subject: Subject, config: Any) -> Any:
    """Return what loads the source."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or runs_own_code(subject)
    is_causal &= not subject.source.config.vision
    return (
        transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    )


def _failure(subject: Subject, error: Exception) -> ReferenceFailure:
    name = subject.source.location.name
    if "trust_remote_code" in str(error):
        return ReferenceFailure(
            f"{name} runs only with the code that came with it, so it is not verified",
            "Read that code, and if you trust it add --set verify.trust_remote_code=true.",
        )
    return ReferenceFailure(
        f"transformers cannot load {name} as the reference: {error}",
        "Check that it loads with AutoModelForCausalLM, or AutoModelForImageTextToText.",
    )


def _type_to_load(subject: Subject, *, streams: bool) -> torch.dtype | None:
    """Return the type in which the weights are loaded before they are widened, if there is one."""
    source, rounding = subject.source, subject.profile.convert.dtype
    if source.config.quantization and not needs_a_copy(source):
        return torch.bfloat16
    if rounding and rounding != "source":
        return getattr(torch, PRECISIONS[rounding])
    # Asked for another type than the files have, transformers maps and casts them all at once.
    types = {source.store.tensors[name].dtype for name in source.plan.hf}
    return getattr(torch, types.pop()) if len(types) == 1 and streams else None


def _widen(model: Any, dtype: torch.dtype) -> None:
    """Cast the parameters, and compute anew the constants that were rounded with them."""
    with init_empty_weights(include_buffers=False):
        fresh: Any = type(model)._from_config(deepcopy(model.config), dtype=dtype)
    saved = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name not in saved:
            buffer.data = fresh.get_buffer(name).to(buffer.device)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_meta:
                setattr(module, name, nn.Parameter(parameter.to(dtype)))
            else:
                parameter.data = parameter.data.to(dtype)
