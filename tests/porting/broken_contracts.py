"""Ways to make the FSDP2 backend break one contract each, for a process of its own."""

from functools import partial

import torch

from megaferry.training.backends.fsdp2 import sharding
from megaferry.training.plugins import Output, contracts, registry


def _not_asking_for(kind, method):
    vars(kind)["methods"] = tuple(name for name in kind.methods if name != method)


def _registering_twice():
    add = registry._Registry.add

    def replace(self, name, plugin):
        self.classes.pop(name, None)
        return add(self, name, plugin)

    registry._Registry.add = replace


FAULTS = {
    "loading": partial(_not_asking_for, registry._MODELS, "_from_config"),
    "loss": lambda: setattr(contracts, "output_of", lambda result: Output(result.loss.mean())),
    "sharding": lambda: setattr(sharding, "blocks_of", lambda _model: {}),
    "samples": partial(_not_asking_for, registry._DATASETS, "collate_fn"),
    "fields": lambda: setattr(contracts, "check_fields", lambda *_: None),
    "ids": _registering_twice,
    "loop": lambda: setattr(torch.optim, "AdamW", torch.optim.Adam),
}


def failures(fault):
    if fault:
        FAULTS[fault]()
    from megaferry.porting.probing.contracts import try_contracts

    return {topic: trial.failure for topic, trial in try_contracts().items()}
