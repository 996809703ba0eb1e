"""Instruction counts from callgrind, divided among the provider, the model, rdma-core and the program."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

COUNTED_FUNCTION = "counted"  # in programs/workload.c
# Whom an object file's instructions are charged to, by the start of its name. None means its caller. "???" is the vDSO.
OWNERS = {
    ("libsrdlab",): "model",
    ("libibverbs", "libefa"): "rdma-core",
    ("srdlab-",): "program",
    ("libc.", "libc-", "libpthread", "libatomic", "libgcc", "ld-", "vgpreload", "???"): None,
}
PARTS = ("provider", "model", "rdma-core", "program")


def command(output: Path) -> list[str]:
    """Counts only inside COUNTED_FUNCTION, on its thread, and writes the Nth call's counts to OUTPUT.N."""
    return [
        *("valgrind", "--quiet", "--tool=callgrind", "--vgdb=no", "--compress-strings=no", "--compress-pos=no"),
        *("--collect-atstart=no", f"--toggle-collect={COUNTED_FUNCTION}", f"--dump-after={COUNTED_FUNCTION}"),
        f"--callgrind-out-file={str(output).replace('%', '%%')}",
    ]


def _owner(object_file: str) -> str | None:
    name = os.path.basename(object_file)
    return next((owner for prefixes, owner in OWNERS.items() if name.startswith(prefixes)), "provider")


def by_owner(lines: Iterable[str]) -> Counter[str]:
    """Charges each owner its own instructions and those of its calls into libc, less libc's callbacks."""
    counts = Counter[str]()
    owner = callee = None
    is_call = False
    for line in lines:
        key, _, value = line.rstrip("\n").partition("=")
        if key == "ob":
            owner = callee = _owner(value)
        elif key == "cob":
            callee = _owner(value)
        elif key == "calls":
            is_call = True
        elif line[:1].isdigit():
            cost = int([*line.split(), "0"][1])
            if owner and not (is_call and callee):
                counts[owner] += cost
            elif is_call and not owner and callee and callee != "program":  # libc enters the program only at main()
                counts[callee] -= cost
            callee, is_call = owner, False
    return counts


def read(output: Path, call: int) -> Counter[str]:
    with open(f"{output}.{call}", errors="replace") as lines:
        return by_owner(lines)
