"""A profile can be named by its instance type."""

import pytest

from srdlab.spec import profile
from srdlab.util.errors import UsageError
from support import reported


@pytest.mark.parametrize(
    ("name", "instance_type"), [("c5n", "c5n.18xlarge"), ("p5", "P5.48XLARGE"), ("p6", "p6-b300.48xlarge")]
)
def test_as_a_device_and_as_a_base(tmp_path, name, instance_type):
    assert profile.load(instance_type) == profile.load(name)
    (tmp_path / "own.toml").write_text(f'base = "{instance_type}"')
    assert profile.load(tmp_path / "own.toml").values == profile.load(name).values


def test_in_a_run(tmp_path):
    _, report = reported(tmp_path, "run", "--device", "p5.48xlarge,c5n.18xlarge", "--", "true")
    assert [node["device"] for node in report["nodes"]] == ["p5", "c5n"]


def test_an_unknown_type_is_no_missing_file():
    with pytest.raises(UsageError, match=r"unknown instance type 'p5e.48xlarge'; did you mean 'p5en.48xlarge'"):
        profile.load("p5e.48xlarge")
