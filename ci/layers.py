"""layers.py PART...: check that the C code of prov or sim keeps to the layers in its layers.toml.

A file may use its own layer and those below it. Includes and struct names are read from the sources. Linked symbols are
read from the objects in build/, so a declaration written by hand hides nothing; those that no library exports must
start with the part's prefix.
"""

import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

BUILD, LIBRARIES = Path("build"), Path("pytest/srdlab/lib")
TESTS = "test"
COMMENT_OR_STRING = re.compile(r'/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"', re.DOTALL)
INCLUDE = re.compile(r'^\s*#\s*include\s*["<](.+?)[">]', re.MULTILINE)
TAG = r"\b(?:struct|union|enum)\s+\w+"


def symbols(file: Path, *options: str) -> set[str]:
    listing = subprocess.run(["nm", "--portability", *options, file], stdout=subprocess.PIPE, text=True, check=True)
    return {re.split(r"[ @]", line)[0] for line in listing.stdout.splitlines()}


class Part:
    def __init__(self, root: Path) -> None:
        rules = tomllib.loads((root / "layers.toml").read_text())
        self.root = root
        self.prefix: str = rules["prefix"]
        self.unprefixed: list[str] = rules.get("unprefixed", [])
        self.heights = {
            layer: height
            for height, entry in enumerate(rules["layers"])
            for layer in ([entry] if isinstance(entry, str) else entry)
        }
        self.sources = {path: path.read_text() for path in sorted(root.rglob("*.[ch]"))}
        self.objects = {path: BUILD / path.with_suffix(".o") for path in self._compiled()}
        self.exported = {name for file in LIBRARIES.rglob("*.so*") for name in symbols(file, "--defined-only", "-D")}

    def _compiled(self) -> list[Path]:
        return [path for path in self.sources if path.suffix == ".c" and self.layer(path) != TESTS]

    def layer(self, path: Path) -> str:
        return path.relative_to(self.root).parts[0]

    def may_use(self, user: Path, used: Path) -> bool:
        one, other = self.layer(user), self.layer(used)
        return one == other or self.heights[other] < self.heights[one]

    def includes(self) -> Iterator[tuple[Path, str, Path]]:
        for path, text in self.sources.items():
            for name in INCLUDE.findall(text):
                candidates = (folder / name for folder in (path.parent, self.root, self.root / "include"))
                if header := next((each for each in candidates if each.exists()), None):
                    yield path, "a declaration", self.root / header.resolve().relative_to(self.root.resolve())

    def types(self) -> Iterator[tuple[Path, str, Path]]:
        """A public header's opaque handles are meant to be defined further up."""
        code = {path: COMMENT_OR_STRING.sub("", text) for path, text in self.sources.items()}
        public = {tag for path in code if self.layer(path) == "include" for tag in re.findall(TAG, code[path])}
        homes = defaultdict(list)
        for path, text in code.items():
            for tag in re.findall(rf"({TAG})\s*{{", text):
                homes[tag].append(path)
        for path, text in code.items():
            for tag in sorted(set(re.findall(TAG, text)) & homes.keys() - public):
                yield path, tag, min(homes[tag], key=lambda home: not self.may_use(path, home))

    def links(self) -> Iterator[tuple[Path, str, Path]]:
        homes = defaultdict(list)
        for path, file in self.objects.items():
            for name in symbols(file, "--defined-only", "--extern-only"):
                homes[name].append(path)
        for path, file in self.objects.items():
            for name in sorted(symbols(file, "--undefined-only")):
                # A hook on a function of libc has its name, and is not what the caller depends on.
                if name not in self.exported or self.is_named_well(name):
                    yield from ((path, name, home) for home in homes[name])

    def is_named_well(self, symbol: str) -> bool:
        return any(fnmatchcase(symbol, pattern) for pattern in (f"{self.prefix}*", *self.unprefixed))

    def unprefixed_symbols(self) -> Iterator[tuple[Path, str]]:
        for path, file in self.objects.items():
            for name in sorted(symbols(file, "--defined-only", "--extern-only") - self.exported):
                if not self.is_named_well(name):
                    yield path, name

    def problems(self) -> list[str]:
        if strays := sorted({self.layer(path) for path in self.sources} - self.heights.keys()):
            return [f"{self.root / name}: is in no layer of {self.root}/layers.toml" for name in strays]
        if missing := [file for file in self.objects.values() if not file.exists()]:
            return [f"{file}: has not been built; run make first" for file in missing]
        uses = (*self.includes(), *self.types(), *self.links())
        return [
            f"{user}: uses {what} of {used}, and {self.layer(used)} is not below {self.layer(user)}"
            for user, what, used in uses
            if not self.may_use(user, used)
        ] + [f"{path}: the symbol {name} does not start with {self.prefix}" for path, name in self.unprefixed_symbols()]


def main() -> int:
    problems = [problem for name in sys.argv[1:] for problem in Part(Path(name)).problems()]
    print(*problems or [f"  LAYERS   {' '.join(sys.argv[1:])}"], sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
