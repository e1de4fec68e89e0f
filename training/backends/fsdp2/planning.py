"""Check the settings of an FSDP2 job and lay it out, before any rank starts."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from ....bridge.hf import hub
from ....bridge.megatron.layouts import Layout
from ....common.atomic import check_apart
from ....common.errors import InputError, listed
from ....profiles.settings import Profile
from ...data.sources import Prepared, prepare_data
from ...job import Job, common_problems, idle_settings, with_seq_len
from ...planning.layout import gpus_per_node, micro_batch
from ...planning.start import Vocabulary
from ...plugins.faults import ConfigFault
from ..checkpoints import defining_settings

_MEGATRON_ONLY = (
    *("megatron.", "train.layers", "parallel.tp", "parallel.pp", "parallel.cp", "parallel.ep"),
    *("parallel.vp", "parallel.first_", "parallel.last_", "parallel.sequence", "parallel.overlap"),
    "parallel.distributed_optimizer",
)
_TOKENS_ONLY = (
    *("train.seq_len", "train.add_tokens", "train.balancing_loss", "train.recipe", "data.path"),
    *("data.weights", "data.text_field", "data.chat_template", "data.packing"),
)
# Of a larger file, this much is read at each end.
_SAMPLED_BYTES = 8 << 20


@dataclass(frozen=True)
class Inputs:
    """All of a job that needs no weights.

    Attributes:
        profile: The settings, with the model's defaults and with absolute paths to plugins.
        layout: How many ranks there are.
        words: A transformers model's config and tokenizer.
        data: Its tokens. A plugin's dataset is read by the ranks.
    """

    profile: Profile
    layout: Layout
    words: Vocabulary | None
    data: Prepared

    def data_digest(self) -> str:
        """Return what changes when the data does."""
        if self.words:
            return self.data.digest()
        given = self.profile.data.dataset_param
        images = [given.image_root] if given.image_root else []
        return digest(given.dataset_path) + digest(images, most=0)[:8]


def uses_plugins(profile: Profile) -> bool:
    """Tell whether a profile names its own model and dataset."""
    named = (
        profile.model.model_id or profile.data.dataset_param.dataset_type or profile.train.plugin
    )
    return profile.train.backend == "fsdp2" and bool(named)


def check_inputs(folder: Path | None, profile: Profile, base: Path | None = None) -> Inputs:
    """Check the settings and the data, for the transformers model in a folder or for plugins.

    The plugins' relative paths start at `base`, or else at the working directory.

    Raises:
        InputError: They are bad. Nothing has been written but tokens, to the cache.
    """
    if folder is None:
        profile = _absolute(profile, base or Path.cwd())
        layout = _checked_layout(profile, _plugin_problems(profile))
        return Inputs(profile, layout, None, Prepared(training=[], validation=[], counts=[]))
    layout, config = _checked_layout(profile, ()), _causal_config(folder)
    longest = max(0, getattr(config, "max_position_embeddings", None) or 0) or None
    profile = with_seq_len(profile, longest)
    if longest and profile.train.seq_len > longest:
        raise InputError(
            f"train.seq_len={profile.train.seq_len} exceeds the model's {longest}", "Lower it."
        )
    assets = {path.relative_to(folder).as_posix(): path.read_bytes() for path in hub.assets(folder)}
    words = Vocabulary(assets, config.vocab_size, profile)
    data = prepare_data(profile, words.assets, lambda: words.tokenizer, words.size)
    return Inputs(profile, layout, words, data)


def plan(
    start: Path, profile: Profile, output: Path, workspace: Path
) -> tuple[Job, dict[str, bytes]]:
    """Return the job that starts from a transformers folder or a plugin's path, and its assets."""
    start, output = start.expanduser().resolve(), output.expanduser().resolve()
    check_apart(output, [start])
    inputs = check_inputs(None if uses_plugins(profile) else start, profile)
    words, read = inputs.words, [start]
    if words:
        weights = () if profile.train.init == "random" else ("*.safetensors", "*.bin")
        read = [
            start / hub.CONFIG,
            *(file for glob in weights for file in sorted(start.glob(glob))),
        ]
    job = Job(
        checkpoint=start,
        output=output,
        workspace=workspace.expanduser().resolve(),
        profile=inputs.profile,
        layout=inputs.layout,
        data=inputs.data,
        vocabulary=words.size if words else 0,
        added_tokens=words.added if words else [],
        identity=defining_settings(inputs.profile)
        | {"the data's digest": inputs.data_digest(), "the model's digest": digest(read)},
    )
    return job, dict(words.assets) if words else {}


