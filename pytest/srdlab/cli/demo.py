"""srdlab demo."""

import shlex
import subprocess
import sys
import tempfile
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from srdlab.cli.hunt_program import ProgramHunt
from srdlab.cli.usage import build_parser
from srdlab.control.trace import ladder, reader
from srdlab.lab import Lab
from srdlab.libfabric.terms import Flag, Option
from srdlab.util.errors import SrdlabError, Unavailable

BATCH, SLOT_SIZE = 4, 256
# An rdm endpoint receives without a copy only if it needs no header.
HEADERLESS = {Option.SHARED_MEMORY_PERMITTED: False, Option.MAX_MSG_SIZE: 4096}
HUNT = ["hunt", "--fail-fast", "--pair"]
PLANTED = ["srdlab-write-flag", "{port}", "{server}"]


@contextmanager
def _step(title: str, need: str) -> Iterator[Lab]:
    print(f"\n{title}\n", flush=True)
    with closing(Lab(provider="efa,srd", trace_size="8M")) as lab:
        lab.require(need)
        try:
            yield lab
            lab.finish()
        except AssertionError as error:
            raise SrdlabError(f"the transfer failed; try 'srdlab doctor'\n{error}") from None


def _expect(as_expected: bool) -> None:
    if not as_expected:
        raise SrdlabError("the transfer did not go as expected; FI_EFA_* and FI_SRD_* variables can change its path")


def _show_large_message(lab: Lab) -> None:
    """Draws the trace from the large message's first packet on, without the control commands that succeeded."""
    with tempfile.NamedTemporaryFile() as file:
        lab.write_trace(Path(file.name))
        events = reader.read(file.name).events
    start = next(
        (at for at, event in enumerate(events) if event.kind == reader.Kind.PACKET and event.name.startswith("LONG")), 0
    )
    print(ladder.as_text(ladder.rows(list(filter(ladder.Filter(commands=False).admits, events[start:])))))


def _send_to_accelerator(lab: Lab, p2p: bool) -> None:
    with nullcontext() if p2p else lab.fault("no-p2p", node=1):
        sender, receiver = lab.endpoint(0), lab.endpoint(1, accelerator=True)
        lab.connect(sender, receiver)
        message, inbox = sender.buffer("4M", fill="random", register=True), receiver.buffer("4M", memory="cuda")
        lab.wait(receiver.recv(inbox), sender.send(receiver, message))
    _show_large_message(lab)
    reads, nacks = receiver.counters["rdma_read_wrs"], lab.packets["READ_NACK"]
    _expect(inbox == message and (reads, nacks) == (p2p, not p2p))
    print(f"\n    The data is intact. RDMA reads: {reads}. READ_NACK packets: {nacks}.")


def _receive_a_batch(lab: Lab) -> None:
    sender, receiver = lab.endpoints(2, caps=Flag.MSG, ordered=False, registers=True, options=HEADERLESS)
    messages, inboxes = sender.buffer(BATCH * SLOT_SIZE, fill="random"), receiver.buffer(BATCH * SLOT_SIZE)
    slots = [slice(start, start + SLOT_SIZE) for start in range(0, len(inboxes), SLOT_SIZE)]
    receives = []
    for slot in slots:
        is_last = slot is slots[-1]
        receives.append(receiver.recv(inboxes[slot], flags=Flag(0) if is_last else Flag.MORE))
        posts = [post for post in receiver.posts if 0 <= post.address - inboxes.address < len(inboxes)]
        batches = len({post.batch for post in posts})
        call = f"fi_recvmsg({'0' if is_last else 'FI_MORE'})"
        print(f"    {call:24}buffers with the card: {len(posts)}, posts: {batches}")
    for slot, received in zip(slots, receives, strict=True):
        lab.wait(received, sender.send(receiver, messages[slot]))
    _expect(inboxes == messages and (len(posts), batches) == (BATCH, 1) and not lab.packets)
    print(f"\n    {BATCH} messages went straight into them, on QP {posts[0].qp}, with no header and no copy.")


def _find_planted_bug() -> None:
    print("\n4. A program writes a record and then a flag, and trusts that they land in that order. A hunt finds out.")
    print(f"\n$ srdlab {shlex.join([*HUNT, '--', *PLANTED])}\n", flush=True)
    arguments = build_parser().parse(HUNT)
    arguments.command = PLANTED
    hunt = ProgramHunt(arguments)
    hunt.search()
    cases = hunt.cases()
    if hunt.cut_short > 128:
        raise KeyboardInterrupt
    if not cases:
        raise SrdlabError("the hunt did not find the planted bug")
    hunt.show(cases[0], None)
    words = hunt.replay(cases[0].shown.choices)[1:]
    replay = subprocess.run([sys.executable, "-P", "-m", "srdlab", *words], capture_output=True, text=True, check=False)
    if replay.returncode != 1 or not replay.stdout.startswith("FINDING"):
        raise SrdlabError(f"the finding did not replay\n{replay.stdout}{replay.stderr}")
    print(f"    The replay command fails in the same way:\n    {replay.stdout.splitlines()[0]}")


def main(arguments: Namespace) -> int:
    print("On a software EFA fabric, libfabric's own efa provider (node 0, unmodified) sends to srd (node 1).")
    with _step("1. 4 MiB into accelerator memory: the receiver's card reads it by P2P.", "accelerator") as lab:
        _send_to_accelerator(lab, p2p=True)
    with _step("2. With the fault no-p2p: srd sends READ_NACK, and efa falls back to long CTS.", "accelerator") as lab:
        _send_to_accelerator(lab, p2p=False)
    with _step("3. Zero-copy receives: FI_MORE gathers them into one post.", "tap") as lab:
        _receive_a_batch(lab)
    try:
        _find_planted_bug()
    except Unavailable as error:
        print(f"    This step is left out: {error}.")
    print(
        textwrap.dedent("""
        Try next (the command is .venv/bin/srdlab in a checkout):

            srdlab test read-nack --provider srd
            srdlab pair --fault chaos -- fi_rdm_tagged_pingpong -p efa -v -I 100
            srdlab pair --fault stall:node=1,after=10 --timeout 3 -- fi_rdm_pingpong -p efa""")
    )
    return 0
