"""What the tests of the srd provider share: one operation of each protocol, and checks on its statistics."""

import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from itertools import count

import pytest

from srdlab.libfabric.terms import Flag
from support import ROOT, TESTS

K, M = 1 << 10, 1 << 20
IN_WORKER = {"PYTHONPATH": TESTS}  # the environment in which a worker finds srd_in_worker

# Small windows and an early switch to RDMA give every step of a protocol with little data.
TUNABLES = {"INTER_MIN_READ_MESSAGE_SIZE": 256 * K, "TX_MIN_CREDITS": 4, "PEER_PROBE_INTERVAL": 10}
DEVICE_TUNABLES = {"p5en": TUNABLES, "p4d": TUNABLES | {"RUNT_SIZE": 32 * K}, "c5n": TUNABLES}


class Cause(IntEnum):
    """prov_errno: the card's statuses, and those of fi_ext_srd.h."""

    NONE = 0
    BAD_REMOTE_KEY = 7
    NO_SUCH_QUEUE = 9
    BAD_RESPONSE = 12
    UNRESPONSIVE = 13
    ABORTED = 4127
    CANCELED = 8196
    ADDRESS_REMOVED = 8197
    MR_CLOSED = 8198
    BAD_KEY = 8199
    PEER_GAVE_UP = 8200
    ORDER_LOST = 8201
    FLOODED = 8207
    INJECT_DROPPED = 8208
    NO_AH = 8209
    CARD_LOST = 8210
    NOT_IN_ORDER = 8211


@dataclass(frozen=True)
class Kind:
    call: str
    size: int
    device: str  # on which that size goes by this protocol
    flags: Flag = Flag.NONE


KINDS = {
    "eager": Kind("send", 100, "p5en"),
    "dc-eager": Kind("send", 100, "p5en", Flag.DELIVERY_COMPLETE),
    "medium": Kind("send", 30 * K, "p5en"),
    "dc-medium": Kind("send", 30 * K, "p5en", Flag.DELIVERY_COMPLETE),
    "long-cts": Kind("send", 100 * K, "p5en"),
    "dc-long-cts": Kind("send", 100 * K, "p5en", Flag.DELIVERY_COMPLETE),
    "long-read": Kind("send", 256 * K, "p5en"),
    "write-native": Kind("write", 30 * K, "p5en"),
    "read-native": Kind("read", 30 * K, "p5en"),
    "runting-read": Kind("send", 256 * K, "p4d"),
    "write-long-read": Kind("write", 100 * K, "p4d"),
    "atomic": Kind("atomic", 64, "p4d"),
    "dc-atomic": Kind("atomic", 64, "p4d", Flag.DELIVERY_COMPLETE),
    "fetch": Kind("fetch", 64, "p4d"),
    "compare": Kind("compare", 64, "p4d"),
    "write-eager": Kind("write", 100, "c5n"),
    "dc-write-eager": Kind("write", 100, "c5n", Flag.DELIVERY_COMPLETE),
    "write-long-cts": Kind("write", 100 * K, "c5n"),
    "dc-write-long-cts": Kind("write", 100 * K, "c5n", Flag.DELIVERY_COMPLETE),
    "read-short": Kind("read", 100, "c5n"),
    "read-long": Kind("read", 100 * K, "c5n"),
}

_tags = count(1)


