"""Installing conda-forge's packages: `python -m srdlab.util.conda PREFIX SPEC...`.

This is a program of its own because rattler starts threads, which a process that goes on to fork must not have.
"""

import asyncio
import fcntl
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import rattler
from rattler import exceptions

from srdlab.util import installation
from srdlab.util.errors import SrdlabError, UsageError, last_line, say
from srdlab.util.values import plural

CHANNEL = "conda-forge"
FAILURES = (OSError, exceptions.ConfigError, exceptions.GatewayError, exceptions.InstallerError, exceptions.IoError)


async def _why_unsolved(gateway: rattler.Gateway, specs: Sequence[str], error: Exception) -> UsageError:
    for spec in map(rattler.MatchSpec, specs):
        name = spec.name.normalized
        found = await gateway.query([CHANNEL], [rattler.Subdir.current()], [name], recursive=False)
        records = [record for records in found for record in records]
        if records and not any(map(spec.matches, records)):
            versions = dict.fromkeys(str(each) for each in sorted(record.version for record in records))
            return UsageError(f"{CHANNEL} has no such release of {name}; it has {', '.join(versions)}")
    return UsageError(f"{CHANNEL} has nothing that suits this machine: {' '.join(str(error).split())}")


async def _install(prefix: Path, specs: Sequence[str]) -> None:
    cache, config = installation.cache_folder() / "conda", rattler.Config.load_from_default_locations("srdlab")
    gateway = rattler.Gateway.from_config(config, cache / "repodata", show_progress=sys.stderr.isatty())
    try:
        records = await rattler.solve([CHANNEL], specs, gateway, virtual_packages=rattler.VirtualPackage.detect())
    except exceptions.SolverError as error:
        raise await _why_unsolved(gateway, specs, error) from None
    named = [f"{each.name.source} {each.version}" for each in records]
    megabytes = sum(each.size or 0 for each in records) / 1e6
    say(f"installing {plural(len(records), 'package')} ({megabytes:.0f} MB): {', '.join(sorted(named))}")
    await rattler.install(records, prefix, cache / "packages", show_progress=sys.stderr.isatty(), config=config)


def create(prefix: Path, specs: Sequence[str]) -> None:
    """A prefix counts only once it is marked complete. Its files name it, so it cannot be made elsewhere and moved."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / f".{prefix.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another srdlab, which is fetching {prefix.name}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if (prefix / installation.COMPLETE).exists():
            return
        say(f"fetching {' '.join(specs)} from {CHANNEL}, into {prefix}")
        if prefix.exists():
            shutil.rmtree(prefix)
        asyncio.run(_install(prefix, specs))
        (prefix / installation.COMPLETE).touch()


def main() -> int:
    """The reason for a failure goes to standard output, for the caller to pass on."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    prefix, *specs = sys.argv[1:]
    try:
        create(Path(prefix).absolute(), specs)
    except SrdlabError as error:
        print(error)
        return error.exit_status
    except FAILURES as error:
        cause = last_line(str(error)).strip().removeprefix("Caused by: ")
        print(f"cannot fetch from {CHANNEL} into {prefix}: {cause}")
        return SrdlabError.exit_status
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    # rattler's threads may still call into the interpreter, which would crash if it were shutting down.
    os._exit(status)
