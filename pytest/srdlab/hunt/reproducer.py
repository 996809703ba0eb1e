"""Showing a finding to somebody else: as text, and as files that play it again."""

import re
import shlex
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
from srdlab.hunt.stage import Cast, play

LADDER_ROWS = 30
TEST_FILE = '''\
"""{signature}

Found by `srdlab hunt`. With srdlab installed, run it by pytest; it fails for as long as the bug is there.
--srdlab-libfabric DIR chooses the build, and --srdlab-provider the provider.
"""

from srdlab.hunt.reproducer import replay

PLAN = """
{plan}"""


def test_{name}(request):
    replay(request, PLAN, provider={cast.provider!r}, libfabric={cast.libfabric!r}, env={env!r})
'''


def ladder_of(plan: Plan, cast: Cast) -> str:
    with tempfile.TemporaryDirectory() as folder:
        play(plan, cast, Path(folder, "trace"))
        events = reader.read(Path(folder, "trace")).events
    rows = ladder.rows(events, ladder.Filter(commands=False))
    left_out = max(len(rows) - LADDER_ROWS, 0)
    return ladder.as_text(rows[:LADDER_ROWS], 0) + f"\n{'':12}and {left_out} more rows" * bool(left_out)


def explain(finding: Finding, plan: Plan, cast: Cast) -> str:
    return textwrap.indent("\n\n".join([finding.detail, plan.as_toml().rstrip(), ladder_of(plan, cast)]), "    ")


def command(cast: Cast, *words: object) -> str:
    options = ["--provider", cast.provider, *["--libfabric", cast.libfabric] * bool(cast.libfabric)]
    return shlex.join(["srdlab", "hunt", *options, *(f"--env={each}" for each in cast.env), *map(str, words)])


def write(folder: Path, finding: Finding, plan: Plan, cast: Cast) -> tuple[Path, Path]:
    """The plan, and a pytest file."""
    name = re.sub(r"\W+", "_", f"{finding.provider} {finding.what[:50]} {plan.seed}").lower()
    folder.mkdir(parents=True, exist_ok=True)
    plan_file, test_file = folder / f"{name}.toml", folder / f"test_{name}.py"
    plan_file.write_text(f"# {finding.signature}\n{plan.as_toml()}")
    text = TEST_FILE.format(signature=finding.signature, plan=plan.as_toml(), name=name, cast=cast, env=list(cast.env))
    test_file.write_text(text)
    return plan_file, test_file


def cast_of(config: pytest.Config, provider: str = "efa", libfabric: str = "", env: Sequence[str] = ()) -> Cast:
    """The plugin's options win."""
    given = {name: config.getoption(f"--srdlab-{name}", None) for name in ("provider", "libfabric", "env")}
    return Cast(given["provider"] or provider, given["libfabric"] or libfabric, [*env, *(given["env"] or ())])


def replay(
    request: pytest.FixtureRequest, plan: str, provider: str = "efa", libfabric: str = "", env: Sequence[str] = ()
) -> None:
    """Fails the test if that plan, given as its file's text, has a finding."""
    cast = cast_of(request.config, provider, libfabric, env)
    file = request.getfixturevalue("tmp_path") / "plan.toml"
    file.write_text(plan)
    loaded = plans.load(file)
    if finding := judge(play(loaded, cast)):
        pytest.fail(f"{finding.signature}\n{explain(finding, loaded, cast)}", pytrace=False)
