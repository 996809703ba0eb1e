"""One-way 8-byte tagged latency of libfabric's efa provider on the model, beside tcp and shm. `make bench` runs it."""

import os
import statistics
from contextlib import closing

from srdlab.lab import Lab

ROUNDS = 7
PINGPONG = "fi_rdm_tagged_pingpong -S 8 -w 1000"


def latency_us(provider: str, cores: tuple[int, int], iterations: int) -> float:
    server, client = (f"taskset -c {core} {PINGPONG} -I {iterations} -p {provider}" for core in cores)
    # shm works only within a node, and efa leaves the card alone there.
    with closing(Lab(nodes=2 if provider == "efa" else 1)) as lab:
        output = lab.pair(server, client).outputs[1]
        if provider == "efa" and lab.packets["EAGER_TAGRTM"] < 2 * iterations:
            raise SystemExit("the model did not carry the messages")
    heading, row = (line.split() for line in output.splitlines()[-2:])
    return float(row[heading.index("usec/xfer")])


def main() -> None:
    first, *others = sorted(os.sched_getaffinity(0))
    contenders = {"efa on the model, one core": ("efa", (first, first), 20000)}
    if others:
        apart = (first, others[-1])
        contenders = {
            "efa on the model": ("efa", apart, 100000),
            "tcp on loopback": ("tcp", apart, 20000),
            "shm": ("shm", apart, 100000),
            **contenders,
        }

    rounds = [{name: latency_us(*contender) for name, contender in contenders.items()} for _ in range(ROUNDS)]
    print(f"{'':28}{'median us':>10}{'least':>8}{'most':>8}{'x tcp':>8}")
    for name in contenders:
        times = [each[name] for each in rounds]
        ratio = f"{statistics.median(each[name] / each['tcp on loopback'] for each in rounds):8.2f}" if others else ""
        print(f"{name:28}{statistics.median(times):10.2f}{min(times):8.2f}{max(times):8.2f}{ratio}")


if __name__ == "__main__":
    main()
