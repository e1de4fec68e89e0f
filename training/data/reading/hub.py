"""Read a split of a dataset on the Hub."""

import re
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....common.errors import EnvironmentFailure, InputError
from .rows import Rows, without_nulls

_HUB = re.compile(
    r"hf:(?P<name>[^:@]+)(@(?P<revision>[^:]+))?(:(?P<split>[^:]*)(:(?P<subset>.+))?)?"
)


@dataclass(frozen=True)
class HubDataset:
    """One split of a dataset, opened by `datasets` for streaming."""

    name: str
    builder: Any
    split: str

    @classmethod
    def open(cls, source: Path) -> "HubDataset":
        """Resolve `hf:ORG/NAME[@REVISION][:SPLIT[:SUBSET]]`."""
        import datasets

        if not (match := _HUB.fullmatch(str(source))):
            raise InputError(f"{source} names no dataset", "Write hf:ORG/NAME[:SPLIT[:SUBSET]].")
        with _asking_datasets(str(source)):
            builder: Any = datasets.load_dataset_builder(  # pyright: ignore[reportUnknownMemberType]
                match["name"], match["subset"], revision=match["revision"]
            )
        return cls(str(source), builder, match["split"] or "train")

    @property
    def version(self) -> str:
        """What changes with its files: `datasets` names its cache after their commit or time."""
        return f"{self.builder.cache_dir}:{self.split}"

    def share_read(self) -> float | None:
        """A stream does not know its length."""
        return None

    def __iter__(self) -> Rows:
        with _asking_datasets(self.name):
            rows = self.builder.as_streaming_dataset(self.split)
            # Images come as their bytes.
            for number, row in enumerate(rows.decode(False) if rows.features else rows, start=1):
                yield f"{self.name}, row {number}", without_nulls(row)


@contextmanager
def _asking_datasets(name: str) -> Generator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError) as error:
        raise InputError(
            f"cannot read the dataset {name}: {error}",
            "Check its name, split and subset. If it is private or gated, set HF_TOKEN.",
        ) from error
    except Exception as error:
        raise EnvironmentFailure(
            f"cannot fetch the dataset {name}: {error}",
            "Check the network and HF_HUB_OFFLINE, then run the command again.",
        ) from error
