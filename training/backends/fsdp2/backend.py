"""Check the settings of an FSDP2 job and lay it out, before any rank starts."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, override

from ....bridge.convert.recognizing import TRACKER
from ....bridge.hf import hub
from ....bridge.megatron.layouts import Layout
from ....bridge.vision.families import VISION_FAMILIES
from ....common.errors import InputError, listed
from ....common.fingerprints import Snapshot, digest, key, sampled_digest, stamp
from ....profiles.section import Needs
from ....profiles.settings import Profile
from ...data.sources import Prepared, prepare_data
from ...data.vocabulary import Vocabulary
from ...faults import ConfigFault
from ...job import DATA, DATASET_FILES, MODEL, MODEL_FILES, PLUGIN_CODE, Job
from ...planning.checks import common_problems, outgrown_depths, trained_depths, with_seq_len
from ...planning.digests import known_by
from ...planning.layout import gpus_per_node, micro_batch
from ...planning.schedule import with_steps
from ...planning.teacher import Teacher, find_teacher
from ..base import Backend, Inputs, Start, required
from ..freezing import frozen_names
from .code import code_digest

if TYPE_CHECKING:
    from ...objectives.base import Objective
    from ..learner import Learner


class Fsdp2(Backend):
    """Starts from a Hugging Face model's own files, or from a plugin's."""

    @override
    def check(self, model: str | None, profile: Profile) -> Start:
        if uses_plugins(profile):
            return self._check_plugins(model, profile)
        if (Path(model := required(model)).expanduser() / TRACKER).exists():
            raise _needs_a_model(model)
        location = hub.locate(model)
        present = location.revision or hub.has_weights(location.folder)
        if profile.train.init == "pretrained" and not present:
            raise InputError(f"{model} has no weights", "train.init=random starts from its config.")
        hub.download(location, weights=False)
        profile, _, _, data, teacher = _causal_job(location.folder, profile)
        if hub.has_weights(folder := location.folder):
            _depths(folder, profile, data)
        seen = Snapshot.of({*_model_files(folder, profile), *hub.text_assets(folder)})
        former = location.revision or stamp(filter(Path.is_file, folder.iterdir()))
        digests = (data.digest(), data.held_out_digest(), *([teacher.digest] if teacher else []))
        files = known_by(location, seen)[0]
        return Start(
            location.name, location, profile, files, digests, (former, digests[0]), seen, data
        )

    def _check_plugins(self, model: str | None, profile: Profile) -> Start:
        if model:
            raise InputError(
                f"these settings name a plugin's model, so {model} would not be trained",
                "Leave it out. model.model_path gives the plugin other weights.",
            )
        profile, _ = checked_plugin_settings(profile, Path.cwd())
        name, path = profile.model.model_id, profile.model.model_path
        assert name
        assert path
        files = key(code_digest(profile, anew=True), digest([path]))
        formerly = sampled_digest([path, *plugin_files(profile)]), _sampled_dataset(profile)
        return Start(name, path, profile, files, _dataset_digest(profile), formerly)

    @override
    def inputs(self, start: Path, profile: Profile) -> Inputs:
        start = start.expanduser().resolve()
        if uses_plugins(profile):
            profile, layout = checked_plugin_settings(profile, Path.cwd())
            digests = {
                **{DATA: _sampled_dataset(profile), DATASET_FILES: _dataset_digest(profile)},
                **{MODEL: sampled_digest([start]), MODEL_FILES: digest([start])},
                PLUGIN_CODE: code_digest(profile),
            }
            no_tokens = Prepared(training=[], validation=[], counts=[])
            return Inputs(start, profile, layout, None, no_tokens, digests)
        profile, layout, words, data, teacher = _causal_job(start, profile)
        read = _model_files(start, profile)
        digests = {DATA: data.digest(), MODEL: sampled_digest(read), MODEL_FILES: digest(read)}
        depths = _depths(start, profile, data)
        return Inputs(start, profile, layout, words, data, digests, None, depths).taught_by(teacher)

    @override
    def learner(self, job: Job, objective: "Objective[Any]", steps_done: int) -> "Learner":
        from .learner import Fsdp2Learner

        return Fsdp2Learner(job, objective, steps_done)

    @override
    def export(self, job: Job, iteration: Path, destination: Path) -> None:
        from .exporting import export

        export(job, iteration, destination)


BACKEND = Fsdp2()


def uses_plugins(profile: Profile) -> bool:
    """Tell whether a profile names its own model and dataset."""
    named = (
        profile.model.model_id or profile.data.dataset_param.dataset_type or profile.train.plugin
    )
    return profile.train.backend == "fsdp2" and bool(named)


def checked_plugin_settings(profile: Profile, base: Path) -> tuple[Profile, Layout]:
    """Check the settings of plugins, and make their paths absolute, starting at `base`."""
    profile = _absolute(profile, base)
    return profile, checked_layout(profile, _plugin_problems(profile))


def _dataset_digest(profile: Profile) -> str:
    given = profile.data.dataset_param
    return digest([*given.dataset_path, *filter(None, [given.image_root])])


def _sampled_dataset(profile: Profile) -> str:
    given = profile.data.dataset_param
    images = [given.image_root] if given.image_root else []
    return sampled_digest(given.dataset_path) + sampled_digest(images, most=0)[:8]


def _causal_job(
    start: Path, profile: Profile
) -> tuple[Profile, Layout, Vocabulary, Prepared, Teacher | None]:
    """Do all that needs a model of transformers' config and tokenizer, but no weights."""
    layout, config = checked_layout(profile), _causal_config(start).get_text_config()
    longest = max(0, getattr(config, "max_position_embeddings", None) or 0) or None
    profile = with_seq_len(profile, longest := profile.train.context or longest)
    if longest and profile.train.seq_len > longest:
        raise InputError(
            f"train.seq_len={profile.train.seq_len} exceeds the model's {longest}",
            "Lower it, or set train.context.",
        )
    words = Vocabulary(hub.read_assets(start), config.vocab_size, profile)
    data = prepare_data(profile, words)
    if profile.train.adapts or profile.train.freeze:
        _check_weights(start, profile, has_images=data.trains_on_images)
    if profile.convert.text_only and _keeps_tower(start):
        kept = "transformers has no text class for this model, so under FSDP2 it is exported whole"
        data = data.model_copy(update={"warnings": [*data.warnings, kept]})
    if profile.train.add_tokens:
        outgrown = outgrown_depths(profile, _present_depths(start))
        data = data.model_copy(update={"warnings": [*data.warnings, *outgrown]})
    if teacher := find_teacher(profile, words, data):
        if isinstance(teacher.source, Path):
            raise _needs_a_model(teacher.source)
        _causal_config(teacher.source.folder)
    return with_steps(profile, data), layout, words, data, teacher


