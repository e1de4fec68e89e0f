"""Settings as the keys of stored runs hold them, so that a new setting changes no existing key."""

from typing import Any

from .settings import Profile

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


def keyed_settings(profile: Profile) -> dict[str, Any]:
    """Return the settings to digest: all but the newer ones that have their default."""
    newer = {key: value for key, value in Profile().flat().items() if key not in _ALWAYS}
    return {k: value for k, value in profile.flat().items() if k not in newer or value != newer[k]}
