"""libfabric's vocabulary: flags, options, completions, errors. None of it needs the library to be loaded."""

import errno
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from typing import Literal, NamedTuple

from srdlab._fabric import lib

__all__ = [
    "ATOMIC_OPS",
    "DATATYPE_SIZES",
    "PATHS",
    "Completion",
    "FabricError",
    "Flag",
    "Granted",
    "Option",
    "Path",
    "Tally",
    "Wishes",
    "error_name",
]

Path = Literal["rdm", "direct", "dgram"]
PATHS = ("rdm", "direct", "dgram")

_OWN_ERRORS = ("ETRUNC", "ENORX", "ENOMR", "EOTHER", "ETOOSMALL", "EOPBADSTATE", "ENOKEY")
_ERROR_NAMES = {
    **errno.errorcode,
    errno.EOPNOTSUPP: "EOPNOTSUPP",
    **{getattr(lib, f"FI_{name}"): name for name in _OWN_ERRORS},
}

DATATYPE_SIZES = {
    **{f"{sign}int{bits}": bits // 8 for bits in (8, 16, 32, 64, 128) for sign in ("", "u")},
    **{"float": 4, "double": 8, "long_double": 16},
    **{"float_complex": 8, "double_complex": 16, "long_double_complex": 32},
}
ATOMIC_OPS = {
    **{name: getattr(lib, f"FI_ATOMIC_{name.upper()}") for name in ("read", "write")},
    **{
        name: getattr(lib, f"FI_{name.upper()}")
        for name in (
            *("min", "max", "sum", "prod", "lor", "land", "bor", "band", "lxor", "bxor"),
            *("cswap", "cswap_ne", "cswap_le", "cswap_lt", "cswap_ge", "cswap_gt", "mswap"),
        )
    },
}


class Flag(IntFlag):
    """Capabilities, and the flags of operations and completions: FI_MORE is Flag.MORE."""

    NONE = 0
    MSG = lib.FI_MSG
    TAGGED = lib.FI_TAGGED
    RMA = lib.FI_RMA
    ATOMIC = lib.FI_ATOMIC
    SEND = lib.FI_SEND
    RECV = lib.FI_RECV
    READ = lib.FI_READ
    WRITE = lib.FI_WRITE
    REMOTE_READ = lib.FI_REMOTE_READ
    REMOTE_WRITE = lib.FI_REMOTE_WRITE
    MULTI_RECV = lib.FI_MULTI_RECV
    REMOTE_CQ_DATA = lib.FI_REMOTE_CQ_DATA
    MORE = lib.FI_MORE
    PEEK = lib.FI_PEEK
    FENCE = lib.FI_FENCE
    COMPLETION = lib.FI_COMPLETION
    INJECT = lib.FI_INJECT
    INJECT_COMPLETE = lib.FI_INJECT_COMPLETE
    TRANSMIT_COMPLETE = lib.FI_TRANSMIT_COMPLETE
    DELIVERY_COMPLETE = lib.FI_DELIVERY_COMPLETE
    HMEM = lib.FI_HMEM
    LOCAL_COMM = lib.FI_LOCAL_COMM
    REMOTE_COMM = lib.FI_REMOTE_COMM
    RMA_EVENT = lib.FI_RMA_EVENT
    SOURCE = lib.FI_SOURCE
    DISCARD = lib.FI_DISCARD
    DIRECTED_RECV = lib.FI_DIRECTED_RECV
    CLAIM = lib.FI_CLAIM  # the same bit, as an operation's flag


class Option(IntEnum):
    """For fi_setopt and fi_getopt: FI_OPT_EFA_RNR_RETRY is Option.EFA_RNR_RETRY."""

    MIN_MULTI_RECV = lib.FI_OPT_MIN_MULTI_RECV
    HMEM_P2P = lib.FI_OPT_FI_HMEM_P2P
    CUDA_API_PERMITTED = lib.FI_OPT_CUDA_API_PERMITTED
    SHARED_MEMORY_PERMITTED = lib.FI_OPT_SHARED_MEMORY_PERMITTED
    MAX_MSG_SIZE = lib.FI_OPT_MAX_MSG_SIZE
    MAX_TAGGED_SIZE = lib.FI_OPT_MAX_TAGGED_SIZE
    MAX_RMA_SIZE = lib.FI_OPT_MAX_RMA_SIZE
    MAX_ATOMIC_SIZE = lib.FI_OPT_MAX_ATOMIC_SIZE
    INJECT_MSG_SIZE = lib.FI_OPT_INJECT_MSG_SIZE
    INJECT_TAGGED_SIZE = lib.FI_OPT_INJECT_TAGGED_SIZE
    INJECT_RMA_SIZE = lib.FI_OPT_INJECT_RMA_SIZE
    INJECT_ATOMIC_SIZE = lib.FI_OPT_INJECT_ATOMIC_SIZE
    EFA_RNR_RETRY = lib.FI_OPT_EFA_RNR_RETRY
    EFA_EMULATED_READ = lib.FI_OPT_EFA_EMULATED_READ
    EFA_EMULATED_WRITE = lib.FI_OPT_EFA_EMULATED_WRITE
    EFA_EMULATED_ATOMICS = lib.FI_OPT_EFA_EMULATED_ATOMICS
    EFA_USE_DEVICE_RDMA = lib.FI_OPT_EFA_USE_DEVICE_RDMA
    EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES = lib.FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES
    EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES = lib.FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES

    @property
    def c_type(self) -> str:
        if self.name.endswith(("_SIZE", "_MULTI_RECV", "_RETRY")):
            return "size_t"
        return "int" if self is Option.HMEM_P2P else "bool"


def error_name(number: int) -> str:
    return _ERROR_NAMES.get(number, str(number))


class FabricError(Exception):
    """A call returned an error. `error` is its name without FI_, such as "EAGAIN"."""

    def __init__(self, call: str, error: str, meaning: str) -> None:
        super().__init__(call, error, meaning)
        self.call, self.error, self.meaning = call, error, meaning

    def __str__(self) -> str:
        return f"{self.call} returned -FI_{self.error} ({self.meaning})"


@dataclass(frozen=True)
class Completion:
    """An entry of a CQ, or an error entry of a CQ or an EQ."""

    flags: Flag = Flag.NONE
    length: int = 0
    tag: int = 0
    data: int | None = None  # remote CQ data
    source: int | None = None  # the sender's fi_addr_t
    has_context: bool = False
    address: int = 0  # where the message is in a multi-receive buffer
    error: str | None = None  # such as "ETRUNC"
    overflow: int = 0  # bytes that did not fit
    provider_errno: int = 0
    text: str = ""  # fi_cq_strerror's text for provider_errno


class Tally(NamedTuple):
    """What a libfabric counter holds."""

    successes: int
    errors: int


@dataclass(frozen=True)
class Wishes:
    """An endpoint's hints and attributes. None and 0 leave the choice to the path or the provider."""

    path: Path = "rdm"
    caps: Flag | None = None
    ordered: bool | None = None  # send after send
    registers: bool = False  # offers FI_MR_LOCAL, which the direct and dgram paths always do
    accelerator: bool = False  # FI_HMEM
    manages_resources: bool = True  # FI_RM_ENABLED, under which the provider retries after RNR
    selective: bool = False  # only operations with Flag.COMPLETION complete
    counted: bool = False  # binds a counter for each kind of operation
    av_type: Literal["table", "map"] = "table"
    tx_size: int = 0
    rx_size: int = 0
    cq_size: int = 0
    nic: int = 0
    options: Mapping[Option, int] = field(default_factory=dict)  # set before it is enabled


@dataclass(frozen=True)
class Granted:
    """The attributes that fi_getinfo returned."""

    provider: str
    version: tuple[int, int]  # of the library
    fabric: str
    domain: str
    caps: Flag
    needs_registration: bool
    max_msg_size: int
    prefix_size: int
    inject_size: int
    iov_limit: int
    rma_iov_limit: int
    tx_size: int
    rx_size: int
