"""What the Python fuzzers share."""

import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import atheris

_SCRATCH = Path(f"/proc/self/fd/{os.memfd_create('input')}")


def as_file(content: bytes) -> Path:
    _SCRATCH.write_bytes(content)
    return _SCRATCH


def main(try_input: Callable[[bytes], None], seeds: Iterable[bytes]) -> None:
    """The arguments are libFuzzer's. The seeds go into the corpus, if they name one."""
    for corpus in filter(Path.is_dir, map(Path, sys.argv[1:2])):
        for number, seed in enumerate(seeds):
            (corpus / f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, try_input)
    atheris.Fuzz()
