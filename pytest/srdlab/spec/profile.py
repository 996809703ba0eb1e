"""Device profiles: what a card reports and enforces."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from srdlab.util import tomlfile, values
from srdlab.util.errors import UsageError, located

FORMAT_VERSION = 1
DEFAULT = "p5en"
SHIPPED = Path(__file__).parent / "profiles"
GRADES = ("observed", "assumed")
MEMLOCK_WORDS = {"unlimited": 0, "inherit": 2**64 - 1}  # as srdlab.h has them
HOST_KEYS = ("memlock", "copy_on_fork")  # these describe the card's host


@dataclass(frozen=True)
class Key:
    read: Callable[[object], int]
    meaning: str


def _number(low: int, high: int, meaning: str) -> Key:
    return Key(partial(values.size, low=low, high=high), meaning)


def _power_of_two(high: int, meaning: str) -> Key:
    def read(value: object) -> int:
        number = values.size(value, 1, high)
        if number & (number - 1):
            raise UsageError(f"{number} is not a power of two")
        return number

    return Key(read, meaning)


def _memlock(value: object) -> int:
    named = MEMLOCK_WORDS.get(values.fold(value))
    try:
        return values.size(value, 1, 2**48) if named is None else named
    except UsageError as error:
        raise UsageError(f"{error}; memlock is a size, 'unlimited' or 'inherit'") from None


KEYS = {
    "device_id": _number(0xEFA0, 0xEFA4, "PCI device id"),
    "link_gbps": _number(1, 3200, "link speed that the port reports, and the wire's rate in each direction"),
    "packet_rate": Key(partial(values.integer, low=1, high=10**9), "packets a second on the wire, in each direction"),
    "latency": Key(values.duration_ns, "time that a packet takes on the wire, one way"),
    "comp_vectors": _number(1, 1024, "completion vectors"),
    "sub_cqs": _number(1, 4, "rings in each CQ"),
    "max_contexts": _number(1, 4096, "open contexts"),
    "max_pd": _number(1, 4096, "protection domains"),
    "max_ah": _number(1, 65535, "address handles"),
    "max_qp": _number(1, 4096, "queue pairs"),
    "max_cq": _number(1, 8192, "completion queues"),
    "max_cqe": _power_of_two(32768, "entries in a CQ ring"),
    "max_mr": _number(1, 2**20, "MRs"),
    "max_mr_size": _number(1, 2**48, "bytes in one MR"),
    "max_mr_pages": _number(1, 2**40, "pages in all MRs together; a huge page counts once"),
    "max_sq_wr": _power_of_two(32768, "work requests in a send queue"),
    "max_rq_wr": _power_of_two(32768, "descriptors in a receive queue"),
    "max_sq_sge": _number(1, 2, "SGEs in a send"),
    "max_rq_sge": _number(1, 3, "SGEs in a receive"),
    "max_llq_size": _number(64, 2**22, "bytes in a send ring"),
    "max_tx_batch": _number(0, 65535, "64-byte WQEs to one doorbell; 0 for no limit"),
    "min_sq_wr": _number(0, 32768, "work requests in the smallest send queue"),
    "inline_size": _number(0, 32, "inline bytes in a 64-byte WQE"),
    "inline_size_ex": _number(0, 80, "inline bytes in a 128-byte WQE; 0 if there is none"),
    "mtu": _number(256, 16384, "bytes in a send"),
    "max_rdma_size": _number(0, 2**32 - 1, "bytes in an RDMA read or write"),
    "rdma_read": Key(values.boolean, "offers RDMA read"),
    "rdma_write": Key(values.boolean, "offers RDMA write"),
    "unsolicited_write_recv": Key(values.boolean, "offers write with immediate that takes no receive"),
    "rnr_retry": Key(values.boolean, "lets a QP set its RNR retry count"),
    "cq_notifications": Key(values.boolean, "offers completion channels"),
    "in_order_128": Key(values.boolean, "reports in-order placement of aligned 128 bytes"),
    "comp_counters": Key(values.boolean, "offers completion counters"),
    "request_id_64": Key(values.boolean, "offers 64-bit request ids in send queues"),
    "cq_external_memory": Key(values.boolean, "offers CQs in memory that the program supplies"),
    "rnr_delay": Key(values.duration_ns, "time between RNR retries"),
    "transport_timeout": Key(values.duration_ns, "time until a silent peer is given up"),
    "memlock": Key(_memlock, "bytes that a process may register; unlimited, or inherit for its RLIMIT_MEMLOCK"),
    "copy_on_fork": Key(values.boolean, "the kernel gives a child its own copy of registered pages"),
}


@dataclass(frozen=True)
class Profile:
    name: str
    description: str
    instance_type: str
    values: dict[str, int]
    observed: frozenset[str]

    def with_value(self, name: str, value: object, observed: bool = False) -> "Profile":
        key = canonical_key(name)
        with located(key):
            changed = {**self.values, key: KEYS[key].read(value)}
        return replace(self, values=changed, observed=self.observed | {key} if observed else self.observed - {key})

    def shown(self, key: str) -> str:
        return show(key, self.values[key])


def is_time(key: str) -> bool:
    return KEYS[key].read is values.duration_ns


def is_timed(key: str) -> bool:
    """Whether a card's value can only be estimated, with a clock."""
    return is_time(key) or key == "packet_rate"


