"""Bugs of libfabric's efa provider, each with a plan of the same name in known_bugs/."""

import re
from itertools import takewhile
from typing import NamedTuple

from srdlab.hunt.plan import KNOWN_BUGS

UNRELEASED = "main"  # a debug build of libfabric's main branch, at af8ddbe92


class Bug(NamedTuple):
    release: str  # a release that has the bug, or UNRELEASED
    fixed_in: str | None  # None if no release has a fix
    finding: str


BUGS = {
    "read-without-mr": Bug("1.17", "1.22", "a send hangs while registrations fail"),
    "window-overflow": Bug("1.22", "2.2", "SIGABRT in efa_rdm_peer_reorder_msg"),
    "multi-recv-option": Bug("1.22", "2.2", "SIGSEGV in efa_rdm_ep_setopt"),
    "handshake-to-the-dead": Bug("2.2", "2.3", "SIGABRT in efa_base_ep_write_eq_error"),
    "errors-of-one-send": Bug("2.2", "2.4", "a send ends twice"),
    "writedata-mismatch": Bug("2.3", "2.4", "a write is refused with EOPNOTSUPP"),
    "removal-under-rdma": Bug("2.3", "2.4", "SIGSEGV in efa_rdm_txe_release"),
    "queue-full-in-a-write": Bug("2.5", "2.6", "a write ends twice"),
    "stale-fi-more": Bug("2.6", None, "a write ends only when later traffic pushes it"),
    "long-error-text": Bug("2.6", None, "fi_cq_readerr writes beyond err_data"),
    "source-mr-closed": Bug("2.6", None, "a receive never ends"),
    "inject-write-uncounted": Bug("2.6", None, "the FI_WRITE counter misses an inject"),
    "directed-behind-wildcard": Bug("2.6", None, "SIGSEGV in util_srx_generic_trecv"),
    "directed-behind-wildcard-tag": Bug("2.6", None, "a message overtakes another"),
    "cancel-directed": Bug("2.6", None, "SIGSEGV in util_cancel_recv"),
    "read-with-one-credit": Bug("2.6", None, "a read never ends"),
    "truncated-read": Bug("2.6", None, "a truncated send never ends"),
    "batch-closed-by-a-read": Bug("2.6", None, "a send ends only when later traffic pushes it"),
    "one-sided-removal": Bug("2.6", None, "SIGABRT in efa_base_ep_write_eq_error"),
    "unreadable-source": Bug("2.6", None, "a write never ends"),
    "receipt-to-the-dead": Bug("2.6", None, "a receive ends twice"),
    "receipt-before-completion": Bug("2.6", None, "the card is misused: mr-destroyed"),
    "result-after-failure": Bug("2.6", None, "a buffer is written after it was given back"),
    "descriptor-after-close": Bug("2.6", None, "SIGSEGV in efa_rdm_pke_sendv"),
    "write-to-a-closed-mr": Bug("2.6", None, "SIGSEGV in efa_rdm_rma_verified_copy_iov"),
    "peek-without-source": Bug("2.6", None, "a peek reports the wrong source"),
    "discarded-send": Bug("2.6", None, "a send never ends"),
    "inject-of-two-pieces": Bug("2.6", None, "SIGSEGV in efa_rdm_pke_write"),
    "atomic-error-uncounted": Bug("2.6", None, "the FI_READ error counter is wrong"),
    "cts-after-failure": Bug("2.6", None, "SIGSEGV in efa_rdm_pke_sendv"),
    "error-before-completion": Bug("2.6", None, "the card is misused: mr-destroyed"),
    "answer-to-the-dead": Bug("2.6", None, "SIGABRT in efa_base_ep_write_eq_error"),
    "write-around-a-batch": Bug("2.6", None, "a spin in fi_cq_readfrom"),
    "read-of-three-pieces": Bug(UNRELEASED, None, "SIGABRT in efa_rdm_ope_post_read"),
    "removal-without-cache": Bug(UNRELEASED, None, "a deadlock in fi_av_remove"),
}


def description(name: str) -> dict[str, str]:
    """The comment at the head of the bug's plan, by its labels: Trigger, Effect, Cause and so on."""
    lines = (KNOWN_BUGS / f"{name}.toml").read_text().splitlines()
    comment = "\n".join(line[2:] for line in takewhile(lambda line: line.startswith("#"), lines))
    return dict(re.findall(r"^([\w ]+): (.*)", comment.replace("\n  ", " "), re.MULTILINE))
