"""Lets a test run Python on the model: a whole test, with the `inside` marker, or one function, with `child`."""

import functools
import inspect
import itertools
import os
import pickle
import sys

import cloudpickle
import pytest

from srdlab.util import installation
from ssh_hosts import hosts  # noqa: F401
from support import IN_CHILD, TESTS


def pytest_configure(config):
    # Many of these tests misuse the card on purpose, or look at its control path alone.
    config.addinivalue_line("filterwarnings", "ignore::srdlab.util.errors.LabWarning")


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("FI_")]:
        monkeypatch.delenv(name)
    # Ahead of any older fabtests or perftest that the machine has.
    monkeypatch.setenv("PATH", ":".join(map(str, installation.tool_folders())), prepend=":")


class Child:
    def __init__(self, folder, module):
        self._paths = (folder / f"child-{number}" for number in itertools.count())
        self._module = module

    def command(self, function, *arguments, **keywords):
        """A command that calls the function. It travels by value, with pytest's rewritten asserts."""
        path = next(self._paths)
        cloudpickle.register_pickle_by_value(self._module)
        path.write_bytes(cloudpickle.dumps(functools.partial(function, *arguments, **keywords)))
        return [sys.executable, "-c", IN_CHILD, str(TESTS), str(path)]

    def call(self, lab, function, *arguments, node=0):
        """Calls the function on a node, and returns its result."""
        path = str(next(self._paths))

        def keep_result():
            with open(path, "wb") as file:
                pickle.dump(function(*arguments), file)

        lab.run(self.command(keep_result), node)
        with open(path, "rb") as file:
            return pickle.load(file)


cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def child(tmp_path, request):
    return Child(tmp_path, request.module)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("inside"):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    lab, child = map(pyfuncitem._request.getfixturevalue, ("lab", "child"))
    lab.run(child.command(pyfuncitem.obj, **arguments))
    return True
