"""srdlab demo."""

import tempfile
import textwrap
from argparse import Namespace
from pathlib import Path

from srdlab.errors import SrdlabError
from srdlab.lab import Lab
from srdlab.trace import ladder, reader

FAULT = "mr-exhausted:node=0,size=2M..8M"


def _from_the_message_on(events: list[reader.Event]) -> list[reader.Event]:
    """Leaves out the greetings before the large message, and the commands that went well."""
    start = next(
        (at for at, event in enumerate(events) if event.kind == reader.Kind.PACKET and event.name.startswith("LONG")), 0
    )
    return list(filter(ladder.Filter(commands=False).admits, events[start:]))


def _act(title: str, faults: list[str], expected_reads: int, expected_nacks: int) -> None:
    print(f"\n{title}\n", flush=True)
    lab = Lab(faults=faults, trace_size="8M")
    try:
        result = lab.pair("srdlab-transfer", check=False)
        if result.status:
            raise SrdlabError(f"the transfer failed with status {result.status}; try 'srdlab doctor'\n{result.output}")
        with tempfile.NamedTemporaryFile() as file:
            lab.write_trace(Path(file.name))
            events = reader.read(file.name).events
        reads, nacks = lab.counters(0)["rdma_read_wrs"], lab.packets["READ_NACK"]
    finally:
        lab.close()

    print(ladder.as_text(ladder.rows(_from_the_message_on(events))))
    print(f"\n    Node 0 {result.outputs[0].strip()}. RDMA reads: {reads}. READ_NACK packets: {nacks}.")
    if (reads, nacks) != (expected_reads, expected_nacks):
        raise SrdlabError("this libfabric did not take the expected path; FI_EFA_* variables can change it")


def main(arguments: Namespace) -> int:
    print("libfabric's own efa provider, unmodified, sends 4 MiB from node 1 to node 0 of a software EFA fabric.")
    _act("1. A healthy device: the receiver registers its buffer and reads the message.", [], 1, 0)
    _act(f"2. With --fault {FAULT}: it cannot, sends READ_NACK, and the sender falls back to long CTS.", [FAULT], 0, 1)
    print(
        textwrap.dedent("""
        Try next (the command is .venv/bin/srdlab in a checkout):

            srdlab pair --fault chaos -- fi_rdm_tagged_pingpong -p efa -v -I 100
            srdlab pair --fault stall:node=1,after=10 --timeout 3 -- fi_rdm_pingpong -p efa""")
    )
    return 0
