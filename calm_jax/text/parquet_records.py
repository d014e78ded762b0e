"""Streams the rows of a Parquet file."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator

from calm_jax._util.types import JsonObject
from calm_jax.text.files import File, decompressed, is_compressed


def parquet_records(
    path: File, choose: Callable[[list[str]], list[str]] = list
) -> Iterator[tuple[int, JsonObject]]:
    """Each row with its number. `choose` picks the columns to read from their names."""
    import pyarrow.parquet  # slow to import

    with contextlib.ExitStack() as stack:
        file = stack.enter_context(decompressed(path))
        if is_compressed(path):  # Parquet is read from its end
            stream, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file)
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        batches = table.iter_batches(batch_size=256, columns=choose(table.schema_arrow.names))
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
