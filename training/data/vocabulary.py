"""The config and tokenizer that the trained model is to have."""

import hashlib
import json
import shlex
import tempfile
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from ...bridge.formats.files import parse_json
from ...bridge.hf import hub
from ...bridge.hf.context import lengthened
from ...bridge.hf.source import config_bytes
from ...bridge.vision.config import TEXT
from ...bridge.vision.families import vision_family_of
from ...common import limits
from ...common.errors import InputError
from ...common.fingerprints import key
from ...profiles.settings import Profile
from .corpus import load_tokenizer
from .images import processor

_GENERATION = "generation_config.json"
_TEMPLATES = ("chat_template.", "additional_chat_templates/")


class Vocabulary:
    """A model's files, as the settings and the data change them.

    Attributes:
        assets: The files.
        size: The rows of its embeddings.
        added: The tokens whose embeddings start afresh.
        digest: Changes with the tokenizer's files.
        sees: Whether it takes images, and has a processor for them.
    """

    def __init__(self, assets: Mapping[str, bytes], size: int, profile: Profile) -> None:
        self.assets, self.size = assets, size
        self.added: list[int] = []
        is_whole = vision_family_of(self._entries(hub.CONFIG)) and not profile.convert.text_only
        self.sees = bool(is_whole) and processor.has_processor(assets)
        if length := profile.train.context:
            self.assets = {**assets, hub.CONFIG: config_bytes(lengthened(self.config, length))}
        if profile.data.image_options:
            self._change_processor(profile.data.image_options)
        if profile.train.add_tokens or profile.data.chat_template:
            self._change(profile)
        names = (n for n in sorted(self.assets) if n != hub.CONFIG and not hub.is_of_processor(n))
        files = (self.assets[name] for name in names)
        self.digest = hashlib.sha256(b"".join(files)).hexdigest()

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, or `None` if the model has none. Loading it takes seconds."""
        with self._on_disk() as folder:
            tokenizer = load_tokenizer(folder)
        # A processor reads this file, and a tokenizer does not.
        if tokenizer and self.sees and "chat_template.jinja" not in self.assets:
            stated = self._entries("chat_template.json").get("chat_template")
            tokenizer.chat_template = stated or tokenizer.chat_template
        return tokenizer

    @property
    def config(self) -> dict[str, Any]:
        """The entries of `config.json`."""
        return self._entries(hub.CONFIG)

    def load_processor(self) -> processor.Processor:
        """Load the processor of a model that `sees`."""
        with self._on_disk() as folder:
            return processor.Processor(folder)

    @cached_property
    def image_token(self) -> int:
        """The token that gets an image's features, in a model that `sees`."""
        return transformers_config(self._entries(hub.CONFIG)).image_token_id

    @property
    def processor_digest(self) -> str:
        """Changes with how images are processed."""
        return key([self._entries(name) for name in processor.FILES])

    @contextmanager
    def _on_disk(self) -> Generator[Path]:
        with tempfile.TemporaryDirectory(prefix="tokenizer-") as folder:
            for name, content in self.assets.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            yield Path(folder)

    @property
    def chooses_class(self) -> list[Any]:
        """The entries of the config by which transformers reads the same files in other ways."""
        config = self._entries(hub.CONFIG)
        return [config.get(name) for name in ("model_type", "tokenizer_class")]

    @property
    def asks_for_date(self) -> bool:
        """Whether a chat template may write today's date."""
        names = ("tokenizer_config.json", *_TEMPLATES)
        return any(b"strftime_now" in self.assets[n] for n in self.assets if n.startswith(names))

    @property
    def stop_tokens(self) -> list[int]:
        """The tokens at which transformers stops generating with this model."""
        stated = self._entries(_GENERATION if _GENERATION in self.assets else hub.CONFIG)
        stops: Any = stated.get("eos_token_id", stated.get(TEXT, {}).get("eos_token_id"))
        listed = cast("list[Any]", stops) if isinstance(stops, list) else [stops]
        return [token for token in listed if type(token) is int]

    def stop_at(self, tokens: Sequence[int]) -> None:
        """Have the trained model stop at these tokens too."""
        if not (new := [token for token in tokens if token not in self.stop_tokens]):
            return
        config = self._entries(hub.CONFIG)
        start = {name: config[name] for name in ("bos_token_id", "pad_token_id") if name in config}
        entries = self._entries(_GENERATION) or start
        # With this mark, transformers would take the model's config for the truth.
        entries.pop("_from_model_config", None)
        entries["eos_token_id"] = [*self.stop_tokens, *new]
        self.assets = {**self.assets, _GENERATION: config_bytes(entries)}

    def check_fits(self, token: int, source: str) -> None:
        """Refuse a token of the data for which the model has no embedding."""
        if token < self.size:
            return
        if not (self.tokenizer and token < len(self.tokenizer)):
            raise InputError(
                f"{source} has the token {token}, and the model knows {self.size} tokens",
                "Tokenize it with this model's tokenizer.",
            )
        text = self.tokenizer.convert_ids_to_tokens(token)
        setting = shlex.quote(f"train.add_tokens={json.dumps([text], ensure_ascii=False)}")
        raise InputError(
            f"the tokenizer has {len(self.tokenizer):,} tokens and the model's embedding only "
            f"{self.size:,} rows, and {source} needs the token {token}, {text}",
            f"Add --set {setting}, which grows the embedding up to there. Adapters would leave "
            "the new rows frozen, so that takes train.recipe=sft or pretrain.",
        )

    def _entries(self, name: str) -> dict[str, Any]:
        return parse_json(self.assets.get(name, b"{}"), Path(name))

    def _change_processor(self, options: Mapping[str, Any]) -> None:
        if not self.sees:
            raise InputError("data.image_options needs a model that takes images", "Leave it out.")
        options = self.load_processor().checked(options)
        alone, joint = map(self._entries, processor.FILES)
        if "image_processor" in joint:
            joint["image_processor"] = processor.changed(joint["image_processor"], options)
            self.assets = {**self.assets, processor.FILES[1]: config_bytes(joint)}
        if alone:
            changed = config_bytes(processor.changed(alone, options))
            self.assets = {**self.assets, processor.FILES[0]: changed}
        try:
            self.load_processor().try_out()
        except Exception as error:  # Nothing has checked the values before.
            raise InputError(
                f"the image processor fails with data.image_options: {error!s:.200}",
                "Give each a value of the kind that the model's processor files have.",
            ) from error

    def _change(self, profile: Profile) -> None:
        if not (tokenizer := self.tokenizer):
            raise InputError(
                "train.add_tokens and data.chat_template need a tokenizer, and the model has none",
                "Add one to its folder.",
            )
        kept = dict(self.assets)
        if template := profile.data.chat_template:
            tokenizer.chat_template = _read_template(template.expanduser())
            kept = {name: kept[name] for name in kept if not name.startswith(_TEMPLATES)}
        known, named = tokenizer.get_vocab(), [*dict.fromkeys(profile.train.add_tokens)]
        new = [token for token in named if token not in known]
        tokenizer.add_tokens(new, special_tokens=True)
        with tempfile.TemporaryDirectory(prefix="tokenizer-") as folder:
            tokenizer.save_pretrained(folder)
            files = hub.read_assets(Path(folder))
        # Some models have spare rows already, and some tokenizers have tokens without any.
        needed = max(tokenizer.convert_tokens_to_ids(named), default=0) + 1
        self.added = sorted({*tokenizer.convert_tokens_to_ids(new), *range(self.size, needed)})
        if needed > self.size:
            self.size = needed
            config = self._entries(hub.CONFIG)
            for holder in (config.get(TEXT, config), *[config] * ("vocab_size" in config)):
                holder["vocab_size"] = needed
            files[hub.CONFIG] = config_bytes(config)
        self.assets = kept | files


def transformers_config(entries: Mapping[str, Any]) -> Any:
    """Have transformers read a `config.json`."""
    from transformers import AutoConfig

    try:
        return cast("Any", AutoConfig).for_model(**entries)
    except Exception as error:  # Its validators raise their own.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"transformers cannot read {hub.CONFIG}: {reason:.200}", "Give a model that it knows."
        ) from error


def _read_template(path: Path) -> str:
    limits.TEMPLATE_BYTES.check(path.stat().st_size, path)
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8", "Save it as that.") from error
