"""Reading a file that a user names, which may be anything: huge, endless or a pipe."""

import os
from pathlib import Path

from srdlab.util.errors import UsageError
from srdlab.util.values import show_size

CHUNK = 2**20


def read(path: Path, what: str, limit: int) -> bytes:
    chunks: list[bytes] = []
    try:
        with path.open("rb") as file:
            size, seen = os.fstat(file.fileno()).st_size, 0
            while max(size, seen) <= limit and (chunk := file.read(CHUNK)):
                chunks.append(chunk)
                seen += len(chunk)
    except OSError as error:
        raise UsageError(f"cannot read the {what} {path}: {error.strerror}") from None
    if max(size, seen) > limit:
        raise UsageError(f"{path} is over {show_size(limit)}, the limit for a {what}")
    return b"".join(chunks)
