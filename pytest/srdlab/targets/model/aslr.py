"""Turning address randomisation off. Upstream leaves stale pointers in packets' padding, and so in a trace."""

from collections.abc import Iterator
from contextlib import contextmanager

QUERY_PERSONALITY, ADDR_NO_RANDOMIZE = 0xFFFFFFFF, 0x40000


@contextmanager
def disabled() -> Iterator[bool]:
    """Applies to the programs that are started in the block. Yields False where seccomp forbids the change."""
    import ctypes  # only deterministic runs should pay for this import

    personality = ctypes.CDLL(None).personality
    before = personality(QUERY_PERSONALITY)
    try:
        yield personality(before | ADDR_NO_RANDOMIZE) >= 0
    finally:
        personality(before)
