"""What the FSDP2 backend asks of plugins, and where its code says so."""

from pathlib import Path
from typing import NamedTuple

from ..validation.port_record import Part

TRAINING = Path(__file__).parents[1] / "training"


class Contract(NamedTuple):
    """One demand, with a file under `TRAINING` and the words on the line that makes it."""

    owner: Part
    text: str
    file: str
    says: str


#: By topic.
CONTRACTS = {
    "loading": Contract(
        "model",
        "A model offers `from_pretrained` and `_from_config`.",
        "plugins/contracts.py",
        "MODEL_METHODS =",
    ),
    "loss": Contract(
        "model",
        "Its `forward` returns an object with a scalar `.loss`.",
        "plugins/contracts.py",
        "def output_of",
    ),
    "sharding": Contract(
        "model",
        "Its `blocks` are sharded one by one, and tied weights stay in one shard.",
        "fsdp/sharding.py",
        "def blocks_of",
    ),
    "samples": Contract(
        "data",
        "A dataset offers a length, items and `collate_fn`.",
        "plugins/contracts.py",
        "DATASET_METHODS =",
    ),
    "fields": Contract(
        "data",
        "A batch is a dict of the arguments of `forward`.",
        "plugins/contracts.py",
        "def check_fields",
    ),
    "ids": Contract(
        "config",
        "`train.plugin` registers the ids that a profile names, each once.",
        "plugins/registry.py",
        "def classes_of",
    ),
    "loop": Contract(
        "config",
        "megaferry's own loop trains, with AdamW.",
        "fsdp/optimizer.py",
        "torch.optim.AdamW(",
    ),
}