class Exchange:
    """One operation of that kind, between the initiator's buffer `local` and the target's buffer `remote`."""

    def __init__(self, name, initiator, target, register=False):
        self.kind, self.initiator, self.target, self.tag = KINDS[name], initiator, target, next(_tags)
        call, size = self.kind.call, self.kind.size
        fetches = call in ("read", "fetch", "compare")
        self.local = initiator.buffer(size, fill=0 if fetches else "random", register=register)
        self.remote = target.buffer(size, fill="random" if fetches else 0, register=register or call != "send")
        self.source, self.sink = (self.remote, self.local) if fetches else (self.local, self.remote)
        self.content = bytes(self.source)
        self.started = self.received = None

    def receive(self):
        self.received = self.target.recv(self.remote, tag=self.tag)
        return self.received

    def start(self, expected=True):
        initiator, target, local, remote, call = self.initiator, self.target, self.local, self.remote, self.kind.call
        flags = self.kind.flags
        if call == "send":
            if expected:
                self.receive()
            self.started = initiator.send(target, local, tag=self.tag, flags=flags)
        elif call in ("read", "write"):
            self.started = getattr(initiator, call)(target, local, remote, flags=flags)
        elif call == "atomic":
            self.started = initiator.atomic(target, "sum", "uint64", local, remote, flags=flags)
        else:
            zeroes = initiator.buffer(len(local))
            if call == "fetch":
                self.started = initiator.atomic(target, "sum", "uint64", zeroes, remote, result=local)
            else:  # in two pieces, which go as two requests
                self.started = initiator.atomic(
                    target, "cswap", "uint64", zeroes, [remote[:8], remote[8:]], result=local, compare=zeroes
                )
        return self

    @property
    def operations(self):
        return [each for each in (self.started, self.received) if each]

    def succeeds(self, lab):
        lab.wait(*self.operations)
        lab.until(lambda: self.sink == self.content, "the data")


def endpoints_on(lab, device, number=2, tunables=None, **wishes):
    lab.configure(device=device)
    return lab.endpoints(number, tunables=DEVICE_TUNABLES[device] | (tunables or {}), **wishes)


def wait_until_idle(lab, *endpoints):
    """Also fails if an operation completes twice, or an entry belongs to none."""
    lab.until(lambda: not any(each.stats["operations"] for each in endpoints), "the last operations to end")
    for endpoint in endpoints:
        endpoint.collect()
        assert endpoint.notices == []


def check_direct_injects_outlive_closing(lab, sender, receiver, abandons_a_send, status_of_a_gone_peer):
    """The receiver posts nothing until fi_close has returned."""
    contents = [bytes([number]) * 8 for number in range(5)]
    unused = sender.buffer(8)
    sender.recv(unused)
    for content in contents:
        if abandons_a_send:
            sender.send(receiver, sender.buffer(K, fill="random"))
        sender.inject(receiver, sender.buffer(content))
    sender.close()

    (refused,) = lab.wait(receiver.send(sender, receiver.buffer(8, fill="random")), check=False)
    assert refused.provider_errno in status_of_a_gone_peer
    assert unused.untouched
    inboxes = [receiver.buffer(K) for _ in contents]
    entries = lab.wait(*(receiver.recv(inbox) for inbox in inboxes))
    assert sorted(bytes(inbox)[: entry.length] for inbox, entry in zip(inboxes, entries, strict=True)) == contents
    assert "inject has failed" not in sender.worker.output()


def growth(endpoint, before, prefix=""):
    """The statistics with that prefix that have changed, and by how much."""
    return {
        name.removeprefix(prefix): value - before[name]
        for name, value in endpoint.stats.items()
        if name.startswith(prefix) and value != before[name]
    }


@contextmanager
def case(*what):
    """Names one of the cases that share a lab, if it fails."""
    try:
        yield
    except BaseException as error:
        error.add_note(f"in the case {what}")
        raise


def sanitized(kind):
    folder = ROOT / "build/sanitized" / kind
    if not (folder / "libsrd-fi.so").exists():
        pytest.skip(f"needs build/sanitized/{kind}, which `make test-all` builds")
    return folder


def address_sanitizer():
    """The variables that give a program srd's build with ASan and UBSan."""
    library = subprocess.run(["cc", "-print-file-name=libasan.so"], capture_output=True, text=True, timeout=30).stdout
    return {"FI_PROVIDER_PATH": sanitized("address"), "LD_PRELOAD": library.strip()}
