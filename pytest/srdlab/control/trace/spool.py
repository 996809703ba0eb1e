"""A diagram's rows in a temporary file. Drawing takes two passes, since the first line depends on every row."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO

from srdlab.control.trace.ladder import Row
from srdlab.util.errors import SrdlabError

ROWS_PER_BATCH = 1000
BYTES_IN_MEMORY = 2**20


class _Spool:
    def __init__(self, file: IO[bytes], rows: Iterator[Row]) -> None:
        self._file, self._batches = file, 0
        try:
            while batch := list(islice(rows, ROWS_PER_BATCH)):
                pickle.dump(batch, file)
                self._batches += 1
            file.flush()
        except OSError as error:
            raise SrdlabError(f"cannot keep the diagram's rows: {error.strerror}; TMPDIR says where they go") from None

    def __iter__(self) -> Iterator[Row]:
        self._file.seek(0)
        for _ in range(self._batches):
            yield from pickle.load(self._file)


@contextmanager
def spooled(rows: Iterable[Row]) -> Iterator[Iterable[Row]]:
    """The same rows, to go through any number of times."""
    with tempfile.SpooledTemporaryFile(BYTES_IN_MEMORY) as file:
        yield _Spool(file, iter(rows))
