"""Tell the model that a run starts from apart from any other."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

from ...bridge.convert.exporting import Target
from ...bridge.hf import hub
from ...bridge.megatron.checkpoint import Checkpoint
from ...bridge.plan import Plan
from ...bridge.tensors import bits, blocks, read
from ...common.fingerprints import Snapshot, digest, key, remembered, stamp

# Stored runs hold a digest of these, so no name may be added.
_DEFINING = (
    *("config.json", "generation_config.json", "tokenizer_config.json"),
    *("tokenizer.json", "tokenizer.model", "chat_template.jinja"),
)


def known_by(location: hub.Location, seen: Snapshot) -> tuple[str, str]:
    """Return what changes with a Hugging Face model's content, and what format 1 took for that."""
    if location.revision:
        return location.revision, location.revision
    return key([path.name for path in seen.files], digest(seen.files)), stamp(seen.files)


def checkpoint_digest(checkpoint: Checkpoint, target: Target) -> str:
    """Digest every element of every weight, however they are chunked, and the config."""
    plan = target.config.plan()
    store = checkpoint.weights(plan)

    def of_tensor(name: str) -> str:
        found = hashlib.sha256()
        for box in blocks(store.tensors[name]):
            found.update(bits(read(store, name, box)).data)
        return found.hexdigest()

    def of_weights() -> str:
        with ThreadPoolExecutor() as pool:
            return key([*pool.map(of_tensor, sorted(plan.megatron))])

    files = [hashlib.sha256(target.assets.get(name, b"")).hexdigest() for name in _DEFINING]
    return key(remembered("weights", checkpoint.seen, of_weights), files)[:16]


def weights_digest(checkpoint: Checkpoint, plan: Plan) -> str:
    """Tell one model from another by the first and the last row of each weight, as format 1 did."""
    store, found = checkpoint.weights(plan), hashlib.sha256()
    for name, shape in plan.megatron.items():
        for end in (slice(1), slice(-1, None)):
            row = (*(range(size)[end] for size in shape[:-1]), range(shape[-1]))
            found.update(read(store, name, row).tobytes())
    return found.hexdigest()[:16]
