"""`AutoBridge`: the library's one entry class, named as in Megatron-Bridge."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..common.atomic import check_apart
from ..common.errors import InputError
from ..common.fingerprints import Snapshot
from ..profiles.settings import Profile
from .convert.exporting import Exported, Target, find_target, lay_out_export, plan_export
from .convert.importing import prepare_import
from .convert.shards import Conversion
from .formats.chunks import ChunkStore
from .hf import hub
from .hf.config import HFConfig
from .hf.source import Source, assets_of, open_source, read_config
from .megatron.checkpoint import Checkpoint, open_checkpoint
from .plan import Plan
from .tensors import TensorStore

if TYPE_CHECKING:
    import torch


class AutoBridge:
    """One model, which can be written in either form or loaded into Megatron-Core.

    Get one from `from_hf_pretrained` or `from_megatron`. Every method raises `InputError` for
    input that is bad or unsupported, before it writes anything, and `EnvironmentFailure` where the
    network or a disk fails.
    """

    def __init__(
        self, origin: hub.Location | Checkpoint, profile: Profile | None, like: str | Path | None
    ) -> None:
        self._origin, self._like = origin, like
        self._options = (profile or Profile()).convert
        if isinstance(origin, Checkpoint):
            target = find_target(origin, like, self._options)
            self._config, self._names = target.config, target.names
        else:
            self._config: HFConfig = read_config(origin, self._options)
        self._architecture = self._config.architecture

    @classmethod
    def from_hf_pretrained(cls, path: str | Path, *, profile: Profile | None = None) -> Self:
        """Open a Hugging Face model. Its weights are downloaded when they are first needed.

        Args:
            path: A folder, or a Hub id with an optional `@revision`.
            profile: Settings, of which `convert.*` apply.
        """
        return cls(hub.locate(path), profile, None)

    @classmethod
    def from_megatron(
        cls,
        path: str | Path,
        *,
        like: str | Path | None = None,
        iteration: int | None = None,
        profile: Profile | None = None,
    ) -> Self:
        """Open a Megatron checkpoint from any tool.

        Args:
            path: Its root, or one iteration's folder.
            like: A Hugging Face model that supplies the config and tokenizer.
            iteration: Which iteration of a root. The default is its latest.
            profile: Settings, of which `convert.*` apply.
        """
        return cls(open_checkpoint(path, iteration), profile, like)

    @classmethod
    def import_ckpt(
        cls,
        hf_model_id: str | Path,
        megatron_path: str | Path,
        *,
        force: bool = False,
        profile: Profile | None = None,
    ) -> Path:
        """Convert a Hugging Face model to a Megatron checkpoint, and return that.

        Args:
            hf_model_id: A folder, or a Hub id with an optional `@revision`.
            megatron_path: The checkpoint's root.
            force: Replace it if it exists.
            profile: Settings, of which `convert.*` apply.
        """
        options = (profile or Profile()).convert
        conversion = prepare_import(hf_model_id, Path(megatron_path), options, force=force)
        return conversion.run(force=force, workers=options.workers)

    def save_hf_pretrained(
        self,
        path: str | Path,
        *,
        force: bool = False,
        model: "Sequence[torch.nn.Module] | torch.nn.Module | None" = None,
    ) -> Path:
        """Export the checkpoint that `from_megatron` opened, or a live model, to a folder.

        Args:
            path: The folder to write.
            force: Replace it if it exists.
            model: This rank's chunks, from `to_megatron_model`. Every rank must then call this.
        """
        if model is not None and self._options.quantize:
            raise InputError(
                "convert.quantize applies to the export of a checkpoint, not of a live model",
                "Save without it, import that folder, and export the checkpoint with it.",
            )
        if model is not None:
            from .model.saving import save_live

            return save_live(model, self._plan, partial(self._lay_out, Path(path)), force=force)
        if not isinstance(self._origin, Checkpoint):
            raise InputError(
                f"{self._origin.name} is a Hugging Face model already",
                "Open a checkpoint with AutoBridge.from_megatron, or pass a live model=.",
            )
        conversion = plan_export(self._origin, Path(path), self._options, self._like)
        return conversion.run(force=force, workers=self._options.workers)

    def to_megatron_model(
        self, *, dtype: "torch.dtype | None" = None, **config: Any
    ) -> "list[torch.nn.Module]":
        """Build this rank's `GPTModel` chunks, and load only their slices of the weights.

        The layout is that of Megatron's `parallel_state`. If that is not set up, each rank gets the
        whole model.

        Args:
            dtype: The parameters' type. The default is the one that most weights have.
            **config: Further fields of `TransformerConfig`.
        """
        from .model.live import load_live

        vision = self._config.vision
        return load_live(self._architecture, self._plan, self._weights, dtype, config, vision)

    def export_hf_weights(
        self, model: "Sequence[torch.nn.Module] | torch.nn.Module", *, cpu: bool = False
    ) -> "Iterator[tuple[str, torch.Tensor]]":
        """Yield a live model's weights, whole and under Hugging Face's names, one at a time.

        Every rank must iterate to the end, and every rank gets every tensor.

        Args:
            model: This rank's chunks, wrapped for training or not.
            cpu: Move each tensor to the CPU.
        """
        from .model.live import stream_live

        for name, tensor in stream_live(model, self._plan):
            yield name, tensor.cpu() if cpu else tensor

    def _lay_out(self, path: Path, live: TensorStore) -> Conversion:
        origin, path = self._origin, path.expanduser().resolve()
        check_apart(path, [origin.folder])
        if isinstance(origin, Checkpoint):
            target, held = (
                find_target(origin, self._like, self._options),
                ChunkStore(origin.carried),
            )
            types = origin.record.tensors if origin.record else dict[str, str]()
        else:
            target, held = Target(self._config, assets_of(origin, self._config)), self._source.store
            types = {name: info.dtype for name, info in held.tensors.items()}
        carried = {name: held.tensors[name] for name in self._plan.carried}
        store = Exported(live, held, {**live.tensors, **carried})
        return lay_out_export(store, self._plan, target, types, path, self._options, Snapshot())

    @cached_property
    def _source(self) -> Source:
        assert isinstance(self._origin, hub.Location)
        return open_source(self._origin, self._options).check().check_tied()

    @cached_property
    def _plan(self) -> Plan:
        if isinstance(self._origin, Checkpoint):
            return self._config.plan(dict.fromkeys(self._names))
        return self._source.plan

    @property
    def _weights(self) -> TensorStore:
        if isinstance(self._origin, Checkpoint):
            return self._origin.weights(self._plan)
        return self._plan.as_megatron(self._source.store)
