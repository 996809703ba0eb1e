"""Putting a name to a process's bad end."""

import shutil
import signal
import subprocess
from functools import cache
from pathlib import Path

from srdlab.hunt.history import Finding
from srdlab.hunt.record import Fate

FRAMES_SHOWN = 6
# libfabric's helpers, where many different bugs end.
HELPERS = ("dlist_", "slist_", "ofi_buf", "ofi_ibuf", "list_")


@cache
def _has_symbols(library: str) -> bool:
    """In a stripped one, addr2line would name whichever exported function is nearest."""
    return Path(library).is_file() and b"\0.symtab\0" in Path(library).read_bytes()


@cache
def _places(offset: int, library: str) -> list[tuple[str, str]]:
    """Functions and their lines, from the innermost that is inlined there. Without symbols, the offset."""
    lines = []
    if shutil.which("addr2line") and _has_symbols(library):
        command = ["addr2line", "--functions", "--inlines", "--basenames", "--exe", library, hex(offset)]
        lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    known = [
        (name, "" if "?" in line else line) for name, line in zip(lines[::2], lines[1::2], strict=False) if name != "??"
    ]
    return known or [(f"{Path(library).name}+{offset:#x}", "")]


def describe(node: int, fate: Fate) -> Finding:
    own = [frame for frame in fate.frames if Path(frame[1]).name.startswith(("libfabric", f"lib{fate.provider}-fi"))]
    # A return address is of the instruction after the call.
    places = [place for offset, library in own[:FRAMES_SHOWN] for place in _places(offset - 1, library)]
    call = fate.call or "no call"
    if fate.signal == signal.SIGPROF:
        what = f"a spin in {call}"
    elif fate.signal:
        culprit = next((name for name, _ in places if not name.startswith(HELPERS)), call)
        what = f"{signal.Signals(fate.signal).name} in {culprit}"
    else:
        what = f"a deadlock in {call}" if fate.status is None else f"exit status {fate.status} in {call}"
    frames = [f"  {name}  {line}".rstrip() for name, line in places[:FRAMES_SHOWN]]
    return Finding(fate.provider, what, "\n".join([f"node {node} was in {call}", *frames, fate.output]).strip())
