"""Prepare all that `data.*` names, before any rank starts."""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from datetime import date
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from ...common import machine
from ...common.errors import InputError
from ...common.fingerprints import Snapshot, digest, key
from ...common.text import counted, printable
from ...profiles.settings import Profile
from . import earlier
from .batches import Part, Pool
from .cache import cached, using_cache
from .corpus import default_text
from .documents import BadRows, Block, Documents, Tally, Writer
from .images.reading import SUFFIXES, Finder
from .images.table import are_unchanged
from .packing import Sequences, pack, pack_pairs
from .reading.files import Files
from .reading.folders import files_of, is_hub
from .reading.forms import Form
from .reading.hub import HubDataset
from .reading.indexed import describe_indexed
from .tokenizing.encoder import Encoder, Options
from .tokenizing.images import ImageEncoder
from .tokenizing.workers import Source, tokenize
from .vocabulary import Vocabulary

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
    split: int = 0
    images: int = 0

    def __str__(self) -> str:
        counts = {"sample": self.samples, "token": self.tokens, "sequence": self.sequences}
        counts |= {"image": self.images} if self.images else {}
        held = ", ".join(counted(count, noun) for noun, count in counts.items())
        more = {"cut to train.seq_len": self.cut, "left out with nothing to learn": self.empty}
        more["split into several samples, since the template rewrites earlier turns"] = self.split
        return "; ".join([f"{self.source}: {held}", *(f"{n:,} {t}" for t, n in more.items() if n)])


class Prepared(BaseModel):
    """A job's data, tokenized and packed.

    Attributes:
        warnings: What the user should know of it.
        day: The date that the chat template has written, if it writes one.
        formerly: The names that format 1 gave to the tokens of the same files.
    """

    model_config = ConfigDict(frozen=True)

    training: list[Pool]
    validation: list[Pool]
    counts: list[Counts]
    warnings: list[str] = []
    day: date | None = None
    formerly: list[str] | None = None

    def digest(self) -> str:
        """Return what changes whenever the tokens to train on do, apart from their date."""
        return _digest(self.training)

    def held_out_digest(self) -> str:
        """Return the same for those to validate on."""
        return _digest(self.validation)

    def folders(self) -> list[Path]:
        """List the cache's entries that it reads."""
        read = [part.sequences for part in parts_of([*self.training, *self.validation])]
        return sorted({entry.folder for each in read for entry in (each, each.documents)})

    @property
    def has_images(self) -> bool:
        """Whether there are any, to train on or to validate on."""
        return any(
            p.sequences.documents.images for p in parts_of([*self.training, *self.validation])
        )

    @property
    def trains_on_images(self) -> bool:
        """Whether any is within the sequences that are trained on."""
        return any(part.has_images() for part in parts_of(self.training))

    def stop_tokens(self) -> list[int]:
        """List the tokens with which the model learns to end an answer."""
        return sorted({t for p in parts_of(self.training) for t in p.sequences.documents.stops})

    def is_what_became_of(self, stored: "Prepared") -> bool:
        """Tell whether an earlier job of format 1 had its tokens from the same files."""
        own = {part.sequences.documents.digest for part in parts_of(self.training)}
        theirs = [part.sequences.documents for part in parts_of(stored.training)]
        names = self.formerly or ()
        is_same = all(found.folder.name in names or found.digest in own for found in theirs)
        return stored.formerly is None and is_same and len(stored.counts) == len(self.counts)


def parts_of(pools: Sequence[Pool]) -> list[Part]:
    """List the parts of some pools, in the order of the files."""
    return [part for pool in pools for part in pool.parts]


def _digest(pools: Sequence[Pool]) -> str:
    def of(part: Part) -> tuple[str | int, ...]:
        documents, rows = part.sequences.documents, part.sequences.held_rows
        return documents.digest, 0 if documents.is_dated else part.count, *[rows] * bool(rows)

    stated = [*map(of, parts_of(pools))]
    return hashlib.sha256(repr(stated).encode()).hexdigest()[:16]


@using_cache()
def prepare_data(profile: Profile, words: Vocabulary) -> Prepared:
    """Check, tokenize and pack the data, or find that done. `words` learns where answers stop.

    Raises:
        InputError: Rows are bad, or do not fit the model. All are named.
    """
    data, sources = profile.data, _Sources(profile, words)
    training = [sources.open(path) for path in data.path or [None]]
    held_out = [part for path in data.validation for part in sources.open(path, validates=True)]
    if sources.problems:
        raise BadRows(sources.problems)
    sources.check_columns()

    for parts in training if data.validation_fraction else ():
        for index, part in enumerate(parts):
            kept = part.count - part.sequences.held_out
            if kept < 1:
                raise InputError(
                    "data.validation_fraction leaves none of "
                    f"{counted(part.sequences.samples, 'sample')} to train on",
                    "Lower it or train.seq_len, or give data.validation instead.",
                )
            parts[index] = Part(sequences=part.sequences, first=0, count=kept)
            held_out.append(Part(sequences=part.sequences, first=kept, count=part.count - kept))
    pools = [Pool(parts=p, weight=w) for p, w in zip(training, data.weights, strict=False)]
    documents = [part.sequences.documents for part in chain(*training, held_out)]
    prepared = Prepared(
        training=pools or [Pool(parts=[*chain(*training)])],
        validation=[Pool(parts=held_out)] if held_out else [],
        counts=sources.counts,
        warnings=[*dict.fromkeys([*_warnings(profile, documents), *sources.warnings])],
        day=sources.options.day if any(found.is_dated for found in documents) else None,
        formerly=sources.formerly,
    )
    words.stop_at(prepared.stop_tokens())
    return prepared


