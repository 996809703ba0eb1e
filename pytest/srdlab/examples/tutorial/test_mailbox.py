from pathlib import Path

import pytest

MAILBOX = Path(__file__).with_name("mailbox")


@pytest.mark.parametrize("seed", range(20))
def test_record_arrives_before_its_flag(lab, seed):
    lab.configure(deterministic=True, seed=seed, strict=True)
    result = lab.pair([MAILBOX, "{port}"], [MAILBOX, "{port}", "{server}"])
    assert "the record is 42" in result.output
    assert lab.counters(1)["rdma_write_wrs"] == 2
