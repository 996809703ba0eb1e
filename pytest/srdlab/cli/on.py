"""srdlab on."""

import os
import signal
from argparse import Namespace

from srdlab.spec.config import check_node
from srdlab.targets.model import environment
from srdlab.util.errors import UsageError, say


def main(arguments: Namespace) -> int:
    if "SRDLAB_RUN" not in os.environ:
        raise UsageError("'srdlab on' works only inside a run, as in: srdlab run -- srdlab on 1 -- hostname")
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
