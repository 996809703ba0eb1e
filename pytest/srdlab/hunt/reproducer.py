"""Reporting a finding: as text, and as files that replay it."""

import re
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path

import pytest

from srdlab.control.trace import ladder, reader
from srdlab.hunt import plan as plans
from srdlab.hunt.checker import judge
from srdlab.hunt.history import Finding
from srdlab.hunt.plan import Plan
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.runner import play

__all__ = ["replay"]

LADDER_ROWS = 30
TEST_FILE = '''\
r"""{signature}

Found by `srdlab hunt`. With srdlab installed, run it by pytest; it fails for as long as the bug is there.
--srdlab-libfabric DIR chooses the build, and --srdlab-provider the provider.
"""

from srdlab.hunt.reproducer import replay

PLAN = r"""
{plan}"""


def test_{name}(request):
    replay(request, PLAN, provider={choice.provider!r}, libfabric={choice.libfabric!r}, env={env!r}{resilient})
'''


def ladder_of(plan: Plan, choice: ProviderChoice) -> str:
    with tempfile.TemporaryDirectory() as folder:
        play(plan, choice, Path(folder, "trace"))
        events = reader.read(Path(folder, "trace")).events
    rows = ladder.rows(events, ladder.Filter(commands=False))
    left_out = max(len(rows) - LADDER_ROWS, 0)
    return ladder.as_text(rows[:LADDER_ROWS], 0) + f"\n{'':12}and {left_out} more rows" * bool(left_out)


def explain(finding: Finding, plan: Plan, choice: ProviderChoice) -> str:
    return textwrap.indent("\n\n".join([finding.detail, plan.as_toml().rstrip(), ladder_of(plan, choice)]), "    ")


def command(choice: ProviderChoice, *words: object) -> list[str]:
    options = ["--provider", choice.provider, *["--libfabric", choice.libfabric] * bool(choice.libfabric)]
    options += ["--resilient"] * choice.resilient
    return ["srdlab", "hunt", *options, *(f"--env={each}" for each in choice.env), *map(str, words)]


def write(folder: Path, finding: Finding, plan: Plan, choice: ProviderChoice) -> tuple[Path, Path]:
    """Writes the plan file and a pytest file, and returns their paths."""
    name = re.sub(r"\W+", "_", f"{finding.provider} {finding.what[:50]} {plan.seed}").lower()
    folder.mkdir(parents=True, exist_ok=True)
    plan_file, test_file = folder / f"{name}.toml", folder / f"test_{name}.py"
    plan_file.write_text(f"# {finding.signature}\n{plan.as_toml()}")
    text = TEST_FILE.format(
        signature=finding.signature,
        plan=plan.as_toml(),
        name=name,
        choice=choice,
        env=list(choice.env),
        resilient=", resilient=True" * choice.resilient,
    )
    test_file.write_text(text)
    return plan_file, test_file


def provider_choice(
    config: pytest.Config, provider: str = "efa", libfabric: str = "", env: Sequence[str] = (), resilient: bool = False
) -> ProviderChoice:
    """These defaults, overridden by the plugin's options of the same names."""
    given = {name: config.getoption(f"--srdlab-{name}", None) for name in ("provider", "libfabric", "env", "resilient")}
    return ProviderChoice(
        given["provider"] or provider,
        given["libfabric"] or libfabric,
        (*env, *(given["env"] or ())),
        resilient or bool(given["resilient"]),
    )


def replay(
    request: pytest.FixtureRequest,
    plan: str,
    provider: str = "efa",
    libfabric: str = "",
    env: Sequence[str] = (),
    resilient: bool = False,
) -> None:
    """Plays a plan, given as TOML text, and fails the test if there is a finding."""
    choice = provider_choice(request.config, provider, libfabric, env, resilient)
    file = request.getfixturevalue("tmp_path") / "plan.toml"
    file.write_text(plan)
    loaded = plans.load(file)
    if finding := judge(play(loaded, choice)):
        pytest.fail(f"{finding.signature}\n{explain(finding, loaded, choice)}", pytrace=False)
