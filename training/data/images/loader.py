"""Decode and process images on other threads, while the step before theirs is trained."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from threading import local
from typing import Any

from .processor import Processor
from .reading import decoded
from .table import Stored

#: The images of one call of the processor, sample by sample.
type Request = tuple[tuple[Stored, ...], ...]

_MOST_THREADS = 4


class Loader:
    """Holds the inputs of the batch in hand and of the next."""

    def __init__(self, assets: Path) -> None:
        self._assets, self._threads = assets, local()
        self._pool = ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))), "images")
        self._current: dict[Request, Future[dict[str, Any]]] = {}
        self._next: dict[Request, Future[dict[str, Any]]] = {}

    @cached_property
    def processor(self) -> Processor:
        """The model's."""
        return Processor(self._assets)

    def start(self, requests: Iterable[Request]) -> None:
        """Begin with the next batch, and let go of the one before the last."""
        begun = {
            r: self._pool.submit(self._load, self.processor, r) for r in dict.fromkeys(requests)
        }
        self._current, self._next = self._next, begun

    def take(self, request: Request) -> dict[str, Any]:
        """Return the inputs, after making them if they were not started."""
        begun = self._current.get(request) or self._next.get(request)
        return (begun or self._pool.submit(self._load, self.processor, request)).result()

    def _load(self, processor: Processor, request: Request) -> dict[str, Any]:
        # A tokenizer does not take calls from two threads at once.
        own: Processor = vars(self._threads).get("own") or deepcopy(processor)
        self._threads.own = own
        return own.inputs([[decoded(image.read()) for image in sample] for sample in request])
