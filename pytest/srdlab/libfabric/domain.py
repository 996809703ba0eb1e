"""Choosing a provider's fi_info, and opening its fabric, domain and address vectors."""

from collections.abc import Iterator, Sequence
from typing import Any

from srdlab._fabric import ffi, lib
from srdlab.libfabric import library
from srdlab.libfabric.library import call, opened, text
from srdlab.libfabric.terms import FabricError, Flag, Granted, Wishes
from srdlab.util.errors import SrdlabError, Unavailable

RDM_CAPS = Flag.MSG | Flag.TAGGED | Flag.RMA | Flag.ATOMIC | Flag.DIRECTED_RECV | Flag.MULTI_RECV | Flag.SOURCE
MSG_CAPS = Flag.MSG | Flag.SOURCE


def _hints(provider: str, wishes: Wishes) -> Any:
    is_rdm = wishes.path == "rdm"
    hints = ffi.gc(lib.fi_dupinfo(ffi.NULL), lib.fi_freeinfo)
    hints.caps = (wishes.caps or (RDM_CAPS if is_rdm else MSG_CAPS)) | Flag.HMEM * wishes.accelerator
    hints.mode = lib.FI_CONTEXT | lib.FI_CONTEXT2 | lib.FI_MSG_PREFIX * (wishes.path == "dgram")
    hints.ep_attr.type = lib.FI_EP_DGRAM if wishes.path == "dgram" else lib.FI_EP_RDM
    ordered = is_rdm if wishes.ordered is None else wishes.ordered
    hints.tx_attr.msg_order = hints.rx_attr.msg_order = lib.FI_ORDER_SAS * ordered
    hints.tx_attr.size, hints.rx_attr.size = wishes.tx_size, wishes.rx_size

    domain = hints.domain_attr
    domain.threading = lib.FI_THREAD_DOMAIN
    if wishes.path != "dgram":
        domain.resource_mgmt = lib.FI_RM_ENABLED if wishes.manages_resources else lib.FI_RM_DISABLED
    domain.mr_mode = lib.FI_MR_VIRT_ADDR | lib.FI_MR_ALLOCATED | lib.FI_MR_PROV_KEY
    domain.mr_mode |= lib.FI_MR_LOCAL * (wishes.registers or not is_rdm) | lib.FI_MR_HMEM * wishes.accelerator
    hints.fabric_attr.prov_name = lib.strdup(provider.encode())
    return hints


def _infos(hints: Any) -> Iterator[Any]:
    first = ffi.new("struct fi_info **")
    try:
        call("fi_getinfo", library.api_version(), ffi.NULL, ffi.NULL, 0, hints, first)
    except FabricError as error:
        if error.error != "ENODATA":
            raise
    info = first[0]
    while info:
        yield ffi.gc(lib.fi_dupinfo(info), lib.fi_freeinfo)
        info = info.next
    if text(hints.fabric_attr.prov_name) != "lnx":  # in 2.1, lnx goes on using the list that it returned
        lib.fi_freeinfo(first[0])


def _choose(provider: str, wishes: Wishes) -> Any | None:
    infos = {
        text(info.domain_attr.name): info
        for info in reversed(list(_infos(_hints(provider, wishes))))
        if text(info.fabric_attr.name).endswith("-direct") == (wishes.path == "direct")
    }
    return infos[sorted(infos)[wishes.nic]] if wishes.nic < len(infos) else None


def check_provider(provider: str) -> None:
    library.load()
    if not _choose(provider, Wishes(caps=Flag.MSG, ordered=False, registers=True)):
        raise SrdlabError(f"{library.path()} has no provider '{provider}', or that finds no card")


def _refusal(provider: str, wishes: Wishes) -> Unavailable:
    """Only what is optional may skip a test. A provider that is absent, or refuses the basics, is an error."""
    check_provider(provider)
    asked = [f"a {wishes.path} endpoint"]
    asked += [f"on card {wishes.nic}"] * bool(wishes.nic) + ["for accelerator memory"] * wishes.accelerator
    asked += [f"with {wishes.caps.name}"] if wishes.caps else []
    message = "{} in libfabric {}.{} does not offer {}".format(provider, *library.load(), " ".join(asked))
    if len(asked) == 1 and (wishes.path == "rdm" or _choose(provider, Wishes(wishes.path))):
        raise SrdlabError(f"{message} for {wishes}")
    return Unavailable(message)


class Domain:
    def __init__(self, provider: str, wishes: Wishes) -> None:
        library.load()
        self.provider, self.wishes = provider, wishes
        self.info: Any = _choose(provider, wishes)
        if self.info is None:
            raise _refusal(provider, wishes)
        self.fabric = opened("fi_fabric", "fabric", self.info.fabric_attr)
        self.raw = opened("fi_domain", "domain", self.fabric, self.info)
        self.mrs: list[Any] = []
        self.address_vectors: list[Any] = []

    def granted(self) -> Granted:
        info = self.info
        return Granted(
            provider=text(info.fabric_attr.prov_name),
            version=library.load(),
            fabric=text(info.fabric_attr.name),
            domain=text(info.domain_attr.name),
            caps=Flag(info.caps),
            needs_registration=bool(info.domain_attr.mr_mode & lib.FI_MR_LOCAL),
            max_msg_size=info.ep_attr.max_msg_size,
            prefix_size=info.ep_attr.msg_prefix_size if info.mode & lib.FI_MSG_PREFIX else 0,
            inject_size=info.tx_attr.inject_size,
            iov_limit=info.tx_attr.iov_limit,
            rma_iov_limit=info.tx_attr.rma_iov_limit,
            tx_size=info.tx_attr.size,
            rx_size=info.rx_attr.size,
        )

    def close(self) -> None:
        """Close the domain's endpoints first."""
        library.close(*self.mrs, *self.address_vectors, self.raw, self.fabric)
        ffi.release(self.info)


class AddressVector:
    def __init__(self, domain: Domain) -> None:
        kind = lib.FI_AV_MAP if domain.wishes.av_type == "map" else lib.FI_AV_TABLE
        self.raw = opened("fi_av_open", "av", domain.raw, library.attributes("av", {"type": kind}))
        domain.address_vectors.append(self.raw)

    def insert(self, names: Sequence[bytes]) -> list[int]:
        addresses = ffi.new("fi_addr_t[]", len(names))
        inserted = call("fi_av_insert", self.raw, b"".join(names), len(names), addresses, 0, ffi.NULL)
        if inserted != len(names):
            raise FabricError("fi_av_insert", "EADDRNOTAVAIL", f"it took {inserted} of {len(names)} addresses")
        return list(addresses)

    def remove(self, address: int) -> None:
        call("fi_av_remove", self.raw, ffi.new("fi_addr_t *", address), 1, 0)

    def lookup(self, address: int) -> bytes:
        name, size = ffi.new("char[]", lib.FI_NAME_MAX), ffi.new("size_t *", lib.FI_NAME_MAX)
        call("fi_av_lookup", self.raw, address, name, size)
        return bytes(ffi.buffer(name)[: size[0]])
