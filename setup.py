"""Builds the C parts and the cffi bindings. Everything else is in pyproject.toml."""

import shutil
import subprocess
from pathlib import Path

from setuptools import setup
from setuptools.command.build import build
from setuptools.command.build_py import build_py


class BuildWithNativeParts(build_py):
    def run(self) -> None:
        subprocess.run(["make", "--no-print-directory", "native"], check=True)
        super().run()


class BuildSelfContained(build):
    """An editable install runs only this command's parts, and so goes on using the checkout."""

    def run(self) -> None:
        package = Path(self.build_lib, "srdlab")
        # What an earlier build left may be out of date, or gone from the sources.
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        subprocess.run(["ci/bundle", package / "lib", *package.glob("*.so")], check=True)


setup(
    cmdclass={"build": BuildSelfContained, "build_py": BuildWithNativeParts},
    cffi_modules=[f"pytest/build_ffi.py:{module}" for module in ("control", "verbs", "fabric")],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
