"""Bugs of libfabric's efa provider that have been fixed, each with a plan of its name in known_bugs/."""

from typing import NamedTuple


class Bug(NamedTuple):
    release: str  # that has it
    fixed_in: str | None  # None if the fix is not in a release
    commit: str  # of the fix
    finding: str


BUGS = {
    "read-without-mr": Bug("1.17", "1.22", "acc32b158", "a send hangs while registrations fail"),
    "window-overflow": Bug("1.22", "2.2", "be2d9f0e6", "SIGABRT in efa_rdm_peer_reorder_msg"),
    "handshake-to-the-dead": Bug("2.2", "2.3", "bf64de756", "SIGABRT in efa_base_ep_write_eq_error"),
    "errors-of-one-send": Bug("2.2", "2.4", "5799accf1", "a send ends twice"),
    "writedata-mismatch": Bug("2.3", "2.4", "aeb29125d", "a write is refused with EOPNOTSUPP"),
    "removal-under-rdma": Bug("2.3", "2.4", "ff0ef7295", "SIGSEGV in efa_rdm_txe_release"),
    "queue-full-in-a-write": Bug("2.5", "2.6", "a2267bf52", "a write ends twice"),
    "stale-fi-more": Bug("2.6", None, "3b01e1417", "a write ends only when later traffic pushes it"),
    "long-error-text": Bug("2.6", None, "4fb7a7066", "fi_cq_readerr writes beyond err_data"),
    "source-mr-closed": Bug("2.6", None, "7d81f970c", "a receive never ends"),
}
