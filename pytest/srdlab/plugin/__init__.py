"""The pytest plugin. It imports the rest of srdlab only when an option or a test asks for it."""

import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from srdlab.lab import Lab
    from srdlab.plugin.session import LabTest

# By the names of the lab's options.
OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "target": ("target", {"help": "model, rxe or hw (the model; with hosts, hardware)"}),
    "hosts": ("hosts", {"metavar": "A,B", "help": "the hosts with the cards, as ssh knows them"}),
    "ssh_command": ("ssh-command", {"metavar": "COMMAND", "help": "how to reach them (ssh)"}),
    "python": ("python", {"metavar": "PATH", "help": "their Python that has srdlab (the path of this one)"}),
    "provider": ("provider", {"metavar": "P[,P]", "help": "the libfabric provider of each node (efa)"}),
    "device": ("device", {"help": "the model's device profile, by name or file (p5en)"}),
    "wire": ("wire", {"action": "store_const", "const": True, "help": "requests take the card's latency and rates"}),
    "libfabric": ("libfabric", {"metavar": "DIR|N.N", "help": "the libfabric to load: a prefix, or a release"}),
    "seed": ("seed", {"help": "seed for random faults and data (a new one for each test)"}),
    "common_env": ("env", {"action": "append", "metavar": "[NODE:]NAME=VALUE", "help": "a variable for every test"}),
    "common_faults": ("fault", {"action": "append", "metavar": "SPEC", "help": "a fault for every test"}),
    "strict": ("strict", {"action": "store_const", "const": True, "help": "fail a test that gets a warning"}),
    "allow": ("allow", {"action": "append", "metavar": "KIND", "help": "excuse one kind of warning or misuse"}),
    "one_node": ("one-node", {"action": "store_const", "const": True, "help": "put all endpoints on one node (srd)"}),
    "tap": ("no-tap", {"action": "store_const", "const": False, "help": "put no tap in front of a real card"}),
}
MARKERS = (
    "srdlab(**options): the options of this test's lab",
    "srdlab_needs(*needs): skip unless the target has these, such as 'model', 'rdma-read' or 'accelerator'",
)
_TEST: "pytest.StashKey[LabTest]" = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("srdlab", "EFA: the device model, or hardware")
    for flag, settings in OPTIONS.values():
        group.addoption(f"--srdlab-{flag}", **({} if "action" in settings else {"metavar": flag.upper()}) | settings)
    group.addoption("--srdlab-traces", metavar="DIR", help="where the traces of failures go (the temporary folder)")
    group.addoption("--srdlab-expected", metavar="FILE", help="the expected failures (those that come with srdlab)")
    group.addoption("--srdlab-update-expected", action="store_true", help="make that file agree with this session")
    group.addoption("--srdlab-resilient", action="store_true", help="hunt with srd's stricter rules for any provider")
    group.addoption("--srdlab-seeds", metavar="N", default=200, help="how many `--pyargs srdlab.hunt` tries (200)")


def pytest_configure(config: pytest.Config) -> None:
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    updates = config.getoption("--srdlab-update-expected")
    if (updates or config.getoption("--srdlab-fault")) and not hasattr(config, "workerinput"):
        from srdlab.plugin.summary import Summary

        config.pluginmanager.register(Summary(_path(config, "expected") if updates else None))


def _path(config: pytest.Config, option: str) -> Path | None:
    given = config.getoption(f"--srdlab-{option}")
    return config.invocation_params.dir / given if given else None


def _given(config: pytest.Config) -> dict[str, Any]:
    given = {name: config.getoption(f"--srdlab-{flag}") for name, (flag, _) in OPTIONS.items()}
    return {name: value for name, value in given.items() if value is not None}


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """Wrong options and unusable hosts give one error, and not one for each test."""
    expected, updates = _path(config, "expected"), config.getoption("--srdlab-update-expected")
    if hasattr(config, "workerinput") or config.option.collectonly or config.option.help:
        return None
    if not (_given(config) or expected or updates):
        return None
    from srdlab.lab import preflight
    from srdlab.util.errors import SrdlabError, UsageError, say

    try:
        preflight.check_expected(expected, updates)
        if _given(config):
            preflight.check(_given(config))
    except SrdlabError as error:
        say(str(error))
        return pytest.ExitCode.USAGE_ERROR if isinstance(error, UsageError) else error.exit_status
    except KeyboardInterrupt:
        return pytest.ExitCode.INTERRUPTED
    return None


@pytest.fixture
def lab(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator["Lab"]:
    """EFA nodes for one test: open endpoints or run programs on them under faults, then read the evidence."""
    __tracebackhide__ = True
    from srdlab.plugin.session import LabTest

    traces = _path(request.config, "traces") or tmp_path_factory.getbasetemp()
    test = LabTest(request.node, _given(request.config), traces, _path(request.config, "expected"))
    request.node.stash[_TEST] = test
    yield test.lab
    test.tear_down()


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: "pytest.FixtureDef[object]", request: pytest.FixtureRequest
) -> Generator[None, object, object]:
    __tracebackhide__ = True
    value = yield
    if _TEST in request.node.stash:
        request.node.stash[_TEST].note_fixture(fixturedef.func, fixturedef.argnames)
    return value


def _react(item: pytest.Item, error: Exception) -> None:
    __tracebackhide__ = True
    if _TEST in item.stash or item.get_closest_marker("srdlab_needs"):
        from srdlab.plugin import session

        session.react_to(item, error)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    try:
        yield
        if _TEST in item.stash:
            item.stash[_TEST].lab.check_needs()
        elif item.get_closest_marker("srdlab_needs"):
            from srdlab.plugin import session

            session.check_needs(item, _given(item.config))
    except Exception as error:
        _react(item, error)
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    try:
        yield
        if _TEST in item.stash:
            item.stash[_TEST].after_body()
    except Exception as error:
        _react(item, error)
        raise


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if test := item.stash.get(_TEST, None):
        if report.when == "teardown":
            del item.stash[_TEST]  # the item lasts for the whole session
        elif report.failed and call.excinfo:
            test.examine(call.excinfo.value)
        elif report.when == "call" or report.skipped:
            test.examine(passed=report.passed)
        test.annotate(report, call.excinfo.value if call.excinfo else None)
    return report


def pytest_assertrepr_compare(op: str, left: object, right: object) -> list[str] | None:
    if op == "==" and (buffers := sys.modules.get("srdlab.lab.buffer")):
        for one, other in ((left, right), (right, left)):
            if isinstance(one, buffers.Buffer) and isinstance(other, buffers.Buffer | bytes):
                return [f"{one!r} == {other!r:.60}", *one.difference(other)]
    return None
