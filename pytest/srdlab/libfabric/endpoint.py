"""An enabled endpoint with its own CQ, EQ and counters. Operations go by numbers that the caller chooses."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from srdlab._fabric import ffi, lib
from srdlab.libfabric import library
from srdlab.libfabric.domain import AddressVector, Domain
from srdlab.libfabric.library import call, fid, opened, text
from srdlab.libfabric.memory import Iov
from srdlab.libfabric.terms import ATOMIC_OPS, DATATYPE_SIZES, Completion, FabricError, Flag, Option, Tally, error_name

COUNTED = (Flag.SEND, Flag.RECV, Flag.READ, Flag.WRITE, Flag.REMOTE_READ, Flag.REMOTE_WRITE)
ENTRIES_PER_READ = 64
MAX_NAME_SIZE = 4096  # an lnx address holds a name for each provider that it links


class RmaIov(NamedTuple):
    """A peer's registered memory."""

    address: int
    length: int
    key: int


class PostArguments(NamedTuple):
    """The arguments that every operation has."""

    number: int
    peer: int | None
    iovs: Sequence[Iov]
    flags: int = 0
    data: int | None = None
    retry_seconds: float = 0  # for which to make progress and try again after -FI_EAGAIN


def _vector(kind: str, iovs: Sequence[Iov], unit: int = 1) -> tuple[Any, Any, int]:
    array = ffi.new(f"struct {kind}[]", [(iov.pointer, iov.length // unit) for iov in iovs])
    return array, ffi.new("void *[]", [iov.memory.descriptor for iov in iovs] or 1), len(iovs)


def _open_eq_if_offered(domain: Domain) -> list[Any]:
    try:
        return [opened("fi_eq_open", "eq", domain.fabric, library.attributes("eq"))]
    except FabricError as error:
        if error.error != "ENOSYS":
            raise
        return []


class Endpoint:
    def __init__(self, domain: Domain, av: AddressVector) -> None:
        wishes = domain.wishes
        self.paused = False
        self._arrived: list[tuple[int | None, Completion]] = []
        self._contexts: dict[int, Any] = {}  # kept for good, so that a second completion is still recognised
        self._numbers: dict[Any, int] = {}
        kind = "tagged" if domain.info.caps & Flag.TAGGED else "data"
        self._entries = ffi.new(f"struct fi_cq_{kind}_entry[]", ENTRIES_PER_READ)
        self._sources = ffi.new("fi_addr_t[]", ENTRIES_PER_READ)
        self._always = 0 if wishes.selective else Flag.COMPLETION

        cq_attributes = {"size": wishes.cq_size, "format": getattr(lib, f"FI_CQ_FORMAT_{kind.upper()}")}
        self._cq = opened("fi_cq_open", "cq", domain.raw, library.attributes("cq", cq_attributes))
        self._is_lnx = domain.provider == "lnx"
        self._eqs = [] if self._is_lnx else _open_eq_if_offered(domain)  # lnx opens one, but cannot bind it
        self._counters = {
            kind: opened("fi_cntr_open", "cntr", domain.raw, library.attributes("cntr"))
            for kind in (COUNTED if wishes.counted else ())
        }
        self.raw = opened("fi_endpoint", "ep", domain.raw, domain.info)
        cq_flags = Flag.SEND | Flag.RECV | lib.FI_SELECTIVE_COMPLETION * wishes.selective
        for flags, bound in (
            (0, av.raw),
            *((0, eq) for eq in self._eqs),
            (cq_flags, self._cq),
            *self._counters.items(),
        ):
            call("fi_ep_bind", self.raw, fid(bound), flags)
        for option, value in wishes.options.items():
            self.set_option(option, value)
        call("fi_enable", self.raw)
        self.progress()  # the efa provider posts its receive buffers at its first progress

    def name(self) -> bytes:
        name, size = ffi.new("char[]", MAX_NAME_SIZE), ffi.new("size_t *", MAX_NAME_SIZE)
        call("fi_getname", fid(self.raw), name, size)
        return bytes(ffi.buffer(name)[: size[0]])

    def set_option(self, option: Option, value: int) -> None:
        given = ffi.new(f"{option.c_type} *", value)
        call("fi_setopt", fid(self.raw), lib.FI_OPT_ENDPOINT, option, given, ffi.sizeof(option.c_type))

    def get_option(self, option: Option) -> int:
        value, size = ffi.new(f"{option.c_type} *"), ffi.new("size_t *", ffi.sizeof(option.c_type))
        call("fi_getopt", fid(self.raw), lib.FI_OPT_ENDPOINT, option, value, size)
        return int(value[0])

    def tallies(self) -> dict[str, Tally]:
        return {
            str(kind.name).lower(): Tally(lib.fi_cntr_read(counter), lib.fi_cntr_readerr(counter))
            for kind, counter in self._counters.items()
        }

    def stats(self) -> dict[str, int] | None:
        """None unless the provider is srd."""
        place = ffi.new("void **")
        if lib.fi_open_ops(fid(self.raw), lib.FI_SRD_STATS_OPS, 0, place, ffi.NULL):
            return None
        query = ffi.cast("struct fi_srd_stats_ops *", place[0]).query
        entries = ffi.new("struct fi_srd_stat[]", query(self.raw, ffi.NULL, 0))
        query(self.raw, entries, len(entries))
        return {text(entry.name): entry.value for entry in entries}

    def close(self) -> None:
        self.paused = True
        library.close(self.raw, self._cq, *self._eqs, *self._counters.values())

    # Completions

    def _record(self, entry: Any, **more: Any) -> None:
        data = entry.data if entry.flags & Flag.REMOTE_CQ_DATA else None
        address = int(ffi.cast("uintptr_t", entry.buf))
        more |= {"address": address, "has_context": bool(entry.op_context)}
        # No operation of ours stands behind a peer's write, whatever the entry says.
        number = None if entry.flags & Flag.REMOTE_WRITE else self._numbers.get(entry.op_context)
        self._arrived.append((number, Completion(Flag(entry.flags), entry.len, getattr(entry, "tag", 0), data, **more)))

    def _read_error(self) -> None:
        entry, room = ffi.new("struct fi_cq_err_entry *"), ffi.new("char[]", 1024)
        call("fi_cq_readerr", self._cq, entry, 0)
        description = text(lib.fi_cq_strerror(self._cq, entry.prov_errno, entry.err_data, room, len(room)))
        self._record(
            entry, error=error_name(entry.err), overflow=entry.olen, provider_errno=entry.prov_errno, text=description
        )

    def progress(self) -> None:
        while not self.paused:
            found = lib.fi_cq_readfrom(self._cq, self._entries, ENTRIES_PER_READ, self._sources)
            if found == -lib.FI_EAVAIL:
                self._read_error()
            elif found in (0, -lib.FI_EAGAIN):
                return
            elif found < 0:
                raise library.failure("fi_cq_readfrom", -found)
            for index in range(found):
                entry, source = self._entries[index], self._sources[index]
                known = source != lib.FI_ADDR_UNSPEC and entry.flags & (Flag.RECV | Flag.REMOTE_WRITE)
                self._record(entry, source=source if known else None)

    def take_completions(self) -> list[tuple[int | None, Completion]]:
        """The completions since the last call, each with its operation's number if it has one."""
        self.progress()
        taken, self._arrived = self._arrived, []
        return taken

    def take_eq_errors(self) -> list[Completion]:
        errors = []
        while self._eqs and lib.fi_eq_readerr(self._eqs[0], entry := ffi.new("struct fi_eq_err_entry *"), 0) > 0:
            errors.append(Completion(error=error_name(entry.err), provider_errno=entry.prov_errno))
        return errors

    # Operations

    def _attempt(self, retry_seconds: float, name: str, *arguments: Any) -> None:
        deadline = time.monotonic() + retry_seconds
        while (result := getattr(lib, name)(self.raw, *arguments)) == -lib.FI_EAGAIN:
            if self.paused or time.monotonic() >= deadline:
                break
            self.progress()
            time.sleep(0)
        if result < 0:
            raise library.failure(name, -result)

    def _context(self, request: PostArguments) -> Any:
        context = self._contexts.setdefault(request.number, ffi.new("struct fi_context2 *"))
        self._numbers[context] = request.number
        return context

    def _post(
        self, name: str, struct: str, request: PostArguments, fields: dict[str, Any], *more: Any, unit: int = 1
    ) -> None:
        context = self._context(request)
        array, descriptors, count = _vector("fi_ioc" if struct == "fi_msg_atomic" else "iovec", request.iovs, unit)
        peer = lib.FI_ADDR_UNSPEC if request.peer is None else request.peer
        common = {"msg_iov": array, "desc": descriptors, "iov_count": count, "addr": peer, "context": context}
        message = ffi.new(f"struct {struct} *", {**common, "data": request.data or 0, **fields})
        flags = request.flags | self._always | Flag.REMOTE_CQ_DATA * (request.data is not None)
        self._attempt(request.retry_seconds, name, message, *more, flags)

    def send(self, request: PostArguments, tag: int | None) -> None:
        if tag is None:
            self._post("fi_sendmsg", "fi_msg", request, {})
        elif self._is_lnx and len(request.iovs) == 1 and request.flags in (0, self._always) and request.data is None:
            # In 2.1, lnx's fi_tsendmsg passes a descriptor on where an array of them belongs.
            (iov,) = request.iovs
            arguments = iov.pointer, iov.length, iov.memory.descriptor, request.peer, tag, self._context(request)
            self._attempt(request.retry_seconds, "fi_tsend", *arguments)
        else:
            self._post("fi_tsendmsg", "fi_msg_tagged", request, {"tag": tag})

    def recv(self, request: PostArguments, tag: int | None, ignore: int, claimed_by: int | None = None) -> None:
        if claimed_by is not None:  # libfabric finds a claimed message by the context of the peek
            self._contexts[request.number] = self._contexts[claimed_by]
        if tag is None:
            self._post("fi_recvmsg", "fi_msg", request, {})
        else:
            self._post("fi_trecvmsg", "fi_msg_tagged", request, {"tag": tag, "ignore": ignore})

    def inject(self, peer: int, iov: Iov, tag: int | None, retry_seconds: float) -> None:
        name, more = ("fi_inject", []) if tag is None else ("fi_tinject", [tag])
        self._attempt(retry_seconds, name, iov.pointer, iov.length, peer, *more)

    def rma(self, request: PostArguments, writing: bool, rma_iovs: Sequence[RmaIov]) -> None:
        fields = {"rma_iov": ffi.new("struct fi_rma_iov[]", list(rma_iovs)), "rma_iov_count": len(rma_iovs)}
        self._post("fi_writemsg" if writing else "fi_readmsg", "fi_msg_rma", request, fields)

    def atomic(
        self,
        request: PostArguments,
        op: str,
        datatype: str,
        rma_iovs: Sequence[RmaIov],
        results: Sequence[Iov],
        compared: Sequence[Iov],
    ) -> None:
        unit = DATATYPE_SIZES[datatype]
        fields = {
            "rma_iov": ffi.new("struct fi_rma_ioc[]", [(at, length // unit, key) for at, length, key in rma_iovs]),
            "rma_iov_count": len(rma_iovs),
            "datatype": getattr(lib, f"FI_{datatype.upper()}"),
            "op": ATOMIC_OPS[op],
        }
        name = "fi_compare_atomicmsg" if compared else "fi_fetch_atomicmsg" if results else "fi_atomicmsg"
        more = [part for iovs in (compared, results) if iovs for part in _vector("fi_ioc", iovs, unit)]
        self._post(name, "fi_msg_atomic", request, fields, *more, unit=unit)

    def cancel(self, number: int) -> None:
        call("fi_cancel", fid(self.raw), self._contexts[number])
