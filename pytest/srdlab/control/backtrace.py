"""Where a live process is: the stack of each of its threads, from elfutils' eu-stack or else from gdb."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

TIMEOUT_SECONDS = 30
MAX_FRAMES = 256

_GDB_SETTINGS = (
    "debuginfod enabled off",
    "auto-load off",
    "width 0",
    "print frame-arguments none",
    "print frame-info location-and-address",
)


@dataclass(frozen=True)
class Frame:
    function: str  # without a symbol, the library's name and an offset
    source: str  # file:line, or "" without debug information
    library: str  # the name of the file that holds the code

    def __str__(self) -> str:
        where = self.source or ("" if self.function.startswith(f"{self.library}+") else self.library)
        return f"{self.function}  {where}".rstrip()


@dataclass(frozen=True)
class Thread:
    tid: int
    name: str
    frames: tuple[Frame, ...]  # innermost first, with inlined functions


class NoBacktrace(Exception):
    """The message says why."""


@dataclass(frozen=True)
class _Unwinder:
    command: Callable[[int], Sequence[str]]
    thread: str  # a pattern for the line above a thread's frames, which captures its tid
    frame: str  # a pattern with the groups address, function and source


# The faster one first.
UNWINDERS = {
    "eu-stack": _Unwinder(
        lambda pid: ["eu-stack", "--inlines", "--source", "-n", str(MAX_FRAMES), "--pid", str(pid)],
        r"^TID (\d+):$",
        r"^#\d+ +(?P<address>0x\w+) *(?P<function>[^@\n]*).*(?:\n +(?P<source>.+?:\d+))?",
    ),
    "gdb": _Unwinder(
        lambda pid: [
            *("gdb", "-batch", "-nx", "-p", str(pid)),
            *(word for setting in _GDB_SETTINGS for word in ("-iex", f"set {setting}")),
            *("-ex", f"thread apply all -ascending backtrace {MAX_FRAMES}"),
        ],
        r"^Thread \d+ \(.*?(?:LWP|process) (\d+).*:$",
        r"^#\d+ +(?P<address>0x\w+) in (?P<function>.+?) \(.*\)(?: at (?P<source>.+:\d+))?",
    ),
}


class _AddressSpace:
    def __init__(self, pid: int) -> None:
        maps = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
        self._mappings = [
            (int(start, 16), int(end, 16), path)
            for start, end, path in re.findall(r"^(\w+)-(\w+)(?: +\S+){4} +(\S.*)$", maps, re.MULTILINE)
        ]

    def frame(self, address: str, function: str, source: str | None) -> Frame:
        at = int(address, 16)
        path = next((path for start, end, path in self._mappings if start <= at < end), "")
        library = os.path.basename(path)
        if function in ("", "??"):
            base = next((start for start, _, each in self._mappings if each == path), 0)
            function = f"{library}+{at - base:#x}"
        return Frame(function, os.path.basename(source or ""), library)


def _unwind(pid: int, tool: str) -> list[Thread]:
    unwinder, space = UNWINDERS[tool], _AddressSpace(pid)
    names = {
        task.name: os.fsdecode((task / "comm").read_bytes()).strip() for task in Path(f"/proc/{pid}/task").iterdir()
    }
    # The caller may be inside a run, and neither tool should fetch debug information from a server.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("LD_", "DEBUGINFOD_"))}
    done = subprocess.run(
        unwinder.command(pid),
        env=env | {"LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=TIMEOUT_SECONDS,
        check=False,
    )
    _, *parts = re.split(unwinder.thread, done.stdout, flags=re.MULTILINE)
    threads = [
        Thread(
            int(tid),
            names.get(tid, ""),
            tuple(space.frame(**found.groupdict()) for found in re.finditer(unwinder.frame, text, re.MULTILINE)),
        )
        for tid, text in zip(parts[::2], parts[1::2], strict=True)
    ]
    if not any(thread.frames for thread in threads):
        raise NoBacktrace(f"{tool} cannot attach to the process: " + done.stderr.strip().rpartition("\n")[2])
    return sorted(threads, key=lambda thread: thread.tid != pid)


def threads_of(pid: int) -> list[Thread]:
    """The main thread first. The process stops meanwhile, which makes an epoll_wait() of it fail with EINTR."""
    tool = next(filter(shutil.which, UNWINDERS), None)
    if not tool:
        raise NoBacktrace("install elfutils or gdb")
    try:
        return _unwind(pid, tool)
    except (FileNotFoundError, ProcessLookupError):
        raise NoBacktrace("the process has ended") from None
    except PermissionError:
        raise NoBacktrace("the process is another user's") from None
    except subprocess.TimeoutExpired:
        raise NoBacktrace(f"{tool} took over {TIMEOUT_SECONDS} s") from None
