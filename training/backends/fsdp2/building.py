"""A job's model: a plugin's, or one of transformers."""

from torch import nn

from ....bridge.formats import torch_dist
from ...data.seeding import seed_all
from ...job import Job
from ...plugins.building import build_model
from .. import checkpoints
from .causal import CausalLM
from .heads import check_head


def model_of(job: Job) -> nn.Module:
    """Build the whole model on the CPU, as it is before the first step."""
    if job.profile.model.model_id:
        return build_model(job.profile)
    train = job.profile.train
    seed_all(train.seed)
    load = CausalLM._from_config if train.init == "random" else CausalLM.from_pretrained  # pyright: ignore[reportPrivateUsage]
    model = load(
        job.checkpoint,
        text_only=is_text_only(job),
        context=train.context,
        balancing_loss=train.balancing_loss,
    )
    if job.added_tokens:
        model.add_tokens(job.added_tokens, job.vocabulary)
    model.freeze(train, has_images=job.data.trains_on_images)
    if train.adapts:
        model.add_adapters(job.profile, job.added_tokens)
    model.add_predictors(job.checkpoint, job.prediction_depths)
    if train.objective == "distill":
        check_head(model.model, "student")
    return model.train()


def is_text_only(job: Job) -> bool:
    """Tell whether to take transformers' causal class, as some stored runs did unasked."""
    if job.profile.convert.text_only or not (saved := checkpoints.iterations(job.output)):
        return job.profile.convert.text_only
    keys = torch_dist.read_folder(saved[-1]).tensors
    return not any(".language_model." in key or ".text_model." in key for key in keys)
