"""The file of expected failures: what a build gets wrong, and what it lacks.

The file has `version = 1`. A `[[failure]]` has these keys:

- `provider`: that of all nodes, or of each, as `--provider` takes it.
- `tests`: scenarios or cases, as `srdlab test` takes them. For tests of your own, pytest's node ids.
- `name`, in place of `tests`: a bug of the shipped file. The rule holds from the step at which a scenario names it.
- `symptom`: the failed `assert` statement, or else the first line of the failure, with `*` for pids and addresses.
- `since`, `fixed_in`: the first release of libfabric with the bug, and the first without, such as `"2.6"`. By default
  the rule holds for all releases.
- `flaky`: true if the failure comes only on some runs.
- `reason`: for the reader.

In `provider`, `tests` and `symptom`, `*` stands for any text. An expected hang is given up after 2 s.

A `[[lack]]` skips the scenarios that need a feature. It has a `name` of the shipped file, `provider`, `since`,
`fixed_in` and `reason`.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from srdlab.util import values
from srdlab.util.errors import SrdlabError, UsageError, unknown
from srdlab.util.tomlfile import TomlFile

FORMAT_VERSION = 1
WHAT = "file of expected failures"
SHIPPED = Path(__file__).parent / "expected_files/efa.toml"
COMMON_KEYS = ("name", "provider", "since", "fixed_in", "reason")
KEYS = {"failure": (*COMMON_KEYS, "tests", "symptom", "flaky"), "lack": COMMON_KEYS}
Release = tuple[int, int]


def matches(pattern: str, text: str) -> bool:
    """Only * is special, since tests' names and symptoms are full of brackets."""
    return bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), text, re.DOTALL))


@dataclass(frozen=True)
class Rule:
    index: int  # among the file's tables of its kind
    provider: str
    name: str = ""
    since: Release = (0, 0)
    fixed_in: Release | None = None  # None for every later release, seen or not
    reason: str = ""
    symptom: str = ""
    tests: tuple[str, ...] = ()  # with none, the rule holds from the step at which a scenario gives its name
    flaky: bool = False

    @property
    def names_releases(self) -> bool:
        return self.since > (0, 0) or self.fixed_in is not None

    def covers(self, release: Release) -> bool:
        return self.since <= release and (self.fixed_in is None or release < self.fixed_in)


class Rules(NamedTuple):
    failures: list[Rule]
    lacks: list[Rule]


class NewFailure(NamedTuple):
    provider: str
    symptom: str
    test: str


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{value!r} is not a text in double quotes")
    return value.strip()


def _release(value: object) -> Release:
    """As a number, 2.10 would be 2.1."""
    found = re.fullmatch(r"v?(\d{1,4})\.(\d{1,4})(\.0)?", value.strip()) if isinstance(value, str) else None
    if not found:
        raise UsageError(f'{value!r} is not a release of libfabric in double quotes, such as "2.6"')
    return int(found[1]), int(found[2])


def _provider(value: object) -> str:
    providers = _text(value).lower().replace(" ", "")
    if not re.fullmatch(r"[\w;*-]+(,[\w;*-]+)*", providers, re.ASCII):
        raise UsageError(f"{value!r} is not a provider, or one for each node with commas between them")
    return providers


def _symptom(value: object) -> str:
    if not _text(value).strip("* "):
        raise UsageError("this symptom would excuse any failure")
    return _text(value)


READERS = {
    "name": lambda value: _text(value).lower(),
    "provider": _provider,
    "since": _release,
    "fixed_in": _release,
    "reason": _text,
    "symptom": _symptom,
    "tests": lambda value: tuple(map(_text, value if isinstance(value, list) else [value])),
    "flaky": values.boolean,
}


def _rule(file: TomlFile, kind: str, index: int, table: dict[str, Any], known: Collection[str] | None) -> Rule:
    fields: dict[str, Any] = {}
    for key, value in file.folded(table, kind, index).items():
        with file.at(key, kind, index):
            name = values.choice(f"key of a [[{kind}]]", key, {each: each for each in KEYS[kind]})
            fields[name] = READERS[name](value)
    with file.at("", kind, index):
        for key in ("provider", "symptom" if kind == "failure" else "name"):
            if key not in fields:
                raise UsageError(f"this [[{kind}]] has no {key}")
        rule = Rule(index, **fields)
        if not rule.tests and not rule.name:
            raise UsageError("this [[failure]] has no tests")
        if not rule.tests and known is not None and rule.name not in known:
            raise unknown(f"name of a [[{kind}]]" + " without tests" * (kind == "failure"), rule.name, known)
        if not rule.covers(rule.since):
            raise UsageError("fixed_in must be later than since")
    return rule


def _parse(file: TomlFile, known: Mapping[str, Collection[str]]) -> Rules:
    for key, tables in file.top.items():
        with file.at(key):
            if key not in KEYS:
                raise unknown("table", key, KEYS)
            if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
                raise UsageError(f"each {key} starts with [[{key}]], in double brackets")
    failures, lacks = (
        [_rule(file, kind, index, table, known.get(kind)) for index, table in enumerate(file.top.get(kind, ()))]
        for kind in KEYS
    )
    return Rules(failures, lacks)


@cache
def shipped() -> Rules:
    return _parse(TomlFile(SHIPPED, WHAT, FORMAT_VERSION), {})


def load(path: Path) -> Rules:
    """The scenarios know only the names that the shipped file has."""
    known = {kind: [rule.name for rule in rules] for kind, rules in zip(KEYS, shipped(), strict=True)}
    return _parse(TomlFile(path, WHAT, FORMAT_VERSION), known)


def _key(table: Mapping[str, Any], wanted: str) -> str:
    """The key as the user spells it."""
    return next((key for key in table if key.lower() == wanted), wanted)


def _set_tests(table: Any, tests: Iterable[str]) -> None:
    array = tomlkit.array()
    array.extend(tests)
    table[_key(table, "tests")] = array.multiline(len(array) > 1)


def update(path: Path, fixed: Collection[tuple[int, str]], new: Collection[NewFailure]) -> None:
    """Takes out each fixed (rule, entry of its tests) and adds the new failures. Comments and other rules stay.

    A file that does not exist starts as the shipped one.
    """
    source = path if path.exists() else SHIPPED
    rules, document = load(source).failures, tomlkit.parse(TomlFile(source, WHAT, FORMAT_VERSION).text)
    if _key(document, "version") not in document:
        document["version"] = FORMAT_VERSION
    tables = document.setdefault(_key(document, "failure"), tomlkit.aot())
    added: dict[tuple[str, str], list[str]] = {}
    for each in sorted(new):
        added.setdefault((each.provider, each.symptom), []).append(each.test)

    for rule in reversed(rules):
        tests = [test for test in rule.tests if (rule.index, test) not in fixed]
        if rule.tests and not rule.names_releases:
            tests += added.pop((rule.provider, rule.symptom), [])
        if not tests and (rule.tests or (rule.index, "") in fixed):
            del tables[rule.index]
        elif tuple(tests) != rule.tests:
            _set_tests(tables[rule.index], tests)
    for (provider, symptom), tests in added.items():
        table = tomlkit.table() if isinstance(tables, tomlkit.items.AoT) else tomlkit.inline_table()
        table.update(provider=provider, symptom=symptom)
        _set_tests(table, tests)
        tables.append(table)

    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(tomlkit.dumps(document), encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise SrdlabError(f"cannot write the {WHAT} to {path}: {error.strerror}") from None