def _depths(folder: Path, profile: Profile, data: Prepared) -> int:
    if not profile.train.mtp_weight:
        return 0
    return trained_depths(profile, _present_depths(folder), has_images=data.has_images)


def _present_depths(folder: Path) -> int:
    from .prediction import count_depths, names_beside

    layers = getattr(_causal_config(folder).get_text_config(), "num_hidden_layers", 0)
    return count_depths(names_beside(folder, layers))


def _needs_a_model(checkpoint: object) -> InputError:
    return InputError(
        f"{checkpoint} is a checkpoint, and train.backend=fsdp2 needs a Hugging Face model",
        "Give the hf/ folder of its run, or what `megaferry export` makes of it.",
    )


def _keeps_tower(folder: Path) -> bool:
    from .causal import hollow_model, vision_of

    return bool(vision_of(hollow_model(folder, text_only=True)))


def _check_weights(folder: Path, profile: Profile, *, has_images: bool) -> None:
    """Hold the settings that name weights against a model that has none."""
    from .causal import components_of, hollow_model
    from .lora import check_targets

    model = hollow_model(folder, text_only=profile.convert.text_only)
    frozen_names(components_of(model), profile.train, has_images=has_images)
    if profile.train.adapts:
        check_targets(model, profile)


def _model_files(folder: Path, profile: Profile) -> list[Path]:
    globs = () if profile.train.init == "random" else ("*.safetensors", "*.bin")
    return [folder / hub.CONFIG, *(file for glob in globs for file in sorted(folder.glob(glob)))]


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
    is_known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or config.model_type in VISION_FAMILIES
    if not is_known or encoder or config.is_encoder_decoder:
        raise InputError(f"this {config.model_type} is not a causal language model", remedy)
    if getattr(config, "quantization_config", None):
        raise InputError("quantized weights cannot be trained", "Give the unquantized model.")
    return config


def checked_layout(profile: Profile, others: Iterable[str] = ()) -> Layout:
    """Return the layout, or refuse the settings, together with these other problems."""
    train, replicas = profile.train, profile.fsdp.replicas
    gpus = gpus_per_node(profile) * profile.machine.nodes
    fitting = (
        dp
        for dp in range(gpus or max(2, replicas, profile.machine.nodes), 0, -1)
        if train.global_batch % (dp * (train.micro_batch or 1)) == 0 and dp % replicas == 0
    )
    layout = Layout(dp=profile.parallel.dp or next(fitting, replicas))
    micro = micro_batch(profile, layout)
    lacking = [Needs.MEGATRON, Needs.TOKENS if uses_plugins(profile) else Needs.PLUGIN]
    refused = {
        f"train.global_batch={train.global_batch} is not a multiple of parallel.dp={layout.dp} x "
        f"train.micro_batch={micro}": train.global_batch % (layout.dp * micro),
        f"fsdp.replicas={replicas} does not divide parallel.dp={layout.dp}": layout.dp % replicas,
        f"parallel.dp={layout.dp} needs as many GPUs, and there are {gpus}": 0 < gpus < layout.dp,
        "train.precision=fp8 needs train.backend=megatron": train.precision == "fp8",
        "parallel.recompute is none or full here": profile.parallel.recompute == "selective",
    }
    problems = [
        *(problem for problem, found in refused.items() if found),
        *others,
        *common_problems(profile, layout, lacking),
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
    return profile.changing(
        model={"model_path": whole(profile.model.model_path)},
        train={"plugin": tuple(plugins)},
        data={"dataset_param": given.model_copy(update=paths)},
    )
