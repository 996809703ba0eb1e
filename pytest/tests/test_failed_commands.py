"""A failed command is reported with its size, its errno, and the limit that ran out."""

import errno

import pytest

from support import build, reported, srdlab


@pytest.fixture(scope="module")
def refused(tmp_path_factory):
    return build("refused", tmp_path_factory.mktemp("refused"), "-libverbs", "-lefa")


@pytest.mark.parametrize(
    ("what", "options", "told"),
    [
        ("rc", [], "create_qp x1 for type RC: EOPNOTSUPP, as an EFA card has only UD and SRD QPs"),
        ("rc-extended", [], "create_qp x1 for type RC: EOPNOTSUPP, as an EFA card has only UD and SRD QPs"),
        ("sges", [], "create_qp x1 for 5 send SGEs: EINVAL, as the card's max_sq_sge is 2"),
        ("qps", ["--set=max_qp=3"], "receive WRs: ENOMEM, as the card's max_qp of 3 ran out"),
        ("cq", ["--set=max_cqe=1024"], "create_cq x1 for 4096 entries: EINVAL, as the card's max_cqe is 1024"),
        ("read-only", [], "reg_mr x1 for 1048576 bytes: EFAULT, as the range is not all mapped, or its protection"),
        (
            "mrs",
            ["--set=max_mr=4"],
            "reg_mr x2, the first for 1048576 bytes: ENOMEM, as the card's max_mr of 4 ran out",
        ),
        ("mrs", ["--set=max_mr_pages=600"], "ENOMEM, as the card's max_mr_pages of 600 ran out"),
        ("mrs", ["--set=max_mr_size=4096"], "EINVAL, as the card's max_mr_size is 4096"),
        ("mrs", ["--fault=mr-exhausted"], "ENOMEM, as fault 1 (mr-exhausted) fired"),
    ],
)
def test_reason_is_told(refused, tmp_path, what, options, told):
    done, report = reported(tmp_path, "run", *options, "--", refused, what)
    (line,) = (line for line in done.stderr.splitlines() if "control commands that failed on node 0: " in line)
    (failure,) = report["failed_commands"]
    assert told in line
    assert done.returncode == getattr(errno, failure["error"])


def test_nodes_that_fail_alike_share_a_line(refused):
    script = f"srdlab on 1 -- {refused} rc; srdlab on 2 -- {refused} sges; {refused} rc"
    errors = srdlab("run", "--nodes", 3, "--", "sh", "-c", script).stderr
    assert "failed on each of nodes 0, 1: create_qp x1 for type RC" in errors
    assert "failed on node 2: create_qp x1 for 5 send SGEs" in errors
