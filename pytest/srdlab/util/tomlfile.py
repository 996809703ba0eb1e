"""The TOML files that users write: as any editor saves them, and with mistakes traced to their line."""

import codecs
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from srdlab.util import inputs, values
from srdlab.util.errors import UsageError, unknown

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 32


def find(name: str | Path, shipped_in: Path, what: str) -> Path:
    """A file that comes with srdlab, by its name, or else the user's own."""
    shipped = {path.stem: path for path in sorted(shipped_in.glob("*.toml"))}
    if isinstance(name, str) and name.lower() in shipped:
        return shipped[name.lower()]
    if Path(name).exists() or "/" in str(name) or Path(name).suffix:
        return Path(name)
    raise unknown(what, str(name), shipped)


def _decode(data: bytes) -> str:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only comments and descriptions need more than ASCII, so it is safe to replace what does not decode.
    text = data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
    text = re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")
    # Lower-casing table names before parsing keeps [[fault]] and [[Fault]] in one list, in order.
    text = re.sub(r"(?m)^[ \t]*\[\[?[ \t]*\w+[ \t]*\]", lambda header: header[0].lower(), text)
    return re.sub(r"(?im)(?<==)[ \t]*(true|false)(?=[ \t]*(#|$))", lambda switch: switch[0].lower(), text)


def _is_within_limits(value: object, depth: int = 0) -> bool:
    """Python cannot print a very deep value or a very long number, not even in an error message."""
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return depth < MAX_DEPTH and all(_is_within_limits(part, depth + 1) for part in parts)
    return not isinstance(value, int) or abs(value) < 10**values.MAX_DIGITS


class TomlFile:
    def __init__(self, path: Path, what: str, newest_version: int) -> None:
        self.path = path
        self.text = _decode(inputs.read(path, what, MAX_BYTES))
        try:
            top = tomllib.loads(self.text)
        except tomllib.TOMLDecodeError as error:
            raise self._syntax_error(str(error)) from None
        except (RecursionError, ValueError):
            top = None
        if top is None or not _is_within_limits(top):
            raise UsageError(
                f"{path}: it nests over {MAX_DEPTH} levels deep, or has a number of over {values.MAX_DIGITS} digits"
            )
        self.top = self.folded(top)

        with self.at("version"):
            version = values.integer(self.top.pop("version", 1), low=1)
            if version > newest_version:
                raise UsageError(f"this {what} has version {version}, and this srdlab reads up to {newest_version}")

    def _syntax_error(self, message: str) -> UsageError:
        lines = self.text.rstrip().split("\n")
        place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)", message)
        line = min(int(place[1]), len(lines)) if place and place[1] else len(lines)
        cause = message[: place.start()] if place else message
        hint = "; text, sizes and times need double quotes" if re.search(r"=\s*[^\s\"'\[]", lines[line - 1]) else ""
        return UsageError(f"{self.path}:{line}: not valid TOML: {cause}, in '{lines[line - 1].strip()[:80]}'{hint}")

    def folded(self, table: dict[str, Any], within: str = "", index: int = 0) -> dict[str, Any]:
        """The table with its keys in lower case."""
        result: dict[str, Any] = {}
        for key, value in table.items():
            if key.lower() in result:
                with self.at(key, within, index):
                    raise UsageError(f"'{key}' is given twice")
            result[key.lower()] = value
        return result

    @contextmanager
    def at(self, key: str = "", within: str = "", index: int = 0) -> Iterator[None]:
        """Prefixes a UsageError with the line of `key` in the index-th table `within`, or of that table's header."""
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self.path}:{self._line_of(key, within, index)}: {error}") from None

    def _line_of(self, key: str, within: str, index: int) -> int:
        start, end = 0, len(self.text)
        headers = list(re.finditer(rf"(?m)^[ \t]*\[\[?[ \t]*{within}[ \t]*\]", self.text)) if within else []
        if index < len(headers):
            start = headers[index].start()
            end = headers[index + 1].start() if index + 1 < len(headers) else end
        found = re.compile(rf"(?im)^(?:[^#\n]*[{{,])?[ \t\[\"']*{re.escape(key)}[ \t\"']*[=\]]").search(
            self.text, start, end
        )
        return self.text.count("\n", 0, found.start() if key and found else start) + 1
