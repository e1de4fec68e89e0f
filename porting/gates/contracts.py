"""What the FSDP2 backend asks of plugins. `probing/contracts.py` tries that it really does."""

from typing import NamedTuple

from ...validation.port_record import Line, Part


class Contract(NamedTuple):
    """One demand, and the part of a port that has to meet it."""

    owner: Part
    text: str


class Trial(NamedTuple):
    """How a contract was tried: the function that did it, and what went wrong, if anything."""

    line: Line | None
    failure: str | None


#: By topic.
CONTRACTS = {
    "loading": Contract("model", "A model offers `from_pretrained` and `_from_config`."),
    "loss": Contract("model", "Its `forward` returns an object with a scalar `.loss`."),
    "sharding": Contract(
        "model", "Its `blocks` are sharded one by one, and tied weights stay in one shard."
    ),
    "samples": Contract("data", "A dataset offers a length, items and `collate_fn`."),
    "fields": Contract("data", "A batch is a dict of the arguments of `forward`."),
    "ids": Contract("config", "`train.plugin` registers the ids that a profile names, each once."),
    "loop": Contract("config", "megaferry's own loop trains, with AdamW."),
}
