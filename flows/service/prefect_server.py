"""Prefect's command, with a server whose transactions wait for each other.

In SQLite, one that reads and then writes fails at once if another has written meanwhile. The
server answers that with a 503, which its UI does not try again.
"""

import runpy
from typing import Any

from prefect.server.database.configurations import AioSqliteConfiguration

_begin = AioSqliteConfiguration.begin_transaction


def _begin_for_writing(self: Any, session: Any, with_for_update: bool = False) -> Any:
    return _begin(self, session, with_for_update=True)


if __name__ == "__main__":
    AioSqliteConfiguration.begin_transaction = _begin_for_writing
    runpy.run_module("prefect", run_name="__main__")
