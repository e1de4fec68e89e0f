"""A job's model: a plugin's, or one of transformers."""

from torch import nn

from ...data.seeding import seed_all
from ...job import Job
from ...plugins.building import build_model
from .causal import CausalLM


def model_of(job: Job) -> nn.Module:
    """Build the whole model on the CPU, as it is before the first step."""
    if job.profile.model.model_id:
        return build_model(job.profile)
    train = job.profile.train
    seed_all(train.seed)
    load = CausalLM._from_config if train.init == "random" else CausalLM.from_pretrained  # pyright: ignore[reportPrivateUsage]
    model = load(job.checkpoint, balancing_loss=train.balancing_loss)
    if job.added_tokens:
        model.add_tokens(job.added_tokens, job.vocabulary)
    if train.adapts:
        model.add_adapters(job.profile)
    return model.train()
