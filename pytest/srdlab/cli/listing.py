"""srdlab list."""

import shlex
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Sequence

from srdlab.hunt import draw, known
from srdlab.scenarios import groups
from srdlab.spec import faults, profile, protocol
from srdlab.util import installation, tables, values
from srdlab.util.errors import UsageError

GRAMMAR = """\
A fault is KIND[:key=value,...].
  selectors  node=N and nic=N (where it starts), to=N, op=send|read|write|write-imm, size=LO..HI, pkt=TYPE
             node and to also take a range, LO..HI
  triggers   after=N (spare the first N matches), count=N, every=N, p=0.1"""


def _table(rows: Iterable[Sequence[object]]) -> None:
    print(tables.aligned(rows))


def _paragraph(title: str, words: Iterable[str]) -> None:
    print(textwrap.fill(f"{title}: {', '.join(words)}", 110, subsequent_indent="  ", break_on_hyphens=False))


def _describe_fault(kind: faults.Kind) -> str:
    own_keys = f"    (own keys: {', '.join(kind.parameters)})" if kind.parameters else ""
    return f"{kind.effect}\n  {kind.example}{own_keys}"


def _faults() -> None:
    _table((name, _describe_fault(kind)) for name, kind in faults.KINDS.items())
    print(f"\n{GRAMMAR}\n")
    _paragraph("Verbs for fail", faults.verb_names())
    _paragraph("Statuses for error and recv-error", (f"{name}={number}" for number, name in protocol.STATUSES.items()))
    _paragraph("Ready files for --faults", sorted(path.stem for path in faults.SHIPPED.glob("*.toml")))


def _devices() -> None:
    _table(
        (
            card.name,
            card.shown("device_id"),
            f"{card.shown('link_gbps')} Gb/s",
            card.description + " (the default)" * (card.name == profile.DEFAULT),
        )
        for card in map(profile.load, profile.shipped_names())
    )


def _device(name: str) -> None:
    card = profile.load(name)
    _table(
        (key, card.shown(key), profile.GRADES[key not in card.observed], each.meaning)
        for key, each in profile.KEYS.items()
    )


def _packets() -> None:
    _table(
        (each.id, each.name, " ".join(field.name for field in each.fields)) for each in protocol.packet_types().values()
    )


def _scenarios() -> None:
    for group in groups.groups():
        print(f"{group.name}: {group.summary}")
        print(*(f"    {name}" for name in groups.scenario_names(group)), sep="\n")


def _features() -> None:
    _table((name, f"{each.chance:.0%}", each.meaning) for name, each in draw.FEATURES.items())


def _bugs() -> None:
    _table((name, bug.release, bug.finding) for name, bug in known.BUGS.items())


def _bug(name: str) -> None:
    name = values.choice("known bug", name, {each: each for each in known.BUGS})
    for label, text in known.description(name).items():
        _paragraph(label, [text])


def _flags() -> None:
    """Compiler flags. The run path is a DT_RUNPATH, which LD_LIBRARY_PATH, and so --libfabric, overrides."""
    prefixes = installation.stack_prefixes()
    includes = [f"-I{prefix / 'include'}" for prefix in prefixes if (prefix / "include").is_dir()]
    folders = [folder for prefix in prefixes for name in ("lib", "lib64") if (folder := prefix / name).is_dir()]
    libraries = [flag for folder in folders for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")]
    print(shlex.join([*includes, *libraries, "-Wl,--enable-new-dtags"]))


CATEGORIES = {
    "faults": _faults,
    "devices": _devices,
    "packets": _packets,
    "scenarios": _scenarios,
    "features": _features,
    "bugs": _bugs,
    "flags": _flags,
}
DETAILS = {"devices": _device, "bugs": _bug}


def main(arguments: Namespace) -> int:
    if arguments.name and arguments.category not in DETAILS:
        raise UsageError(f"'{arguments.category}' takes nothing after it")
    if arguments.name:
        DETAILS[arguments.category](arguments.name)
    elif arguments.category:
        CATEGORIES[arguments.category]()
    else:
        _devices()
        print()
        _faults()
    return 0
