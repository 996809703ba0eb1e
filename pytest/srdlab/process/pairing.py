"""Turning one command, or two, into a server and a client that find each other."""

import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from srdlab.util.errors import SrdlabError, UsageError

SEPARATOR = ":::"
LOOPBACK = "127.0.0.1"
# Below the ephemeral range, where an outgoing connection could take the port before the server binds it.
PORTS = range(10000, 32000)

# The programs of fabtests, from 1.17 on, that have a server and a client; each name starts with fi_.
FABTESTS = """
    av_xfer bw cm_data cq_data dgram dgram_pingpong dgram_waitset flood inject_test mcast mr_abort
    msg msg_bw msg_epoll msg_inject msg_pingpong msg_sockets multi_ep multi_mr multi_recv poll
    rdm rdm_atomic rdm_bw rdm_bw_mt rdm_cntr_pingpong rdm_deferred_wq rdm_multi_client rdm_multi_domain rdm_pingpong
    rdm_rma_event rdm_rma_trigger rdm_shared_av rdm_stress rdm_tagged_bw rdm_tagged_peek rdm_tagged_pingpong
    recv_cancel rma_bw rma_pingpong rma_tx_completion scalable_ep shared_ctx stream_msg ubertest unexpected_msg
    unmap_mem efa_exhaust_mr_reg_rdm_pingpong efa_gda efa_hw_cntr efa_implicit_av_test efa_multi_ep_stress
    efa_rdm_remote_exit_early efa_rma_bw efa_rnr_queue_resend efa_rnr_read_cq_error efa_runt_read_no_handshake
"""
VERBS_TOOLS = r"ib_(send|read|write|atomic)_(bw|lat)|ibv_(rc|uc|ud|srq|xsrq)_pingpong"


@dataclass(frozen=True)
class Tool:
    """A family of programs, and the arguments that give the port to their server and client."""

    names: str  # a regular expression
    server_port: tuple[str, ...]
    client_port: tuple[str, ...]
    own_port_option: str  # a regular expression for an argument by which the user has chosen a port


TOOLS = (
    Tool(r"srdlab-transfer", ("-l", "{server}", "{port}"), ("{port}",), r"(?!)"),
    Tool(r"fi_pingpong", ("-B", "{port}"), ("-P", "{port}"), r"-[BP].*"),
    Tool(f"fi_({'|'.join(FABTESTS.split())})", ("-E={port}",), ("-E={port}",), r"-[Eb]=?\d+"),
    Tool(VERBS_TOOLS, ("-p", "{port}"), ("-p", "{port}"), r"-p\d*|--port(=.*)?"),
)


@dataclass(frozen=True)
class Pairing:
    server: list[str]
    client: list[str]
    port: int | None  # None if the server chooses its own port


def free_port(address: str = LOOPBACK) -> int:
    for _ in range(100):
        port = PORTS[int.from_bytes(os.urandom(4)) % len(PORTS)]
        with socket.socket() as probe:
            try:
                probe.bind((address, port))
            except OSError:
                continue
        return port
    raise SrdlabError("cannot find a free TCP port")


def split_pair(command: list[str]) -> tuple[list[str], list[str] | None]:
    if SEPARATOR not in command:
        return command, None
    server, client = command[: command.index(SEPARATOR)], command[command.index(SEPARATOR) + 1 :]
    if not server or not client or SEPARATOR in client:
        raise UsageError(f"{SEPARATOR} goes once, between the server's command and the client's")
    return server, client


def has_placeholders(command: Sequence[str]) -> bool:
    """A word with spaces is likely a script, whose braces are its own."""
    words = [word for word in command if len(word.split()) == 1]
    return _mentions(words, "{port}") or _mentions(words, "{server}")


def _mentions(command: Sequence[str], placeholder: str) -> bool:
    return any(placeholder in word for word in command)


def _complete(command: Sequence[str], is_client: bool, address: str) -> list[str]:
    """Adds any missing port and address to a known tool's arguments. The tool may follow env, taskset or gdb."""
    words = list(command)
    found = [
        (at, tool)
        for at, word in enumerate(words)
        for tool in TOOLS
        if re.fullmatch(tool.names, os.path.basename(word))
    ]
    if not found:
        return words
    start, tool = found[0]
    arguments = words[start + 1 :]
    if not _mentions(words, "{port}") and not any(re.fullmatch(tool.own_port_option, word) for word in arguments):
        if "-E={port}" in tool.server_port and {"-E", "-b"} & set(arguments):
            arguments = [f"{word}={{port}}" if word in ("-E", "-b") else word for word in arguments]
        else:
            arguments = [*(tool.client_port if is_client else tool.server_port), *arguments]
    if is_client and not _mentions(words, "{server}") and not {address, "localhost"} & set(arguments[-1:]):
        arguments.append("{server}")
    return words[: start + 1] + arguments


def plan(server: Sequence[str], client: Sequence[str] | None, address: str, port: int) -> Pairing:
    if client is None:
        server, client = [word for word in server if word != "{server}"], server
    server, client = _complete(server, False, address), _complete(client, True, address)

    def filled(command: Sequence[str]) -> list[str]:
        return [word.replace("{port}", str(port)).replace("{server}", address) for word in command]

    return Pairing(filled(server), filled(client), port if _mentions(server, "{port}") else None)
