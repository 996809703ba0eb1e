"""Files that a command is asked to write."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from srdlab.util.errors import SrdlabError, UsageError


def output_path(option: str, given: str | None) -> Path | None:
    """Checks an output file at the start, so that a long run does not end with nowhere to put its results."""
    if given is None:
        return None
    path = Path(given).absolute()
    if path.is_dir():
        raise UsageError(f"{option}: '{given}' is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"{option}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"{option}: {path} is not writable")
    return path


def refuse_overlap(outputs: Iterable[Path | None], inputs: Iterable[str]) -> None:
    taken = {Path(name).resolve() for name in inputs if os.path.isfile(name)}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise UsageError(f"{path} is named twice, and would be overwritten")
        taken.add(path.resolve())


def write_output(what: str, path: Path, text: str | Iterable[str]) -> None:
    try:
        with path.open("w", encoding="utf-8") as file:
            file.writelines([text] if isinstance(text, str) else text)
    except OSError as error:
        raise SrdlabError(f"cannot write the {what} to {path}: {error.strerror}") from None


def write_json(what: str, path: Path, content: object) -> None:
    write_output(what, path, json.dumps(content, indent=2) + "\n")


def is_stream(path: Path) -> bool:
    """Whether a second write would come after the first, and not in its place."""
    return path.parent in (Path("/dev"), Path("/dev/fd")) or (path.exists() and not path.is_file())


def replace_json(what: str, path: Path, content: object) -> None:
    """Leaves either the old content or the new one, whenever the process is killed."""
    target = path.resolve()
    if is_stream(path) or not os.access(target.parent, os.W_OK):
        write_json(what, path, content)
        return
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        write_json(what, draft, content)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
