"""Find a model, in a folder or on the Hugging Face Hub, and fetch only the files it needs."""

import logging
import re
import shlex
from collections.abc import Collection, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from ...common import limits
from ...common.errors import EnvironmentFailure, InputError
from ..formats.files import read_json
from ..formats.safetensors import DTYPE_NAMES
from ..tensors import TensorInfo

_log = logging.getLogger(__name__)

CONFIG = "config.json"
#: The files that hold or list the weights, in the order in which transformers prefers them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
VOCABULARY_FILES = (*TOKENIZER_FILES, "merges.txt", "vocab.txt")
#: Those of a multimodal model's processor, with any code of its own and ERNIE's font.
_PROCESSOR = ("*processor_config.json", "*process*.py", "media_utils.py", "*.ttf")
# What travels with the weights. Code is kept as data, for a config that names it.
_ASSETS = (
    *(CONFIG, "generation_config.json", *VOCABULARY_FILES, "tokenizer_config.json", "*.tiktoken"),
    *("added_tokens.json", "special_tokens_map.json", "*.model"),
    *("chat_template.*", "additional_chat_templates/*.jinja", "LICENSE*", "NOTICE*"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", *_PROCESSOR),
)
_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?", re.ASCII)
_ADAPTER = "adapter_config.json"
_SECONDS = 20
_DOWNLOADS = 8


@dataclass(frozen=True)
class Location:
    """A model whose `config.json` is on this machine.

    Attributes:
        name: Its Hub id, or its folder.
        folder: Where its files are, or will be.
        revision: The commit, for a model from the Hub.
        remote: The files that the Hub has. Empty where the folder is all there is.
    """

    name: str
    folder: Path
    revision: str | None = None
    remote: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name


def assets(folder: Path) -> list[Path]:
    """List the config, tokenizer and licence files of a model's folder."""
    paths = (*folder.glob("*"), *folder.glob("additional_chat_templates/*"))
    names = _assets(path.relative_to(folder).as_posix() for path in paths if path.is_file())
    found = [folder / name for name in names]
    limits.ASSET_BYTES.check(sum(path.stat().st_size for path in found), folder)
    return found


def text_assets(folder: Path) -> list[Path]:
    """List those that are not a processor's."""
    return [path for path in assets(folder) if not is_of_processor(path.name)]


def read_assets(folder: Path) -> dict[str, bytes]:
    """Read them, each under its name within the folder."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in assets(folder)}


def is_of_processor(name: str) -> bool:
    """Tell whether a file serves a multimodal model alone."""
    return any(fnmatchcase(name, pattern) for pattern in _PROCESSOR)


def _assets(names: Iterable[str]) -> list[str]:
    return sorted(
        name
        for name in names
        if any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in _ASSETS)
    )


def locate(model: str | Path) -> Location:
    """Find a folder, or pin a Hub id to a commit and fetch its config.

    Raises:
        InputError: There is no such model, or no access to it.
        EnvironmentFailure: The Hub cannot be reached, and the model is not in its cache.
    """
    path = Path(model).expanduser()
    if path.name == CONFIG and path.is_file():
        path = path.parent
    if path.is_dir():
        if not (path / CONFIG).exists():
            refuse_adapter(str(path), [file.name for file in path.glob("adapter_*")])
            raise InputError(f"{path} has no {CONFIG}", "Give the folder of a Hugging Face model.")
        return Location(str(path.resolve()), path.resolve())
    match = _HUB_ID.fullmatch(model) if isinstance(model, str) and not path.exists() else None
    if not match:
        raise InputError(
            f"{model} is neither a folder nor a Hub id",
            "Give a model's folder, or an id such as HuggingFaceTB/SmolLM2-135M.",
        )
    return _locate_on_hub(match["repository"], match["revision"])


def is_checkpoint(path: Path) -> bool:
    """Tell whether what was given as a model or a checkpoint is to be opened as the latter."""
    return path.is_dir() and not (path / CONFIG).exists()


def refuse_adapter(model: str, files: Collection[str]) -> None:
    """Refuse a model with a peft adapter, which transformers would apply when it loads it."""
    if _ADAPTER not in files:
        return
    merge = (
        "import sys, peft; adapter, out = sys.argv[1:]; "
        "peft.AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload()"
        ".save_pretrained(out)"
    )
    is_alone = CONFIG not in files
    command = shlex.join(["python", "-c", merge, model if is_alone else "adapter", "merged"])
    moving = "Move its adapter_* files to a new folder, adapter; the rest is the base. "
    first = "" if is_alone else moving
    raise InputError(
        f"{model} holds a peft adapter, and only a whole model converts",
        f"{first}To merge the adapter into the base that {_ADAPTER} names, run `{command}`, and "
        "copy the tokenizer's files there.",
    )


def _locate_on_hub(repository: str, revision: str | None) -> Location:
    from huggingface_hub import try_to_load_from_cache

    try:
        with _asking_hub(repository):
            info = _hub().model_info(repository, revision=revision, timeout=_SECONDS)
            files = tuple(sibling.rfilename for sibling in info.siblings or ())
            refuse_adapter(repository, files if CONFIG not in files else ())
            config = Path(_hub().hf_hub_download(repository, CONFIG, revision=info.sha))
            if try_to_load_from_cache(repository, CONFIG, revision=revision) != str(config):
                # This notes the branch's commit in the cache, where offline runs look for it.
                _hub().resolve_revision(repository, revision=revision)
    except EnvironmentFailure:
        cached = try_to_load_from_cache(repository, CONFIG, revision=revision)
        if not isinstance(cached, str):
            raise
        folder = Path(cached).parent
        _log.warning("The Hub is out of reach; using the cached commit %s.", folder.name[:12])
        return Location(repository, folder, folder.name)
    return Location(repository, config.parent, info.sha, files)


def download(location: Location, *, weights: bool = True) -> None:
    """Fetch a model's tokenizer and, in one format, its weights. Files at hand are not fetched."""
    first = [name for name in WEIGHT_FILES if name in location.remote][:1] if weights else []
    _fetch(location, _assets(location.remote) + first)
    if first and first[0].endswith(".json"):
        shards = read_json(location.folder / first[0]).get("weight_map", {}).values()
        _fetch(location, set(shards) & set(location.remote))
    if weights and location.revision and not location.remote and not has_weights(location.folder):
        raise EnvironmentFailure(
            f"the weights of {location.name} are not in the cache, and the Hub is out of reach",
            "Check the network and HF_HUB_OFFLINE, then run the command again.",
        )


def has_weights(folder: Path) -> bool:
    """Tell whether a folder holds weights, or at least claims to."""
    return any((folder / name).is_symlink() or (folder / name).exists() for name in WEIGHT_FILES)


def _fetch(location: Location, names: Collection[str]) -> None:
    # Where the Hub fails to list a folder, `snapshot_download` returns what is there as complete.
    if missing := [name for name in names if not (location.folder / name).exists()]:
        fetch = partial(_hub().hf_hub_download, location.name, revision=location.revision)
        with _asking_hub(location.name), ThreadPoolExecutor(_DOWNLOADS) as pool:
            list(pool.map(fetch, missing))


def remote_headers(location: Location) -> dict[str, TensorInfo] | None:
    """Read the tensor headers of a model on the Hub, without its weights."""
    if not set(WEIGHT_FILES[:2]) & set(location.remote):
        return None
    with _asking_hub(location.name):
        found = _hub().get_safetensors_metadata(location.name, revision=location.revision)
    return {
        name: TensorInfo(DTYPE_NAMES.get(tensor.dtype) or tensor.dtype, tuple(tensor.shape))
        for file in found.files_metadata.values()
        for name, tensor in file.tensors.items()
    }


def _hub() -> Any:
    from huggingface_hub import HfApi

    return HfApi()


@contextmanager
def _asking_hub(repository: str) -> Generator[None]:
    from huggingface_hub import errors

    sign_in = "set HF_TOKEN or run `hf auth login`"
    try:
        yield
    except InputError:
        raise
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated, and you have no access to it",
            f"Accept its terms on its Hub page, then {sign_in}.",
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{repository} has no such revision", "Give a branch, a tag or a commit after the @."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(
            f"{repository} lacks a file that a transformers model needs, such as {CONFIG}",
            "Give a model in transformers' format.",
        ) from error
    except Exception as error:  # The client passes on those of its HTTP library, which varies.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise InputError(
                f"{repository} is neither a local directory nor a Hub model that you can access",
                f"Check its spelling. If it is private or gated, {sign_in}.",
            ) from error
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise EnvironmentFailure(
            f"cannot fetch {repository} from the Hub: {reason}",
            "Check the network, free space and HF_HUB_OFFLINE, then run the command again.",
        ) from error
