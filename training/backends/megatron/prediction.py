"""The multi-token-prediction layers' weights, which a checkpoint carries under their own names."""

from collections.abc import Mapping
from pathlib import Path

from ....bridge.convert.exporting import Exported
from ....bridge.formats.chunks import ChunkStore, StoredTensor
from ....bridge.megatron.checkpoint import open_checkpoint
from ....bridge.plan import Plan, View
from ....common.errors import InputError, listed

#: What the ranks put before these layers' keys. All but a resuming run pass them over.
PREDICTION = "optimizer.prediction."


def first_weights(plan: Plan, carried: Mapping[str, StoredTensor]) -> View:
    """Present the carried tensors as the weights of those layers.

    Raises:
        InputError: They are not those of layers like the model's last.
    """
    own, store = plan.predicting, ChunkStore(carried)
    found = {name: store.tensors[name] for name in own.hf if name in carried}
    if problems := [f"{name} {problem}" for name, problem in own.mismatches(found).items()]:
        raise InputError(
            listed("the multi-token-prediction layers do not match the config", problems),
            "Leave train.mtp_weight out.",
        )
    return own.as_megatron(store)


def to_carry(plan: Plan, carried: Mapping[str, StoredTensor], iteration: Path) -> Exported:
    """Return what an iteration has to carry: these tensors, with the trained ones in place."""
    stored = open_checkpoint(iteration).stored
    weights = ChunkStore({key.removeprefix(PREDICTION): stored[key] for key in stored})
    trained = plan.as_hf(weights.tensors)
    kept = ChunkStore({name: carried[name] for name in carried if name not in trained})
    tensors = {name: trained.get(name, carried[name].info) for name in carried}
    return Exported(View(weights, plan.to_hf, tensors), kept, tensors)
