"""A release of libfabric that is given by its number, and kept in the user's cache."""

import os
import re
import subprocess
import sys
from pathlib import Path

from srdlab.util import installation
from srdlab.util.errors import EXIT_USAGE, SrdlabError, UsageError, last_line


def is_release(given: object) -> bool:
    """A folder of that name comes first."""
    return (
        isinstance(given, str) and bool(re.fullmatch(r"[0-9]+\.[0-9]+(\.[0-9]+)?", given)) and not os.path.isdir(given)
    )


def prefix_of(release: str, option: str = "--libfabric") -> Path:
    """Fetches the release at its first use. Two numbers stand for the latest of that series."""
    # Machines of different kinds may share a home folder.
    prefix = installation.cache_folder() / f"libfabric-{release}-{os.uname().machine}"
    if (prefix / installation.COMPLETE).exists():
        return prefix
    command = [sys.executable, "-P", "-m", "srdlab.util.conda", str(prefix), f"libfabric={release}"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        why = last_line(done.stdout, f"fetching it ended with status {done.returncode}")
        raise (UsageError if done.returncode == EXIT_USAGE else SrdlabError)(f"{option} {release}: {why}")
    return prefix


def builds_in(release: str) -> str:
    """The packages that decide how it behaves. The libraries themselves name their prefix, and so differ by user."""
    records = (prefix_of(release) / "conda-meta").glob("*.json")
    return " ".join(sorted(each.stem for each in records if each.name.startswith(("libfabric", "rdma-core"))))
