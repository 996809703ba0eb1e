"""Builds the C parts and the cffi bindings. Everything else is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build import build
from setuptools.command.build_py import build_py


def run(*words: str | Path) -> None:
    """pip's user has not asked for changes to the system. A failure has said why, and a traceback would bury that."""
    env = {**os.environ, "INSTALL_PACKAGES": "no", "PYTHON": sys.executable}
    if status := subprocess.run(words, env=env, check=False).returncode:
        sys.exit(status)


class BuildWithNativeParts(build_py):
    def run(self) -> None:
        run("ci/packages", "build")  # which names make too, if that is missing
        run("make", "--no-print-directory", "native", "WERROR=")
        super().run()


class BuildSelfContained(build):
    """An editable install runs only this command's parts, and so goes on using the checkout."""

    def run(self) -> None:
        package = Path(self.build_lib, "srdlab")
        # What an earlier build left may be out of date, or gone from the sources.
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        run("ci/bundle", package / "lib", *package.glob("*.so"))


setup(
    cmdclass={"build": BuildSelfContained, "build_py": BuildWithNativeParts},
    cffi_modules=[f"pytest/build_ffi.py:{module}" for module in ("control", "verbs", "fabric")],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
