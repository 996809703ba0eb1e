"""Where the model knows that it cannot see a stale MR, the run says so."""

import mmap
import platform

import pytest

from srd_in_worker import c_call
from srdlab.verbs import Buffer, Card
from support import build, reported
from test_pages import PAGE, check_each_way, replace_pages  # noqa: F401

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64, for the hooks in libc")
HOLES_KEPT = 1 + 8192


@pytest.fixture(scope="module")
def no_writable_code(tmp_path_factory):
    return build("no_writable_code", tmp_path_factory.mktemp("policy"), stack=False)


def test_hooks_work_where_code_cannot_be_made_writable(lab, no_writable_code, replace_pages):  # noqa: F811
    check_each_way(lab, [no_writable_code, "mdwe", replace_pages])


def test_policy_that_forbids_the_hooks_fails_a_strict_run(tmp_path, no_writable_code, child):
    command = no_writable_code, "strict", *child.command(Card)
    done, report = reported(tmp_path, "run", "--strict", "--allow", "no-traffic", "--", *command)
    assert (done.returncode, len(report["warnings"])) == (125, 1)
    assert "a stale MR may have gone unseen on node 0: a security policy" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("holes", "status"), [(HOLES_KEPT, 0), (HOLES_KEPT + 1, 125)])
def test_hole_that_is_forgotten_fails_a_strict_run(tmp_path, child, holes, status):
    def make_holes():
        buffer = Buffer(Card(), 2 * holes * PAGE)
        for hole in range(holes):
            c_call("madvise", buffer.local.address + 2 * hole * PAGE, PAGE, mmap.MADV_DONTNEED)
        buffer.deregister()

    done, _ = reported(tmp_path, "run", "--strict", "--allow", "no-traffic", "--", *child.command(make_holes))
    assert (done.returncode, "--allow unwatched-memory" in done.stderr) == (status, bool(status)), done.stderr
