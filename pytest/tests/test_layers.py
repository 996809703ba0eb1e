"""The checks of `make lint` that keep code in its layers fail on each kind of upward use."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

CLEAN = {
    "layers.toml": 'prefix = "x_"\nlayers = ["low", ["left", "right"]]\n',
    "low/low.h": "int x_low(void);\n",
    "low/low.c": "int x_low(void) { return 0; }\n",
    "left/left.h": "struct left { int field; };\n",
    "left/left.c": '#include "low/low.h"\nint x_left(void) { return x_low(); }\n',
}


def check_c(folder, files):
    for name, text in files.items():
        source, built = Path("part", name), folder / "build/part" / Path(name).with_suffix(".o")
        for path in (folder / source, built):
            path.parent.mkdir(parents=True, exist_ok=True)
        (folder / source).write_text(text)
        if source.suffix == ".c":
            subprocess.run(["cc", "-Ipart", "-c", source, "-o", built], cwd=folder, check=True, timeout=60)
    command = [sys.executable, ROOT / "ci/layers.py", "part"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def test_c_that_keeps_to_its_layers_passes(tmp_path):
    assert check_c(tmp_path, CLEAN).returncode == 0


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("low/a.c", '#include "left/left.h"\n', "uses a declaration of part/left/left.h, and left is not below low"),
        ("low/a.c", '#include "../left/left.h"\n', "uses a declaration of part/left/left.h"),
        ("low/a.c", "int x_left(void); int x_a(void) { return x_left(); }\n", "uses x_left of part/left/left.c"),
        ("low/a.h", "struct left;\n", "uses struct left of part/left/left.h"),
        ("right/a.c", '#include "left/left.h"\n', "left is not below right"),
        ("low/a.c", "int plain;\n", "the symbol plain does not start with x_"),
        ("new/a.h", "\n", "part/new: is in no layer"),
    ],
    ids=["include", "relative-include", "own-prototype", "forward-declaration", "sibling", "prefix", "unlisted"],
)
def test_c_that_breaks_a_rule_fails(tmp_path, name, text, message):
    done = check_c(tmp_path, CLEAN | {name: text})
    assert done.returncode == 1
    assert message in done.stdout


@pytest.mark.parametrize(
    ("module", "imported"),
    [("util/values.py", "srdlab.spec.faults"), ("lab/needs.py", "srdlab.targets.model.run")],
    ids=["upward", "one-target"],
)
def test_python_that_breaks_a_rule_fails(tmp_path, module, imported):
    shutil.copytree(ROOT / "pytest/srdlab", tmp_path / "srdlab", ignore=shutil.ignore_patterns("lib", "*.so", "*.pyc"))
    with (tmp_path / "srdlab" / module).open("a") as file:
        file.write(f"def later():\n    import {imported}\n")
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache", "--config", ROOT / "pyproject.toml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert f"-> {imported}" in done.stdout


def test_architecture_names_files_and_functions_that_exist():
    rows = re.findall(r"^\|.*", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    checked = 0
    for row in rows:
        paths = [ROOT / name for name in re.findall(r"`((?:prov|sim|pytest)/[\w/.]+)`", row)]
        assert all(path.exists() for path in paths), row
        for name in re.findall(r"`(\w+\.(?:c|h|py))`", row):
            assert (paths[0] / name).exists(), row
        for function in re.findall(r"`(\w+\()\)`", row):
            assert function in paths[0].read_text(), row
            checked += 1
    assert checked > 10
