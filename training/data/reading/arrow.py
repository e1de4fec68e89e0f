"""Read Parquet and Arrow."""

# pyarrow is untyped.
# pyright: reportUnknownMemberType=false

from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

from ....common import limits
from .messages import parsed
from .rows import Rows, Unreadable, past, without_nulls

_BLOCK_BYTES = 1 << 20
_JSON = "extension<arrow.json>"


def read_arrow(path: Path, file: BufferedReader, *, is_parquet: bool) -> Rows:
    """Yield the rows as they were before Arrow gave them one type."""
    number = 0
    for batch in _parquet(file) if is_parquet else _ipc(file):
        if isinstance(batch, Unreadable):
            yield f"{path}, row {number + 1} or one after it", batch
            return
        with_json = [column for column in batch.schema if _JSON in str(column.type)]
        for row in map(without_nulls, batch.to_pylist(maps_as_pydicts="strict")):
            number += 1
            try:
                row |= {c.name: _decoded(row.get(c.name), c.type, c.name) for c in with_json}
            except ValueError as error:
                row = Unreadable(str(error))
            yield f"{path}, row {number}", row


def _decoded(value: Any, kind: Any, name: str) -> Any:
    """`datasets` stores values that differ in their keys or types as JSON text."""
    match value:
        case str() if str(kind) == _JSON:
            return parsed(value, name)
        case [*items] if hasattr(kind, "value_type"):
            return [_decoded(item, kind.value_type, name) for item in items]
        case {**entries} if hasattr(kind, "fields"):
            return {k: _decoded(inner, kind.field(k).type, name) for k, inner in entries.items()}
        case _:
            return value


def _ipc(file: BufferedReader) -> Iterator[Any]:
    """`datasets` saves Arrow's stream format, and pandas and Polars its file format."""
    from pyarrow import ipc

    is_stream = not file.peek(6).startswith(b"ARROW1")
    reader: Any = ipc.open_stream(file) if is_stream else ipc.open_file(file)
    return iter(reader) if is_stream else map(reader.get_batch, range(reader.num_record_batches))


def _parquet(file: BufferedReader) -> Iterator[Any]:
    from pyarrow import parquet

    reader: Any = parquet.ParquetFile(file, buffer_size=_BLOCK_BYTES, pre_buffer=False)
    for index in range(reader.num_row_groups):
        group = reader.metadata.row_group(index)
        row_bytes = 1 + group.total_byte_size // max(1, group.num_rows)
        if row_bytes > 4 * limits.ROW_CHARACTERS.most:
            yield past(limits.ROW_CHARACTERS)
        rows = min(256, 1 + _BLOCK_BYTES // row_bytes)
        yield from reader.iter_batches(rows, row_groups=[index], use_threads=False)
