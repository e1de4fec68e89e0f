"""Tell people of a failure, through a Prefect notification block."""

import logging
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block

from ...common.errors import InputError
from ...common.text import printable

_log = logging.getLogger(__name__)


@contextmanager
def notifying(slug: str | None, subject: str) -> Generator[list[str]]:
    """Send the error that ends this block, followed by the lines that were added to the list.

    Raises:
        InputError: There is no such block. That is found out first, not on the night it is needed.
    """
    block, lines = _load(slug) if slug else None, list[str]()
    try:
        yield lines
    except Exception as error:
        if block:
            try:
                with block.raise_on_failure():
                    block.notify(printable("\n".join([str(error), *lines])), subject)
            except Exception:  # Its message may hold the webhook's secret address.
                _log.warning("The block %s could not send its notification.", slug)
        raise


def _load(slug: str) -> Any:
    remedy = "Name one as TYPE/NAME, such as slack-webhook/ml-team; `prefect block ls` lists them."
    try:
        block: Any = Block.load(slug)  # pyright: ignore[reportUnknownMemberType]
    except (ValueError, KeyError) as error:
        raise InputError(f"Prefect has no block {slug}", remedy) from error
    if not isinstance(block, NotificationBlock):
        raise InputError(f"the block {slug} sends no notifications", remedy)
    return block
