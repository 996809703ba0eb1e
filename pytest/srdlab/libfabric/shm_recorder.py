"""In a worker: which descriptors an owner hands to libfabric's shm provider."""

from typing import NamedTuple

from srdlab._fabric import lib
from srdlab.libfabric.domain import Domain
from srdlab.libfabric.terms import Wishes


class Handed(NamedTuple):
    own: int = 0
    foreign: int = 0
    missing: int = 0


def start() -> None:
    """Before the owner's endpoint is opened."""
    domain = Domain("shm", Wishes())
    lib.record_shm(domain.raw, lib.fi_version())
    domain.close()


def has_refused_a_region() -> bool:
    return bool(lib.shm_refused_regions)


def take() -> dict[str, Handed]:
    """What was handed over since the last call, for each way that was used."""
    taken = {}
    for way, counts in zip(("expected", "unexpected", "sent"), lib.shm_was_handed, strict=True):
        taken[way] = Handed(counts.own, counts.foreign, counts.missing)
        counts.own = counts.foreign = counts.missing = 0
    return {way: handed for way, handed in taken.items() if any(handed)}
