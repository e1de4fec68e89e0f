"""Go on from an adapter of peft's, which decides the settings that it was made with."""

from ...bridge.formats.files import read_json
from ...common.errors import InputError, listed
from ...common.fingerprints import digest
from ...profiles.settings import Profile

_FILES = ("adapter_config.json", "adapter_model.safetensors")
#: The entries of peft's config with which an adapter computes something else.
_UNSUPPORTED = (
    *("rank_pattern", "alpha_pattern", "modules_to_save", "trainable_token_indices", "lora_bias"),
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "arrow_config"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def continued(profile: Profile) -> tuple[Profile, str | None]:
    """Return the settings with those of `lora.init`, and that adapter's digest.

    Raises:
        InputError: It is no plain LoRA or DoRA, or the settings contradict it.
    """
    if not (profile.lora.init and profile.train.adapts):
        return profile, None
    folder, lora = profile.lora.init.expanduser().absolute(), profile.lora
    if missing := [name for name in _FILES if not (folder / name).is_file()]:
        raise InputError(
            f"lora.init: {folder} has no {missing[0]}", "Give the folder that peft saved."
        )
    config = read_json(folder / _FILES[0])
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if (
        config.get("peft_type") != "LORA"
        or type(rank) is not int
        or not isinstance(alpha, int | float)
    ):
        raise InputError(
            f"{folder} is no LoRA adapter", "Merge it with peft, and train that model."
        )
    own = {"rank": rank, "alpha": float(alpha * rank**0.5 if config.get("use_rslora") else alpha)}
    recipe = "dora" if config.get("use_dora") else "lora"
    problems = [
        f"it has {name}, which is not supported" for name in _UNSUPPORTED if config.get(name)
    ]
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        problems.append(f"its init_lora_weights={start} changes the model that it adapts")
    problems += [f"it needs train.recipe={recipe}"] * (profile.train.recipe != recipe)
    problems += ["it decides lora.targets"] * bool(lora.targets)
    problems += [
        f"it has lora.{name}={value:g}"
        for name, value in own.items()
        if name in lora.model_fields_set and getattr(lora, name) != value
    ]
    if problems:
        raise InputError(
            listed(f"training cannot go on from {folder}", problems),
            "Change those settings, or merge it with peft and train that model.",
        )
    return profile.changing(lora=own | {"init": folder}), digest([folder / name for name in _FILES])
