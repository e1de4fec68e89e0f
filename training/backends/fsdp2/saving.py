"""Iterations as torch's distributed checkpoints, which load at any number of ranks."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportPrivateImportUsage=false

import errno
import io
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast, override

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pydantic import BaseModel, ConfigDict
from torch import nn
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from ....bridge.formats import torch_dist
from ....bridge.formats.files import DamagedError
from ....bridge.megatron import record
from ....common.atomic import writing
from ....common.checksums import Crc
from ....common.errors import outage
from ....common.owned import note_checksum
from ...job import Job
from .. import checkpoints
from ..adapters import ROWS
from ..checkpoints import Progress
from .optimizer import Optimizer

SAVED_LOSS = f"{record.FOLDER}/witness.json"


class SavedLoss(BaseModel):
    """What the sharded model computed when it was saved, for the export to be held against.

    Attributes:
        rows: How many rows of the first step's batch it was given.
        loss: Its loss on them, in eval mode.
    """

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    format: Literal[1] = 1
    rows: int
    loss: float


class Saver:
    """Writes and reads one job's iterations. Every rank calls each method together."""

    def __init__(self, job: Job, model: nn.Module, optimizer: Optimizer) -> None:
        self._job, self._model, self._optimizer = job, model, optimizer
        # Its own group, so that its collectives are never mixed with a step's.
        self._group: Any = dist.new_group(backend="gloo")
        self._pending: tuple[Any, Callable[[], None]] | None = None

    def load(self, step: int) -> None:
        """Take the weights and the optimizer's state from an iteration."""
        state = self._state(whole=not self._job.profile.train.adapts)
        read_into(state, checkpoints.iteration(self._job.output, step), self._group)
        set_state_dict(
            self._model,
            self._optimizer.parts,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=StateDictOptions(strict=not self._job.profile.train.adapts),
        )

    def write(self, progress: Progress, files: dict[str, bytes]) -> None:
        """Save an iteration with some small files, or with `train.background_save` start to."""
        job, state = self._job, self._state(whole=self._job.profile.lora.save == "merged")
        if job.profile.train.adapts:
            from .lora import by_peft_name

            state |= by_peft_name(state["model"], cast("Any", self._model).adapter_config)
        save: Any = dcp.async_save if job.profile.train.background_save else dcp.save
        folder = checkpoints.unfinished(job, progress.step)
        with _reporting(job.output):
            written = save(state, storage_writer=_Writer(folder), process_group=self._group)
        commit = partial(checkpoints.commit, job, progress, files)
        self._pending = written if job.profile.train.background_save else None, commit
        self.finish(wait=False)

    def finish(self, *, wait: bool) -> None:
        """Rename the last save into place, after waiting for it or if it has ended."""
        if not self._pending or not (wait or not self._pending[0] or self._pending[0].done()):
            return
        (future, commit), self._pending = self._pending, None
        with _reporting(self._job.output):
            if future:
                future.result()
            if dist.get_rank() == 0:
                commit()

    def _state(self, *, whole: bool) -> dict[str, Any]:
        model, optimizer = get_state_dict(self._model, self._optimizer.parts)
        averages = {"average": self._optimizer.averages} if self._optimizer.averages else {}
        return {"model": model if whole else adapters_of(model), "optimizer": optimizer} | averages


def adapters_of(state: dict[str, Any]) -> dict[str, Any]:
    """Return what is trained of a model with adapters. The rest is in the model's own files."""
    return {name: tensor for name, tensor in state.items() if ".lora_" in name or ROWS in name}


class _Writer(dcp.FileSystemWriter):
    """Has each rank compute the checksums of its own files, while they are still in memory."""

    @override
    def write_data(self, plan: Any, planner: Any) -> Any:
        results = super().write_data(plan, planner)
        for name in {result.storage_data.relative_path for result in results.wait()}:
            note_checksum(path := Path(cast("Any", self).path, name), Crc.of_file(path))
        return results


class _DataAlone(dcp.DefaultLoadPlanner):
    """Loads what is not a tensor without running its pickle, as torch's own planner would."""

    @override
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        place = self.mappings[read_item.dest_index.fqn]
        set_element(self.original_state_dict, place, torch.load(value, weights_only=True))


def read_into(state: dict[str, Any], iteration: Path, group: Any = None) -> None:
    """Fill a state from an iteration, as one of a group's ranks or else alone."""
    torch_dist.read_folder(iteration)  # It refuses an index that torch's unpickler must not see.
    together: dict[str, Any] = {"process_group": group, "no_dist": group is None}
    try:
        dcp.load(state, checkpoint_id=iteration, planner=_DataAlone(), **together)
    except dcp.CheckpointException as error:
        raise outage(_first(error)) or DamagedError(
            f"{iteration} is damaged, or does not fit the model: {_first(error)}",
            "Move that folder away to resume from the one before it, or give another --out.",
        ) from error


@contextmanager
def _reporting(output: Path) -> Generator[None]:
    with writing(output):
        try:
            yield
        except dcp.CheckpointException as error:
            cause = _first(error)
            # torch's zip writer reports a failed write as a wrong position in the file.
            if "unexpected pos" in str(cause) or "file write failed" in str(cause):
                raise OSError(errno.ENOSPC, "the disk is full, or the file too large") from error
            raise cause from error


def _first(error: dcp.CheckpointException) -> BaseException:
    """Unwrap one rank's error from those of all."""
    return next(iter(error.failures.values()))[0]
