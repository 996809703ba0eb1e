"""An MkDocs hook that replaces each line `<!-- generated: NAME -->` with reference text from the code."""

import html
import re
from collections.abc import Iterable, Sequence
from unittest.mock import Mock

from tabulate import tabulate

from srdlab import plugin
from srdlab.cli import usage
from srdlab.conform.probes import TOPICS
from srdlab.hunt import known
from srdlab.scenarios import groups
from srdlab.spec import expected, profile, protocol
from srdlab.util import values

MARKER = re.compile(r"^<!-- generated: ([\w-]+) -->$", re.MULTILINE)


def _plain(text: str) -> str:
    """Text from the code, which is Markdown only in its backticks."""
    return html.escape(text, quote=False).replace("|", "&#124;")


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def _commands() -> str:
    sections = []
    for name, parser in usage.build_parser().subcommands.items():
        sections.append(f"## `{name}`\n\n```text\n{parser.format_help()}```")
    return "\n\n".join(sections)


def _pytest_options() -> str:
    parser = Mock()
    plugin.pytest_addoption(parser)
    calls = parser.getgroup.return_value.addoption.call_args_list
    return _table(("Option", "Meaning"), ((f"`{call.args[0]}`", _plain(call.kwargs["help"])) for call in calls))


def _profile_value(card: profile.Profile, key: str) -> str:
    text = values.show_size(card.values[key]) if key in ("max_mr_size", "max_rdma_size") else card.shown(key)
    return f"**{text}**" if key in card.observed else text


def _profile_keys() -> str:
    cards = [profile.load(name) for name in profile.shipped_names()]
    rows = (
        (f"`{name}`<br>{key.meaning}", *(_profile_value(card, name) for card in cards))
        for name, key in profile.KEYS.items()
    )
    return _table(("Key", *(card.name for card in cards)), rows)


def _statuses() -> str:
    return ", ".join(f"`{name}` ({number})" for number, name in protocol.STATUSES.items()) + "."


def _groups() -> str:
    rows = ((f"`{group.name}`", group.summary, ", ".join(groups.scenario_names(group))) for group in groups.groups())
    return _table(("Group", "Covers", "Scenarios"), rows)


def _releases(rule: expected.Rule) -> str:
    since = "from {}.{}".format(*rule.since) if any(rule.since) else ""
    before = "before {}.{}".format(*rule.fixed_in) if rule.fixed_in else ""
    return f"{since} {before}".strip() or "all"


def _excuses() -> str:
    rows = (
        (f"`{rule.name}`", _releases(rule), outcome, rule.reason)
        for outcome, rules in zip(("may fail", "is skipped"), expected.shipped(), strict=True)
        for rule in rules
    )
    return _table(("Name", "Releases", "The scenario", "Because efa"), rows)


def _bugs() -> str:
    sections = []
    for name, bug in known.BUGS.items():
        facts = {"Finding": f"{bug.finding}, on {bug.release}.", **known.description(name)}
        sections.append(f"### `{name}`\n\n" + "\n".join(f"- **{label}:** {text}" for label, text in facts.items()))
    return "\n\n".join(sections)


def _questions() -> str:
    rows = (
        (topic.title, "; ".join(_plain(probe.question) + " (disruptive)" * probe.disruptive for probe in topic.probes))
        for topic in TOPICS
    )
    return _table(("Topic", "Questions"), rows)


GENERATORS = {
    "commands": _commands,
    "pytest-options": _pytest_options,
    "profile-keys": _profile_keys,
    "statuses": _statuses,
    "groups": _groups,
    "excuses": _excuses,
    "bugs": _bugs,
    "questions": _questions,
}


def on_page_markdown(markdown: str, **_: object) -> str:
    return MARKER.sub(lambda marker: GENERATORS[marker[1]](), markdown)
