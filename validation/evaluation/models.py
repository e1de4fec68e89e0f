"""Have transformers load a model, or the export of a checkpoint."""

import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...bridge.convert.exporting import plan_export
from ...bridge.hf import hub
from ...bridge.megatron.checkpoint import open_checkpoint
from ...common.errors import InputError
from ...common.text import size
from ...profiles.settings import Profile
from ...training.backends.checkpoints import iterations
from ...training.backends.merging import with_base


class TooLarge(InputError):
    """The model does not fit one device."""


@contextmanager
def as_model(model: str | Path, profile: Profile) -> Generator[Path]:
    """Yield the folder of a Hugging Face model. A checkpoint is exported for as long."""
    if not hub.is_checkpoint(path := Path(model).expanduser()):
        hub.download(location := hub.locate(model))
        yield location.folder
        return
    if any((folder / "megaferry/witness.json").exists() for folder in (path, *iterations(path))):
        raise InputError(f"{path} is a checkpoint of FSDP2", "Give the hf/ folder of its run.")
    with tempfile.TemporaryDirectory(prefix="megaferry-eval-") as scratch:
        yield plan_export(
            with_base(open_checkpoint(path), profile.convert), Path(scratch, "hf"), profile.convert
        ).run()


def load(folder: Path, profile: Profile, context: int | None = None) -> Any:
    """Return it as a `CausalLM`, on the device and in the type of `train.precision`.

    Raises:
        TooLarge: Loading it would fill the memory.
    """
    import psutil
    import torch

    from ...common.device import device
    from ...training.backends.fsdp2.causal import CausalLM, hollow_model

    weights = sum(weight.numel() for weight in hollow_model(folder).parameters())
    dtype = getattr(torch, profile.train.dtype)
    needs = [(4 * weights, psutil.virtual_memory().available)]
    if torch.cuda.is_available():
        needs.append((dtype.itemsize * weights, torch.cuda.mem_get_info()[0]))
    for needed, free in needs:
        if needed > 0.85 * free:
            raise TooLarge(
                f"the model takes {size(needed)} in transformers, and {size(free)} are free",
                "Give it as data.validation to `megaferry train`, which spreads it over ranks.",
            )
    model = CausalLM.from_pretrained(folder, context=context, balancing_loss=0).eval().to(device())
    for weight in model.parameters():  # Not the buffers, which would round RoPE's frequencies.
        weight.data = weight.data.to(dtype)
    return model