def show_time(nanoseconds: int) -> str:
    units = (("ms", 10**6), ("us", 10**3), ("ns", 1))
    return next(f"{nanoseconds // scale}{unit}" for unit, scale in units if not nanoseconds % scale)


def show(key: str, value: int) -> str:
    """The value as a profile or --set would give it."""
    if isinstance(value, bool):
        return str(value).lower()
    if is_time(key):
        return show_time(value)
    if key == "memlock":
        return next((word for word, number in MEMLOCK_WORDS.items() if number == value), str(value))
    return hex(value) if key == "device_id" else str(value)


def canonical_key(name: str) -> str:
    return name if name in KEYS else values.choice("profile key", name, {key: key for key in KEYS})


@cache
def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def _by_instance_type(name: object) -> Profile | None:
    """The shipped profile of an instance type, such as p5.48xlarge."""
    if not isinstance(name, str) or not name.lower().endswith("xlarge") or Path(name).exists():
        return None
    known = {each.instance_type: each for each in map(_shipped, shipped_names()) if "." in each.instance_type}
    return values.choice("instance type", name, known)


def _base_of(file: tomlfile.TomlFile) -> Profile:
    if "base" not in file.top and file.path.parent == SHIPPED:
        return Profile("", "", "", {}, frozenset())
    with file.at("base"):
        name = file.top.pop("base", DEFAULT)
        return _by_instance_type(name) or load(
            values.choice("base profile", name, {each: each for each in shipped_names()})
        )


def load(name: str | Path) -> Profile:
    """A shipped profile by its name or instance type, or a file.

    What a file leaves out comes from its base, and counts as assumed.
    """
    if isinstance(name, str) and name in shipped_names():
        return _shipped(name)
    return _by_instance_type(name) or _read(name)


@cache
def _shipped(name: str) -> Profile:
    return _read(name)


def _read(name: str | Path) -> Profile:
    file = tomlfile.TomlFile(tomlfile.find(name, SHIPPED, "device profile"), "device profile", FORMAT_VERSION)
    if not file.top:
        with file.at():
            raise UsageError("this profile is empty; give it a base or some values")
    base = _base_of(file)
    profile = Profile(
        name=file.path.stem,
        description=str(file.top.pop("description", "")),
        instance_type=str(file.top.pop("instance_type", base.instance_type)),
        values=base.values,
        observed=frozenset(),
    )

    tables = {grade: file.top.pop(grade) for grade in GRADES if isinstance(file.top.get(grade), dict)}
    seen = set()
    for grade, table in {"": file.top, **tables}.items():
        for written, value in table.items():
            with file.at(written, grade):
                if isinstance(value, dict):
                    values.choice("table", written, dict.fromkeys(GRADES))
                key = canonical_key(written)
                if key in seen:
                    raise UsageError(f"'{key}' is given twice")
                seen.add(key)
                profile = profile.with_value(key, value, observed=grade == "observed")
    return profile
