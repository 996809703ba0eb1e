"""In a worker: which descriptors an owner hands to libfabric's shm provider."""

from typing import NamedTuple

from srdlab._fabric import lib
from srdlab.libfabric.domain import Domain
from srdlab.libfabric.terms import Wishes


class Descriptors(NamedTuple):
    own: int = 0
    foreign: int = 0
    missing: int = 0


def start() -> None:
    """Call this before the owner's endpoint is opened."""
    domain = Domain("shm", Wishes())
    lib.record_shm(domain.raw, lib.fi_version())
    domain.close()


def has_refused_an_mr() -> bool:
    return bool(lib.shm_refused_mrs)


def take() -> dict[str, Descriptors]:
    """The descriptors that shm got since the last call, for each kind of transfer that took place."""
    taken = {}
    for transfer_kind, counts in zip(("expected", "unexpected", "sent"), lib.shm_descriptors_seen, strict=True):
        taken[transfer_kind] = Descriptors(counts.own, counts.foreign, counts.missing)
        counts.own = counts.foreign = counts.missing = 0
    return {transfer_kind: handed for transfer_kind, handed in taken.items() if any(handed)}
