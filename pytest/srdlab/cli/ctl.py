"""srdlab ctl."""

from argparse import Namespace

from srdlab import rundir
from srdlab.control import hang, stacks
from srdlab.control.fabric import Fabric
from srdlab.util import values
from srdlab.util.errors import UsageError, located, say

OPERANDS = {"add": "a fault, such as rnr:to=1,p=0.1", "remove": "the id that 'add' printed"}


def _print_status(fabric: Fabric) -> None:
    print(f"seed {fabric.seed}")
    for fault in fabric.faults():
        print(
            f"fault {fault.id}: {fault.spec}: matched {fault.matched}, fired {fault.fired}"
            + ("" if fault.active else ", removed")
        )
    for node in range(fabric.nodes):
        counters = fabric.counters(node)
        print(f"node {node}: {values.plural(counters['tx_pkts'], 'packet')} sent, {counters['rx_pkts']} received")
    for misuse in fabric.misuse():
        print(f"misuse: {misuse}")
    print(hang.diagnose(fabric).with_processes(stacks.survey(fabric, goes_on=True)))


def main(arguments: Namespace) -> int:
    action, operand = arguments.action, arguments.operand
    if action in OPERANDS and operand is None:
        raise UsageError(f"'{action}' needs {OPERANDS[action]}")
    if action not in OPERANDS and operand is not None:
        raise UsageError(f"'{action}' takes nothing after it")

    fabric = rundir.connect(arguments.name)
    if action == "add":
        print(fabric.add_fault(operand))
    elif action == "remove":
        with located("remove"):
            fabric.remove_fault(values.integer(operand, high=2**31 - 1))
    elif action == "release":
        kept = sum(qp.waiting.get(reason, 0) for qp in fabric.qps() for reason in ("held", "shuffled", "stalled"))
        fabric.release()
        say(f"released {values.plural(kept, 'request')}; the rules stay in force until they are removed")
    else:
        _print_status(fabric)
    return 0
