"""srdlab on."""

import os
import signal
from argparse import Namespace

from srdlab.spec.config import check_node
from srdlab.targets.model import environment
from srdlab.util.errors import UsageError, say


def _run_joined(arguments: Namespace) -> int:
    """This process stays, because it holds the fabric open for the command. It passes signals on."""
    # Here, since a move within a run should not pay for the imports.
    from srdlab.cli import launch
    from srdlab.process.spawn import LocalProcess
    from srdlab.targets.model import joining
    from srdlab.targets.testbed import TICK_SECONDS

    with joining.join(arguments.name, arguments.node) as joined:
        watched = {each for each in launch.ENDING_SIGNALS if signal.getsignal(each) != signal.SIG_IGN}
        signal.pthread_sigmask(signal.SIG_BLOCK, watched)
        command = LocalProcess(
            arguments.command, joined.env, joined.keepalive_fd, inherit=launch.inherited_descriptors()
        )
        try:
            while command.wait(TICK_SECONDS) is None:
                if joining.has_hung_up(joined.connection):
                    say(f"the run '{arguments.name}' has ended, and with it this command")
                    break
                received = signal.sigtimedwait(watched, 0)
                if received and received.si_code != launch.SENT_BY_TERMINAL:  # which has reached the command too
                    command.send_signal(received.si_signo)
            if command.signal:
                say(f"the program was ended by signal {command.signal} ({signal.strsignal(command.signal)})")
        finally:
            command.close()
    assert command.status is not None
    return command.status


def main(arguments: Namespace) -> int:
    if arguments.name is not None:
        return _run_joined(arguments)
    if "SRDLAB_RUN" not in os.environ:
        raise UsageError(
            "'srdlab on' works only inside a run, as in: srdlab run -- srdlab on 1 -- hostname; "
            "from outside, give the run's --name"
        )
    node = check_node(arguments.node, int(os.environ["SRDLAB_NODES"]))
    env = environment.on_node(os.environ, node) | environment.staying_on(node, os.environ)
    # Python ignores these two signals, and the program would inherit that through exec.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execvpe(arguments.command[0], arguments.command, env)
    except OSError as error:
        say(f"cannot run {arguments.command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
