"""Loading whichever libfabric the process is given, and calling it."""

from functools import cache
from typing import Any

from srdlab._fabric import ffi, lib
from srdlab.libfabric.terms import FabricError, error_name
from srdlab.util.errors import SrdlabError


def text(chars: Any) -> str:
    return ffi.string(chars).decode(errors="replace") if chars else ""


@cache
def load() -> tuple[int, int]:
    """Returns the library's version."""
    if problem := lib.load_libfabric():
        raise SrdlabError(f"cannot load libfabric: {text(problem)}")
    return divmod(int(lib.fi_version()), 1 << 16)


def path() -> str:
    load()
    return text(lib.libfabric_path())


def api_version() -> int:
    """The newest that both the library and our headers know."""
    major, minor = min(load(), (int(lib.FI_MAJOR_VERSION), int(lib.FI_MINOR_VERSION)))
    return major << 16 | minor


def failure(name: str, number: int) -> FabricError:
    return FabricError(name, error_name(number), text(lib.fi_strerror(number)))


def call(name: str, *arguments: Any) -> int:
    result: int = getattr(lib, name)(*arguments)
    if result < 0:
        raise failure(name, -result)
    return result


def attributes(kind: str, fields: dict[str, Any] | None = None) -> Any:
    """A struct fi_KIND_attr with zeroes behind it. Releases after our headers read the fields that they add."""
    return ffi.new(f"struct fi_{kind}_attr[2]", [fields or {}])


def opened(name: str, kind: str, *arguments: Any) -> Any:
    """For the calls that end in a place for the new object, and a context."""
    place = ffi.new(f"struct fid_{kind} **")
    call(name, *arguments, place, ffi.NULL)
    if not place[0]:  # as from libfabric 2.1's fi_domain, when it cannot register memory
        raise FabricError(name, "SUCCESS", "and yet no object")
    return place[0]


def fid(opened_object: Any) -> Any:
    return ffi.addressof(opened_object, "fid")


def close(*opened_objects: Any) -> None:
    for each in opened_objects:
        call("fi_close", fid(each))
