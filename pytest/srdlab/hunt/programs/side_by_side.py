"""Trying a program's seeds on several cores. The runs share ports and files, so a failure must also happen alone."""

import fcntl
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from srdlab.hunt.programs.trial import Program, Trial
from srdlab.hunt.search import in_parallel

# So many failures with one signature are tried again alone. To do that for all would leave the other cores idle.
CONFIRMATIONS = 3
# Bytes of the lock file. Whoever waits for the runs to end holds the gate, so that no new run starts.
GATE, RUNS = 0, 1


@contextmanager
def _turn(lock_fd: int, alone: bool) -> Iterator[None]:
    try:
        fcntl.lockf(lock_fd, fcntl.LOCK_EX, 1, GATE)
        fcntl.lockf(lock_fd, fcntl.LOCK_EX if alone else fcntl.LOCK_SH, 1, RUNS)
        fcntl.lockf(lock_fd, fcntl.LOCK_UN, 1, GATE)
        yield
    finally:
        fcntl.lockf(lock_fd, fcntl.LOCK_UN)


def _try_beside_others(program: Program, lock_fd: int, seed: int) -> Trial:
    with _turn(lock_fd, alone=False):
        return program.try_seed(seed)


def try_seeds(program: Program, seeds: range, jobs: int, on_clash: Callable[[Trial], None]) -> Iterator[Trial]:
    """on_clash gets the first failure that does not happen alone. The seeds from there on run one at a time."""
    confirmed: Counter[str] = Counter()
    with (
        tempfile.TemporaryFile() as lock,
        closing(in_parallel(partial(_try_beside_others, program, lock.fileno()), seeds, jobs)) as trials,
    ):
        for trial in trials:
            if jobs > 1 and trial.failure and confirmed[trial.failure.signature] < CONFIRMATIONS:
                with _turn(lock.fileno(), alone=True):
                    again = program.try_seed(trial.choices.seed)
                    if not again.fails_like(trial):
                        trials.close()  # now, while no worker is in the middle of a run
                        break
                confirmed[trial.failure.signature] += CONFIRMATIONS if trial.timed_out else 1
            yield trial
        else:
            return
    on_clash(trial)
    yield again
    yield from in_parallel(program.try_seed, range(trial.choices.seed + 1, seeds.stop), 1)