def _warnings(profile: Profile, documents: Sequence[Documents]) -> Iterator[str]:
    recipe = profile.train.recipe
    if recipe != "pretrain" and not profile.data.path:
        yield f"data.path is not set, so train.recipe={recipe} runs on a short demonstration text"
    if recipe == "pretrain" and any(d.are_chats and not d.are_pairs for d in documents):
        yield "train.recipe=pretrain learns the prompts of chats too; sft learns only the answers"
    for found in documents:
        yield from found.warnings


class _Sources:
    """Opens one source after another, and collects their counts and their bad rows."""

    def __init__(self, profile: Profile, words: Vocabulary) -> None:
        self._profile, self._words, data = profile, words, profile.data
        self.options = Options(
            Form.of(profile, sees=words.sees),
            masks=profile.train.recipe != "pretrain" or profile.train.objective == "dpo",
            stops=tuple(words.stop_tokens),
            arguments=data.template_arguments,
            may_drop=data.may_drop,
            day=(data.date or date.today()) if words.asks_for_date else None,
            finder=Finder(
                data.image_root and data.image_root.expanduser().absolute(), data.fetch_images
            ),
        )
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.formerly: list[str] = []
        self.counts: list[Counts] = []
        self._read: list[Documents] = []

    def check_columns(self) -> None:
        """Refuse a column of `data.columns` that no row has, as when it is misspelt."""
        found = {name for documents in self._read for name in documents.named}
        for ours, theirs in self.options.form.columns.items():
            if self._read and ours not in found:
                raise InputError(
                    f"data.columns.{ours} is {theirs}, and no row has that column",
                    "Correct its spelling, or leave the setting out.",
                )

    def open(self, source: Path | None, *, validates: bool = False) -> list[Part]:
        name, length = str(source or "the default text"), self._profile.train.seq_len
        try:
            read = self._documents(source, validates)
            packed = [self._pack(found, name, validates=validates) for found in read]
        except BadRows as error:
            self.problems += error.problems
            return []
        counts = Counts(
            source=name,
            samples=sum(p.samples for p in packed),
            tokens=sum(p.tokens for p in packed),
            sequences=sum(p.count * (1 + p.documents.are_pairs) for p in packed),
            cut=sum(p.cut for p in packed),
            empty=sum(p.empty for p in packed),
            split=sum(p.documents.split for p in packed),
            images=sum(p.documents.images for p in packed),
        )
        long = counts.cut + counts.empty - sum(p.documents.empty for p in packed)
        if not counts.sequences:
            longest = max(np.diff(found.offsets()).max(initial=0) for found in read)
            smaller = ", or make images smaller with data.image_options" * bool(counts.images)
            raise InputError(
                f"{name} has nothing to learn from, in {counted(counts.empty, 'sample')}",
                f"No answer begins within train.seq_len={length} tokens, and the longest sample "
                f"has {longest:,}. Raise that{smaller}."
                if long
                else "A text needs two tokens, and a chat an assistant's answer that is not empty "
                "and has neither the weight 0 nor the label false.",
            )
        if long:
            self.warnings.append(
                f"train.seq_len={length} is too short for {counted(long, 'sample')} of {name}, "
                "whose end is not learned"
            )
        self.counts.append(counts)
        return [Part(sequences=p, first=0, count=p.count) for p in packed if p.count]

    def _documents(self, source: Path | None, validates: bool) -> list[Documents]:
        if source is None:
            text = default_text()[:_DEFAULT_CHARACTERS]
            return [self._cached((text, self._words.size), partial(self._default, text))]
        if is_hub(source):
            dataset = HubDataset.open(source)
            self.formerly.append(earlier.name_of(dataset.version, self._profile, self._words))
            build = partial(self._tokenized, dataset, source)
            self._read.append(self._cached(dataset.version, build))
            return self._read[-1:]
        listing = files_of(source, validates=validates)
        if listing.left_out and not validates:
            self.warnings.append(
                f"{counted(len(listing.left_out), 'file')} of a test or validation split in "
                f"{source} {_are(listing.left_out)} not trained on ({_first(listing.left_out)}); "
                "data.validation takes such files"
            )
        pictures = SUFFIXES if self._words.sees else ()
        if unread := [path for path in listing.unread if path.suffix.lower() not in pictures]:
            self.warnings.append(
                f"{counted(len(unread), 'path')} in {source} {_are(unread)} not "
                f"read ({_first(unread)}); to train on one, name it in data.path, "
                "in a format of docs/data.md"
            )
        found: list[Documents] = []
        for index in (file for file in listing.files if file.suffix == ".idx"):
            pair = [index, index.with_suffix(".bin")]
            build = _unless_changed(pair, partial(describe_indexed, index))
            found.append(cached(Documents, (index, digest(pair)), build))
        if readable := [file for file in listing.files if file.suffix != ".idx"]:
            self.formerly.append(earlier.name_of_files(source, self._profile, self._words))
            files = Files(readable, self.options.form.is_header)
            build = _unless_changed(readable, partial(self._tokenized, files, source))
            found.append(self._cached((readable, digest(readable)), build))
            self._read.append(found[-1])
        return found

    def _cached(self, rows: object, build: Callable[[Path], Documents]) -> Documents:
        words = (self._words.digest, self._words.chooses_class, self._words.processor_digest)
        return cached(Documents, (rows, words, asdict(self.options), _code()), build, are_unchanged)

    def _default(self, text: str, folder: Path) -> Documents:
        if tokenizer := self._words.tokenizer:
            ids: Any = np.array(tokenizer(text, verbose=False)["input_ids"], np.uint32)
        else:
            ids = np.array([byte % self._words.size for byte in text.encode()], np.uint32)
        tally = Tally(rows=1, largest=int(ids.max()))
        with Writer(folder) as writer:
            writer.add(
                Block(ids.tobytes(), b"", np.array([len(ids)]), ["the default text"], b"", tally)
            )
            return writer.finish()

    def _tokenized(self, rows: Source, source: Path, folder: Path) -> Documents:
        words, images = self._words, None
        if not (tokenizer := words.tokenizer):
            raise InputError(
                f"the model has no tokenizer to read {source} with",
                "Add one to its folder, or give tokens as Megatron's .bin and .idx.",
            )
        if words.sees:
            images = ImageEncoder(words.image_token, words.load_processor, self.options.finder)
        found = tokenize(rows, Encoder(tokenizer, self.options, images), folder, source.name)
        digest = key(found.digest, words.processor_digest) if found.images else found.digest
        return found.model_copy(update={"digest": digest, "are_pairs": self.options.form.pairs})

    def _pack(self, documents: Documents, name: str, *, validates: bool) -> Sequences:
        self._words.check_fits(documents.largest_token, name)
        train, packing = self._profile.train, self._profile.data.packing
        fraction = 0.0 if validates else self._profile.data.validation_fraction
        options: dict[str, Any] = {
            "length": train.seq_len,
            "seed": train.seed,
            "fraction": fraction,
        }
        if train.objective != "dpo":
            arrange = partial(pack, documents, packing=packing, **options)
        elif documents.are_pairs:
            drops = "pairs" in self._profile.data.may_drop
            arrange = partial(pack_pairs, documents, may_drop=drops, **options)
        else:
            raise InputError(
                f"train.objective=dpo learns from pairs of answers, and {name} has none",
                "Give data.path rows of prompt, chosen and rejected.",
            )
        found = cached(
            Sequences, (documents.folder.name, documents.digest, arrange.keywords), arrange
        )
        return found.model_copy(update={"documents": documents})


