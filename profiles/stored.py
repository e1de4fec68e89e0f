"""Which settings decide whether finished work is reused, and whether a run resumes."""

from typing import Any, Literal

from ..common.fingerprints import key
from .section import Affects
from .settings import Profile, changed, declared

type Stage = Literal["import", "verify", "train", "export", "evaluate"]

_DEPENDS_ON: dict[Stage, set[Affects]] = {
    "import": {Affects.IMPORT},
    "verify": {Affects.IMPORT, Affects.VERIFICATION},
    "train": {Affects.INPUTS, Affects.TRAINING, Affects.EXECUTION},
    "export": {Affects.EXPORT, Affects.VERIFICATION},
    "evaluate": {Affects.EVALUATION},
}
#: Keys of format 1 hold all of these, changed or not. A new setting never goes here.
_FORMAT_1 = {
    "convert": "workers text_only ignore_fields shard_size dtype",
    "verify": "max_tokens memory",
    "machine": "nodes gpus gpu_memory",
    "cluster": "dask launcher rendezvous sbatch",
    "parallel": """tp pp cp ep dp vp first_stage_layers last_stage_layers sequence
        distributed_optimizer overlap recompute""",
    "fsdp": "replicas reshard_after_forward",
    "model": "model_id model_path",
    "train": """recipe backend plugin init add_tokens steps seq_len global_batch micro_batch lr
        schedule warmup_steps min_lr adam_beta1 adam_beta2 adam_eps weight_decay clip_grad
        balancing_loss seed precision fp8_recipe layers validate_every validation_batches
        save_every keep_last background_save""",
    "data": "path weights validation validation_fraction text_field chat_template packing",
    "data.dataset_param": "dataset_type dataset_path image_root",
    "lora": "rank alpha dropout targets",
    "stragglers": """enabled report_time_interval calc_relative_gpu_perf calc_individual_gpu_perf
        gpu_relative_perf_threshold gpu_individual_perf_threshold num_gpu_perf_scores_to_print
        stop_if_detected enable_logging profiling_interval logger_name""",
    "restarts": "limit hang_timeout start_timeout",
}
_ALWAYS = {f"{group}.{name}" for group, names in _FORMAT_1.items() for name in names.split()}


def fingerprint(stage: Stage, profile: Profile, start: object, *inputs: object) -> str:
    """Digest all that decides a stage's result: what it starts from, other inputs, and settings.

    A setting that is newer than format 1 counts only where it is changed, so it moves no old run.
    """
    counted = _ALWAYS | changed(profile).keys()
    settings = {k: v for k, v in _affecting(profile, _DEPENDS_ON[stage]).items() if k in counted}
    # Format 1 has these two orders, and default run folders are named after its keys.
    if stage == "import":
        return key(start, *inputs, *(v if k in _ALWAYS else {k: v} for k, v in settings.items()))
    return key(start, settings, *inputs)


def defining_settings(profile: Profile) -> dict[str, Any]:
    """Return the settings that a run must keep when it resumes."""
    # A plugin's samples have no digest that would cover this.
    held_out = {"data.validation_fraction": profile.data.validation_fraction}
    return _affecting(profile, {Affects.TRAINING}) | (held_out if profile.train.plugin else {})


def _affecting(profile: Profile, effects: set[Affects]) -> dict[str, Any]:
    return {k: value for k, value in profile.flat().items() if effects & {*declared(k).affects}}