def digest(paths: Iterable[Path], *, most: int = _SAMPLED_BYTES) -> str:
    """Tell files and folders from others, wherever they lie, by each file's size and ends."""
    found = hashlib.sha256()
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            name = file.relative_to(path)
            if not file.is_file() or any(
                part.startswith((".", "__pycache__")) for part in name.parts
            ):
                continue
            size = file.stat().st_size
            found.update(repr((name.parts, size)).encode())
            if most:
                with file.open("rb") as opened:
                    found.update(opened.read(most))
                    opened.seek(max(most, size - most))
                    found.update(opened.read())
    return found.hexdigest()[:16]


def _causal_config(folder: Path) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    remedy = "`megaferry port` takes a model that has code of its own; see docs/porting.md."
    try:
        config = cast("Any", AutoConfig).from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"transformers cannot read {folder / hub.CONFIG}: {reason}", remedy
        ) from error
    encoder = any(name.endswith("ForMaskedLM") for name in config.architectures or ())
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or encoder or config.is_encoder_decoder:
        raise InputError(f"this {config.model_type} is no causal language model", remedy)
    if getattr(config, "quantization_config", None):
        raise InputError("quantized weights cannot be trained", "Give the unquantized model.")
    return config.get_text_config()


def _checked_layout(profile: Profile, others: Iterable[str]) -> Layout:
    train, replicas = profile.train, profile.fsdp.replicas
    gpus = gpus_per_node(profile) * profile.machine.nodes
    fitting = (
        dp
        for dp in range(gpus or max(2, replicas, profile.machine.nodes), 0, -1)
        if train.global_batch % (dp * (train.micro_batch or 1)) == 0 and dp % replicas == 0
    )
    layout = Layout(dp=profile.parallel.dp or next(fitting, replicas))
    micro = micro_batch(profile, layout)
    plugins = uses_plugins(profile)
    needs = dict.fromkeys(_MEGATRON_ONLY, "train.backend=megatron")
    if plugins:
        needs |= dict.fromkeys(_TOKENS_ONLY, "a transformers model; the plugins decide this")
    else:
        needs |= dict.fromkeys(("model.", "data.dataset_param."), "train.plugin")
    refused = {
        f"train.global_batch={train.global_batch} is no multiple of parallel.dp={layout.dp} x "
        f"train.micro_batch={micro}": train.global_batch % (layout.dp * micro),
        f"fsdp.replicas={replicas} does not divide parallel.dp={layout.dp}": layout.dp % replicas,
        f"parallel.dp={layout.dp} needs as many GPUs, and there are {gpus}": 0 < gpus < layout.dp,
        f"train.recipe={train.recipe} needs train.backend=megatron": train.adapts,
        "train.precision=fp8 needs train.backend=megatron": train.precision == "fp8",
        "parallel.recompute is none or full here": profile.parallel.recompute == "selective",
    }
    problems = [
        *(problem for problem, found in refused.items() if found),
        *others,
        *common_problems(profile, layout),
        *idle_settings(profile, needs),
    ]
    if problems:
        raise ConfigFault(listed("bad training settings", problems), "Change them with --set.")
    return layout


def _plugin_problems(profile: Profile) -> Iterator[str]:
    model, data = profile.model, profile.data.dataset_param
    needed = {
        "train.plugin": profile.train.plugin,
        "model.model_id": model.model_id,
        "model.model_path": model.model_path,
        "data.dataset_param.dataset_type": data.dataset_type,
        "data.dataset_param.dataset_path": data.dataset_path,
    }
    yield from (f"{key} is missing" for key, value in needed.items() if not value)
    paths = [
        ("model.model_path", model.model_path),
        ("data.dataset_param.image_root", data.image_root),
        *(("data.dataset_param.dataset_path", path) for path in data.dataset_path),
        *(("train.plugin", path) for path in plugin_files(profile)),
    ]
    yield from (
        f"{key}: {path} does not exist" for key, path in paths if path and not path.exists()
    )
    if profile.data.validation:
        yield "data.validation is for tokens; a plugin's dataset takes data.validation_fraction"


def plugin_files(profile: Profile) -> list[Path]:
    """List the entries of `train.plugin` that are files."""
    return [Path(name) for name in profile.train.plugin if name.endswith(".py")]


def _absolute(profile: Profile, base: Path) -> Profile:
    """Return the settings as they mean the same in any working directory."""

    def whole(path: Path | None) -> Path | None:
        return path and base / path.expanduser()

    given = profile.data.dataset_param
    paths = {
        "dataset_path": (*map(whole, given.dataset_path),),
        "image_root": whole(given.image_root),
    }
    plugins = [str(whole(Path(n))) if n.endswith(".py") else n for n in profile.train.plugin]
    changes = {
        "model": {"model_path": whole(profile.model.model_path)},
        "train": {"plugin": tuple(plugins)},
        "data": {"dataset_param": given.model_copy(update=paths)},
    }
    return profile.model_copy(
        update={name: getattr(profile, name).model_copy(update=to) for name, to in changes.items()}
    )