def _are(paths: Sequence[Path]) -> str:
    return "is" if len(paths) == 1 else "are"


def _first(paths: Sequence[Path]) -> str:
    return ", ".join(printable(path.name) for path in paths[:3]) + ", ..." * (len(paths) > 3)


def _unless_changed(
    files: list[Path], build: Callable[[Path], Documents]
) -> Callable[[Path], Documents]:
    """Keep nothing that was made of files which have changed since now, not even to go on from."""
    seen = Snapshot.of(files)

    def checked(folder: Path) -> Documents:
        try:
            return build(folder)
        finally:
            if seen != Snapshot.of(files):
                shutil.rmtree(folder)
            seen.check()

    return checked


@cache
def _code() -> str:
    """Digest the code that makes tokens: ours, and the libraries'."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    versions = machine.versions()
    return key(digest(files), versions["transformers"], versions["tokenizers"])


def data_problems(profile: Profile) -> Iterator[str]:
    """Say what is wrong with `data.*`, without reading any data."""
    data = profile.data
    for validates, sources in enumerate((data.path, data.validation)):
        for source in (source for source in sources if not is_hub(source)):
            try:
                files_of(source, validates=bool(validates))
            except InputError as error:
                yield f"{error.cause}. {error.remedy}"
    if data.weights and len(data.weights) != len(data.path):
        yield f"data.weights has {len(data.weights)} entries, and data.path {len(data.path)}"
    if data.chat_template and not data.chat_template.expanduser().is_file():
        yield f"data.chat_template: {data.chat_template} is not a file"
    if data.image_root and not data.image_root.expanduser().is_dir():
        yield f"data.image_root: {data.image_root} is not a directory"
    named = data.columns.model_dump(exclude_none=True).keys()
    if (
        len([form for form in ({"text"}, {"messages"}, {"prompt", "completion"}) if form & named])
        > 1
    ):
        yield "data.columns names more than one of text, messages, and prompt with completion"
