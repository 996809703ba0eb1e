"""Nodes of one profile share a sysfs tree, and each still sees its own."""

import json
import os
import sys
from contextlib import closing

from srdlab.control.fabric import Fabric
from srdlab.spec.config import Config
from srdlab.targets.model import folder
from support import srdlab

# Every file, link and folder that the run has made for this node, reached by relative names.
SURVEY = """
import json, os, sys
found = {}
for top in sys.argv[1:]:
    for path, folders, files, fd in os.fwalk(top):
        for name in folders + files:
            status = os.stat(name, dir_fd=fd, follow_symlinks=False)
            if status.st_mode >> 12 == 0o12:
                content = os.readlink(name, dir_fd=fd)
            elif status.st_mode >> 12 == 0o10:
                with open(os.open(name, os.O_RDONLY, dir_fd=fd), "rb") as file:
                    content = file.read().hex()
            else:
                content = None
            found[os.path.relpath(f"{path}/{name}", top)] = content
print(json.dumps(found))
"""
ALONE = """
import os, sys
from pathlib import Path
from srdlab import rundir
from srdlab.spec import profile
from srdlab.targets.model import sysfs
node, fabric = int(os.environ["SRDLAB_NODE"]), rundir.connect()
sysfs.build({Path(sys.argv[1]): [fabric.card(node, nic) for nic in range(2)]}, profile.load("p4d"), False, None)
"""


def on_node_3(script, *words):
    """Node 3 shares the tree of node 1."""
    options = "--nodes", 4, "--nics", 2, "--device", "p5,p4d"
    done = srdlab("run", *options, "--", "env", "SRDLAB_NODE=3", "sh", "-ec", script, *words)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_node_sees_what_a_tree_of_its_own_would_hold(tmp_path):
    script = '"$0" -c "$1" "$3"; for top in "$SRDLAB_RUN/node3" "$3"; do "$0" -c "$2" "$top/sys/." "$top/dev/."; done'
    shared, alone = map(json.loads, on_node_3(script, sys.executable, ALONE, SURVEY, tmp_path / "alone"))
    assert shared == alone
    assert sum(name.endswith("gids/0") for name in shared) == 2


def test_every_way_to_a_file_leads_to_the_nodes_own(tmp_path):
    script = """
        cd /sys/class/infiniband; card=$(ls | tail -1); gid=$PWD/$card/ports/1/gids/0
        cat "$gid"; sed -n p "$gid"; cp "$gid" "$0"; cat "$0"; cat "$(realpath "$gid")"; cd "${gid%/0}"; cat 0
        "$1" -c "import ctypes, sys; f = ctypes.CDLL(None).realpath; f.restype = ctypes.c_char_p; print(f(sys.argv[1].encode(), None).decode())" "$gid"
    """  # noqa: E501
    *gids, resolved = on_node_3(script, tmp_path / "copy", sys.executable)
    assert gids == [gids[0]] * 5
    assert gids[0].endswith(":0007")  # the run's eighth card
    assert resolved.startswith("/sys/devices/pci0efa:")


def test_a_further_node_adds_few_files():
    def count(nodes):
        config = Config.of({"instance": "p5en", "nodes": nodes})
        with closing(Fabric.create(config)) as fabric, folder.temporary(fabric, config) as run:
            return sum(len(folders) + len(files) for _, folders, files in os.walk(run.path))

    first = count(1)
    assert count(9) - first < 8 * 40 < first
