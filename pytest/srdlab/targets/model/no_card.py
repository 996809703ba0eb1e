"""Why a run's programs saw no card. Only a process that preloads the model, as the run's user, can see one."""

import contextlib
import os
import re
import shlex
import shutil
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from srdlab.util import elf

FIRST_LOOK_SECONDS = 0.25
MAX_SCRIPT_SIZE = 2**16
NEEDED_VARIABLES = ("LD_PRELOAD", "SRDLAB_RUN", "SRDLAB_NODES")
USER_SWITCHERS = ("sudo", "su", "runuser", "doas", "gosu", "setpriv")
SHELLS = ("sh", "bash", "dash", "zsh")

STATIC = "{} is linked statically, and so cannot preload the model"
CLEARED = "{} clears the environment, and the model needs LD_PRELOAD and the SRDLAB_ variables"
OTHER_USER = "{} runs as another user, to whom the run's folder is closed"

_NEEDED = "|".join(NEEDED_VARIABLES)
_CLEARING = re.compile(
    rf"(?<![^ /])(?:env(?: -[uC] \S+| -\S+)*? (?:-i|-|--ignore-environment|(?:-u ?|--unset[= ])(?:{_NEEDED}))"
    rf"|unset (?:{_NEEDED})|exec -c)(?= |$)"
)


def _split(script: str) -> list[str]:
    words = shlex.shlex(script, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    with contextlib.suppress(ValueError):
        return list(words)
    return []


def _shell_script(path: Path) -> str:
    with path.open("rb") as file:
        text = os.fsdecode(file.read(MAX_SCRIPT_SIZE))
    return text if re.match(rf"#!.*\b({'|'.join(SHELLS)})\b", text) else ""


def _in_words(words: Sequence[str], search_path: str, seen: set[str], depth: int = 3) -> Iterator[str]:
    """What a command line gives away, and the shell scripts that it names or holds. Each word is looked up once."""
    if clearing := _CLEARING.search(" ".join(word for word in words if " " not in word)):
        yield CLEARED.format(f"'{clearing[0]}'")
    command = ""
    for before, word in zip(["", *words], words, strict=False):
        command = command if before.startswith("-") else os.path.basename(before)
        if os.path.basename(word) in USER_SWITCHERS:
            yield OTHER_USER.format(f"the command of '{word}'")
        script = word if re.fullmatch(r"-\w*c", before) and not command.startswith("python") else ""
        found = None if word in seen else shutil.which(word, path=search_path)
        seen.add(word)
        if found:
            with contextlib.suppress(OSError):
                program = Path(found)
                if elf.is_static(program):
                    yield STATIC.format(word)
                elif (status := program.stat()).st_mode & 0o4000 and status.st_uid != os.geteuid():
                    yield OTHER_USER.format(f"{word}, which is set-user-ID,")
                script = _shell_script(program)
        if script and depth:
            yield from _in_words(_split(script), search_path, seen, depth - 1)


def _in_processes(pids: Collection[int]) -> Iterator[str]:
    import psutil  # here, since a short run should not pay for the import

    tree = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            tree += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    for process in tree:
        with contextlib.suppress(psutil.Error, OSError):
            name, program = process.name(), Path(f"/proc/{process.pid}/exe")
            if process.uids().effective != os.geteuid():
                yield OTHER_USER.format(name)
            elif elf.is_static(program):
                yield STATIC.format(name)
            # In the middle of an exec, a process has no arguments and no variables yet.
            elif name != "srdlab-reaper" and process.cmdline() and set(NEEDED_VARIABLES) - set(process.environ()):
                yield CLEARED.format(f"whatever started {name}")


class NoCardWatch:
    """Gathers causes while no process has opened a card. A short-lived process is missed, so commands are read too."""

    def __init__(self, search_path: str) -> None:
        self._search_path = search_path
        self._commands: list[Sequence[str]] = []
        self._seen: str | None = None
        self._interval, self._due_at = FIRST_LOOK_SECONDS, float("inf")

    def started(self, command: Sequence[str]) -> None:
        self._commands.append(command)
        self._interval, self._due_at = FIRST_LOOK_SECONDS, time.monotonic() + FIRST_LOOK_SECONDS

    def is_due(self) -> bool:
        return not self._seen and time.monotonic() >= self._due_at

    def look_at(self, pids: Collection[int]) -> None:
        """At these commands and their descendants; ever less often, since that reads all of /proc."""
        self._seen = next(_in_processes(pids), None) if pids else None
        self._interval *= 1.5
        self._due_at = time.monotonic() + self._interval

    def cause(self) -> str | None:
        read = (cause for command in self._commands for cause in _in_words(command, self._search_path, set()))
        return self._seen or next(read, None)
