"""Write an iteration in Megatron's `torch_dist` format, at once or in the background."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

import errno
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from megatron.core.dist_checkpointing.strategies import torch as strategies
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemWriter

from ...bridge.staging import writing


class Saver(strategies.TorchDistSaveShardedStrategy):
    """Megatron's strategy, split so that the writing can go on beside training.

    Megatron's own background save needs a newer NVRx than many systems can install.
    """

    def __init__(self, *, background: bool) -> None:
        super().__init__()
        self._background = background
        # Its own group, so that its collectives are never mixed with a step's.
        self._group: Any = dist.new_group(backend="gloo")
        self._staged: Any = None
        self._pending: Future[None] | None = None

    def write(self, state: dict[str, Any], folder: Path, publish: Callable[[], None]) -> None:
        """Have Megatron check and stage a state, write it, and then call `publish` on rank 0."""
        with _reporting(folder):
            dist_checkpointing.save(state, str(folder), self)
        staged, self._staged = self._staged, None
        pending = self._pending = Future[None]()

        def finish() -> None:
            try:
                with _reporting(folder):
                    self._write(staged, folder)
                    if dist.get_rank() == 0:
                        publish()
                pending.set_result(None)
            except BaseException as error:
                pending.set_exception(error)

        if self._background:
            # A daemon, so that a rank which fails does not wait for peers that are gone.
            Thread(target=finish, name="checkpoint", daemon=True).start()
        else:
            finish()
            self.finish(wait=True)

    def finish(self, *, wait: bool) -> None:
        """Raise the error of the last write, after waiting for it or if it has ended."""
        if self._pending and (wait or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def save(self, sharded_state_dict: Any, checkpoint_dir: Path) -> None:
        """Keep the state that Megatron would write now, copied if training is to go on."""
        for piece in nested_values(sharded_state_dict) if self._background else ():
            if isinstance(piece, ShardedTensor) and is_main_replica(piece.replica_id):
                piece.data = piece.data.detach().to("cpu", copy=True)  # pyright: ignore[reportOptionalMemberAccess]
        by_key = strategies._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)[0]
        self._staged = strategies.mcore_to_pyt_state_dict(by_key, False)

    def _write(self, staged: Any, folder: Path) -> None:
        planner = strategies.MCoreSavePlanner(
            dedup_replicated_tensors=False, flatten_state_dict=False, flatten_sharded_tensors=False
        )
        writer = FileSystemWriter(folder)
        state_dict_saver.save(
            staged, storage_writer=writer, planner=planner, process_group=self._group
        )


@contextmanager
def _reporting(folder: Path) -> Generator[None]:
    with writing(folder.parent):
        try:
            yield
        except CheckpointException as error:  # It wraps the errors of all ranks.
            cause = next(iter(error.failures.values()))[0]
            # torch's zip writer reports a failed write as a wrong position in the file.
            if "unexpected pos" in str(cause) or "file write failed" in str(cause):
                raise OSError(errno.ENOSPC, "the disk is full, or the file too large") from error
            raise cause from error
