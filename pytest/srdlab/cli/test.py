"""srdlab test."""

import importlib.util
import os
from argparse import Namespace

import pytest

from srdlab.cli.output import output_path
from srdlab.cli.targets import flag, lab_options
from srdlab.scenarios import groups
from srdlab.targets import factory
from srdlab.targets.testbed import Testbed
from srdlab.util import values
from srdlab.util.errors import EXIT_FAILURE, EXIT_USAGE, UsageError, located, say

# Each job has a pair of worker processes. More jobs than this would be limited by memory, and no faster.
MAX_DEFAULT_JOBS = 8
STATUSES: dict[int, int] = {
    pytest.ExitCode.INTERRUPTED: 130,
    pytest.ExitCode.INTERNAL_ERROR: EXIT_FAILURE,
    pytest.ExitCode.USAGE_ERROR: EXIT_USAGE,
    pytest.ExitCode.NO_TESTS_COLLECTED: EXIT_USAGE,
}


class _Outcomes:
    """A pytest plugin that sees whether anything ran at all, and whether a host was lost."""

    passed = skipped = failed = 0
    lost_host = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.passed += report.when == "call" and (report.passed or hasattr(report, "wasxfail"))
        self.failed += report.failed
        self.skipped += report.skipped
        self.lost_host |= report.failed and "HostLost" in report.longreprtext


def _jobs(arguments: Namespace, target: type[Testbed]) -> int:
    has_xdist = importlib.util.find_spec("xdist") is not None
    if arguments.jobs is None:
        wants_one = not target.is_local or not has_xdist or {"-s", "--pdb", "--collect-only"} & set(arguments.passes_on)
        return 1 if wants_one else min(len(os.sched_getaffinity(0)), MAX_DEFAULT_JOBS)
    with located("--jobs"):
        jobs = values.integer(arguments.jobs, 1, 1024)
        if jobs > 1 and not has_xdist:
            raise UsageError("it needs pytest-xdist, which is not installed")
    return jobs


def _pytest_words(arguments: Namespace) -> list[str]:
    options = lab_options(arguments)
    if arguments.hosts and "," not in arguments.hosts and not arguments.one_node:
        raise UsageError(f"the scenarios need two hosts, as in --hosts {arguments.hosts},OTHER")
    options |= {name: getattr(arguments, name) for name in ("provider", "libfabric", "seed", "traces", "expected")}
    wire = ["--srdlab-wire"] if options.pop("wire", False) else []
    words = [f"--srdlab{flag(name)[1:]}={value}" for name, value in options.items() if value is not None]
    words += [f"--srdlab-{name}={value}" for name in ("env", "fault", "allow") for value in getattr(arguments, name)]
    words += ["--srdlab-no-tap"] * arguments.no_tap + ["--srdlab-one-node"] * arguments.one_node
    words += ["--srdlab-update-expected"] * arguments.update_expected
    words += [] if arguments.all else ["-m", "not slow"]
    if junit := output_path("--junit", arguments.junit):
        os.environ["SRDLAB_JUNIT"] = str(junit)  # pytest expands $ in the path once, so a $ in a variable is safe
        words += ["--junitxml=$SRDLAB_JUNIT", "-o", "junit_suite_name=srdlab"]
    if (jobs := _jobs(arguments, factory.target_of(options))) > 1:
        words += ["-n", str(jobs)]
    places = [groups.node_id(name) for name in arguments.names] or [str(groups.FOLDER)]
    own_settings = ["-c", str(groups.SETTINGS), "-p", "no:cacheprovider", "-rfEsxX", "--tb=short", "--no-header"]
    own_settings += ["-W", "ignore:Module already imported:pytest.PytestAssertRewriteWarning"]  # srdlab itself
    return [*own_settings, *words, *wire, *places, *arguments.passes_on]


def main(arguments: Namespace) -> int:
    outcomes = _Outcomes()
    status = pytest.main(_pytest_words(arguments), [outcomes])
    if status == pytest.ExitCode.OK and outcomes.skipped and not outcomes.passed:
        say("every scenario was skipped, so nothing has been shown")
        return EXIT_FAILURE
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        say("no scenario was selected" + "; the slow ones need --all" * (not arguments.all))
    if outcomes.lost_host:
        return EXIT_FAILURE
    if status == pytest.ExitCode.INTERRUPTED and outcomes.failed:  # as by -x under pytest-xdist
        return pytest.ExitCode.TESTS_FAILED
    return STATUSES.get(status, status)
