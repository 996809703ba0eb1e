"""Starting processes, ending them, and calling functions in them.

spawn, environment, pairing    commands under a reaper, their variables, and a server with its client
channel, link, link_server     calls and message channels to a worker or an agent
fork_client, fork_server       starting a worker quickly
in_worker                      functions that run in a worker
"""
