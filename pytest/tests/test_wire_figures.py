"""In virtual time, fabtests come within a quarter of the published figures to which the profiles were fitted."""

import re

import pytest

from support import srdlab

pytestmark = pytest.mark.slow
SEED = 1  # one that starves no thread
COLUMNS = ("MB/s", "us", "M/s")
# docs/wire.md names the sources.
P5_WRITES = {64: 51.87, 1024: 814.12, 4096: 3068.05, 8192: 5440.12, 16384: 7921.86, 65536: 10465.67, 2**20: 10968.94}


def writes(size):
    """Enough of them that the round trip which ends the measurement hardly counts."""
    return f"fi_rma_bw -p efa -o write -S {size} -I {1280 if size <= 16384 else 128}"


def measure(device, command):
    """The columns of each row that the client or the server prints."""
    done = srdlab("pair", "--deterministic", "--seed", SEED, "--device", device, "--", *command.split(), timeout=300)
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"s +([\d.]+) +([\d.]+) +([\d.]+)$", done.stdout, re.MULTILINE)
    assert rows, done.stdout
    return [dict(zip(COLUMNS, map(float, row), strict=True)) for row in rows]


@pytest.mark.parametrize(
    ("device", "command", "column", "published"),
    [
        ("c5n", "fi_rdm_tagged_pingpong -p efa -S 64 -I 100", "us", 15),
        ("c5n", "fi_rdm_tagged_bw -p efa -S 64 -I 1280", "M/s", 0.67),
        ("c5n", "fi_rdm_tagged_bw -p efa -S 1048576 -I 8 -w 1", "MB/s", 6900),
        *(("p5", writes(size), "MB/s", rate) for size, rate in P5_WRITES.items()),
    ],
)
def test_a_published_figure(device, command, column, published):
    for row in measure(device, command):
        assert row[column] == pytest.approx(published, rel=0.25)
