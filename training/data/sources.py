"""Prepare all that `data.*` names, before any rank starts."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from ...bridge.hf.hub import CONFIG
from ...common.errors import InputError
from ...common.fingerprints import digest
from ...common.text import counted
from ...profiles.settings import Profile
from .batches import Part, Pool
from .cache import cached, using_cache
from .corpus import default_text
from .documents import (
    BadRows,
    Documents,
    Encoded,
    encode,
    write_documents,
)
from .files import HubDataset, files_of, is_hub, read_file
from .indexed import describe_indexed
from .packing import Sequences, pack

# So short that the default run passes over it several times, and its loss visibly falls.
_DEFAULT_CHARACTERS = 1100


class Counts(BaseModel):
    """What became of one source."""

    model_config = ConfigDict(frozen=True)

    source: str
    samples: int
    tokens: int
    sequences: int
    cut: int
    empty: int

    def __str__(self) -> str:
        counts = {"sample": self.samples, "token": self.tokens, "sequence": self.sequences}
        held = ", ".join(counted(count, noun) for noun, count in counts.items())
        losses = {"cut to train.seq_len": self.cut, "left out with nothing to learn": self.empty}
        return "; ".join(
            [f"{self.source}: {held}", *(f"{n:,} {t}" for t, n in losses.items() if n)]
        )


class Prepared(BaseModel):
    """A job's data, tokenized and packed."""

    model_config = ConfigDict(frozen=True)

    training: list[Pool]
    validation: list[Pool]
    counts: list[Counts]

    def digest(self) -> str:
        """Return what changes whenever the tokens to train on do."""
        return _digest(self.training)

    def held_out_digest(self) -> str:
        """Return the same for those to validate on."""
        return _digest(self.validation)

    def folders(self) -> list[Path]:
        """List the cache's entries that it reads."""
        read = [part.sequences for pool in self.training + self.validation for part in pool.parts]
        return sorted({entry.folder for each in read for entry in (each, each.documents)})


def _digest(pools: Sequence[Pool]) -> str:
    parts = [part for pool in pools for part in pool.parts]
    stated = [(part.sequences.documents.digest, part.count) for part in parts]
    return hashlib.sha256(repr(stated).encode()).hexdigest()[:16]


@using_cache()
def prepare_data(
    profile: Profile, assets: Mapping[str, bytes], tokenizer: Callable[[], Any], vocabulary: int
) -> Prepared:
    """Check, tokenize and pack the data, or find that done.

    Args:
        profile: The settings.
        assets: The tokenizer's files, by which its tokens are cached.
        tokenizer: Loads the tokenizer, which takes seconds, or returns `None` if there is none.
        vocabulary: How many tokens the model has.

    Raises:
        InputError: Rows are bad, or do not fit the model. All are named.
    """
    data, sources = profile.data, _Sources(profile, assets, cache(tokenizer), vocabulary)
    training = [sources.open(path) for path in data.path or [None]]
    held_out = [part for path in data.validation for part in sources.open(path)]
    if sources.problems:
        raise BadRows(sources.problems)

    for parts in training if data.validation_fraction else ():
        for index, part in enumerate(parts):
            kept = part.count - max(1, round(part.count * data.validation_fraction))
            if kept < 1:
                raise InputError(
                    f"data.validation_fraction leaves none of {part.count} sequences to train on",
                    "Lower it or train.seq_len, or give data.validation instead.",
                )
            parts[index] = Part(sequences=part.sequences, first=0, count=kept)
            held_out.append(Part(sequences=part.sequences, first=kept, count=part.count - kept))
    pools = [Pool(parts=p, weight=w) for p, w in zip(training, data.weights, strict=False)]
    return Prepared(
        training=pools or [Pool(parts=[*chain(*training)])],
        validation=[Pool(parts=held_out)] if held_out else [],
        counts=sources.counts,
    )


