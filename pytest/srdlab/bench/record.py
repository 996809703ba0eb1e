"""A whole run of the benchmarks, and its JSON form, which `srdlab bench --json` writes.

- `version` is 1. `srdlab`, `command`, `started`, `target`, `machines` and `libfabric` say what ran, when and where.
- `measures` has a list of rows for each measure. A row has `what` and `unit`, and in a sweep `size`. A sweep's last row
  is the geometric mean, and has no size.
- A row's `contenders` have their `samples` by round, with `median`, `least` and `most`. `absent` says why each other
  contender has none.
- A row's `comparisons` have `subject`, `rivals`, `at_most` or `at_least`, and `beyond_noise` for a size of a sweep.
  Their results are the best `rival`, those `lacking`, the `value`, and a `verdict` of `met`, `missed`, `skipped` or
  `no goal`.
- `skipped` says why measures were left out, and `cut_short` why the run ended early.
"""

import os
import platform
import re
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from srdlab.bench.figures import Row, Stats, Verdict

FORMAT_VERSION = 1


def describe_machine() -> dict[str, object]:
    """Describes the calling machine. With --hosts, it is called on each host."""
    models = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(errors="replace"), re.MULTILINE)
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "system": platform.platform(),
        "load": round(os.getloadavg()[0], 2),
    }


def medians(record: Any, measure: str, contender: str) -> dict[str, float]:
    """A contender's medians in a stored record, by row. Raises ValueError if the record lacks them."""
    try:
        if record["version"] != FORMAT_VERSION:
            raise ValueError(f"its version is {record['version']}, and this release reads {FORMAT_VERSION}")
        return {row["what"]: float(row["contenders"][contender]["median"]) for row in record["measures"][measure]}
    except (KeyError, TypeError):
        raise ValueError(f"it has no figures of {contender} for {measure}") from None


def _verdict(verdict: Verdict) -> dict[str, object]:
    value = verdict.value and asdict(verdict.value)
    outcome = {"rival": verdict.rival, "lacking": verdict.lacking, "value": value, "verdict": verdict.word}
    return asdict(verdict.comparison) | outcome


def _row(row: Row) -> dict[str, object]:
    return {
        "what": row.what,
        "unit": row.unit,
        "size": row.size,
        "contenders": {name: {**asdict(Stats.of(each)), "samples": each} for name, each in row.samples.items()},
        "absent": row.absent,
        "comparisons": [_verdict(verdict) for verdict in row.verdicts],
    }


@dataclass
class Record:
    command: list[str]
    target: str
    machines: list[dict[str, object]]
    libfabric: dict[str, str]  # versions, by contender
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    measures: dict[str, list[Row]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    cut_short: str | None = None

    def as_json(self) -> dict[str, Any]:
        measures = {name: [_row(row) for row in rows] for name, rows in self.measures.items()}
        return {"version": FORMAT_VERSION, "srdlab": version("srdlab"), **vars(self), "measures": measures}
