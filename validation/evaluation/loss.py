"""A model's loss on some data, counted as training counts it."""

import math
import tempfile
from pathlib import Path
from typing import Any

from ...bridge.megatron.layouts import Layout
from ...common.atomic import write_file
from ...common.errors import InputError
from ...profiles.settings import Profile
from ...training.data.cache import using_cache
from ...training.data.vocabulary import transformers_config
from ...training.job import Job
from ...training.planning.inspection import prepared
from ...training.planning.layout import micro_batch
from .models import as_model, load


@using_cache()
def evaluate_loss(model: str, profile: Profile) -> dict[str, Any]:
    """Return what `megaferry eval --json` prints. All of `data.path` counts, once."""
    if not profile.data.path:
        raise InputError("there is no data to evaluate on", "Add --set data.path=FILE.")
    if profile.train.objective == "dpo":
        raise InputError(
            "the loss of DPO needs the starting model too",
            "Give the pairs as data.validation to `megaferry train`.",
        )
    for key, given in {"lora.init": profile.lora.init, "eval.tasks": profile.eval.tasks}.items():
        if given:
            raise InputError(
                f"{key} is for `megaferry train`",
                "Leave it out. To evaluate an adapter, give the model that it is merged into.",
            )
    profile, words, data = prepared(
        model,
        profile.changing(
            data={"validation": (), "validation_fraction": 0.0, "weights": ()},
            train={"add_tokens": ()},
        ),
    )
    config = transformers_config(words.config).get_text_config()
    if (
        0
        < (longest := getattr(config, "max_position_embeddings", None) or 0)
        < profile.train.seq_len
    ):
        raise InputError(
            f"train.seq_len={profile.train.seq_len} exceeds the model's {longest}", "Lower it."
        )
    import torch

    from ...training.objectives.next_token import NextToken

    rows = micro_batch(profile, Layout())
    with (
        as_model(model, profile) as folder,
        tempfile.TemporaryDirectory() as scratch,
        torch.no_grad(),
    ):
        job = Job(
            checkpoint=folder,
            output=Path(scratch),
            workspace=Path(scratch),
            profile=profile.changing(train={"global_batch": rows}),
            layout=Layout(),
            data=data,
            vocabulary=words.size,
            added_tokens=[],
            identity={},
        )
        for name, content in words.assets.items():
            write_file(job.assets / name, content)
        loaded, objective, total, tokens = (
            load(folder, profile, profile.train.context),
            NextToken(job),
            0.0,
            0,
        )
        for batch in objective.batches.once():
            fields = objective.fields(batch, slice(rows))
            loss = objective.loss(loaded(**fields), fields, rows)
            total, tokens = total + float(loss.total), tokens + int(loss.items)
    mean = total / tokens
    figures = {"loss": mean, "perplexity": float(torch.tensor(mean, dtype=torch.float64).exp())}
    figures = {name: value if math.isfinite(value) else None for name, value in figures.items()}
    return figures | {"tokens": tokens, "warnings": data.warnings}
