"""What a program or a library shows of how it was built."""

import mmap
import os
import struct
from pathlib import Path

MAGIC_64_BIT = b"\x7fELF\x02"
PT_INTERP = 3
STUB_DATA_PATH = "{} was built for efa's unit tests, with stubs for the data path, and so can carry no traffic"
_HEADER = struct.Struct("=32xQ14xHH")  # e_phoff, e_phentsize and e_phnum


def has_name(path: Path, name: str, whole: bool = True) -> bool:
    """Whether the file names that symbol or source file; unless `whole`, one that starts so."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return content.find(b"\0" + name.encode() + b"\0" * whole) >= 0


def is_static(path: Path) -> bool:
    """Whether it is a program that starts without the dynamic loader, and so ignores LD_PRELOAD."""
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(MAGIC_64_BIT):
            return False
        offset, size, count = _HEADER.unpack(header)
        types = [os.pread(file.fileno(), 4, offset + index * size) for index in range(count)]
    return bool(types) and struct.pack("=I", PT_INTERP) not in types


def has_stub_data_path(libfabric: Path) -> bool:
    """libfabric's --enable-efa-unit-test builds an efa provider that posts nothing, and polls nothing.

    The stubs' file may be linked with nothing in it, and the real data path beside it.
    """
    return has_name(libfabric, "efa_unit_test_data_path_ops.c") and not has_name(libfabric, "efa_ibv_post_send")