class _Sources:
    """Opens one source after another, and collects their counts and their bad rows."""

    def __init__(
        self,
        profile: Profile,
        assets: Mapping[str, bytes],
        tokenizer: Callable[[], Any],
        vocabulary: int,
    ) -> None:
        self._profile, self._tokenizer, self._vocabulary = profile, tokenizer, vocabulary
        files = b"".join(content for name, content in sorted(assets.items()) if name != CONFIG)
        self._tokenizer_digest = hashlib.sha256(files).hexdigest()
        self.problems: list[str] = []
        self.counts: list[Counts] = []

    def open(self, source: Path | None) -> list[Part]:
        name = str(source or "the default text")
        try:
            packed = [self._pack(documents, name) for documents in self._documents(source)]
        except BadRows as error:
            self.problems += error.problems
            return []
        counts = Counts(
            source=name,
            samples=sum(p.samples for p in packed),
            tokens=sum(p.tokens for p in packed),
            sequences=sum(p.count for p in packed),
            cut=sum(p.cut for p in packed),
            empty=sum(p.empty for p in packed),
        )
        if not counts.sequences:
            raise InputError(
                f"{name} has nothing to learn from, in {counted(counts.empty, 'sample')}",
                "A text needs two tokens, and a chat an assistant's turn that begins within "
                f"train.seq_len={self._profile.train.seq_len} tokens.",
            )
        self.counts.append(counts)
        return [Part(sequences=p, first=0, count=p.count) for p in packed if p.count]

    def _documents(self, source: Path | None) -> list[Documents]:
        if source is None:
            text = default_text()[:_DEFAULT_CHARACTERS]
            return [self._written((text, self._vocabulary), partial(self._default, text))]
        if is_hub(source):
            dataset = HubDataset.open(source)
            return [self._written(dataset.version, lambda: self._encode(dataset.rows(), source))]
        files = files_of(source)
        found = [
            cached(
                Documents,
                (index, digest([index, index.with_suffix(".bin")])),
                partial(describe_indexed, index),
            )
            for index in files
            if index.suffix == ".idx"
        ]
        if readable := [file for file in files if file.suffix != ".idx"]:
            rows = chain.from_iterable(map(read_file, readable))
            key = (readable, digest(readable))
            found.append(self._written(key, lambda: self._encode(rows, source)))
        return found

    def _written(self, key: object, encoded: Callable[[], Iterable[Encoded]]) -> Documents:
        mask_chats = self._profile.train.recipe != "pretrain"
        return cached(
            Documents,
            (key, self._tokenizer_digest, self._profile.data.text_field, mask_chats),
            lambda folder: write_documents(encoded(), folder, mask_chats=mask_chats),
        )

    def _default(self, text: str) -> list[Encoded]:
        if tokenizer := self._tokenizer():
            return [Encoded(tokenizer(text, verbose=False)["input_ids"])]
        return [Encoded([byte % self._vocabulary for byte in text.encode()])]

    def _encode(self, rows: Any, source: Path) -> Iterable[Encoded]:
        if not (tokenizer := self._tokenizer()):
            raise InputError(
                f"the model has no tokenizer to read {source} with",
                "Add one to its folder, or give tokens as Megatron's .bin and .idx.",
            )
        return encode(rows, tokenizer, self._profile.data.text_field)

    def _pack(self, documents: Documents, name: str) -> Sequences:
        if documents.largest_token >= self._vocabulary:
            raise InputError(
                f"{name} has the token {documents.largest_token}, "
                f"and the model knows {self._vocabulary} tokens",
                "Tokenize it with this model's tokenizer.",
            )
        train, packing = self._profile.train, self._profile.data.packing
        arrange = partial(pack, documents, length=train.seq_len, packing=packing, seed=train.seed)
        return cached(Sequences, (documents.folder, arrange.keywords), arrange)


def missing_sources(sources: Sequence[Path]) -> list[str]:
    """Say which entries name no data, without reading any."""
    problems: list[str] = []
    for source in (source for source in sources if not is_hub(source)):
        try:
            files_of(source)
        except InputError as error:
            problems.append(f"{error.cause}. {error.remedy}")
    return problems
