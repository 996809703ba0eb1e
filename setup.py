"""Builds the C parts and the cffi bindings. Everything else is in pyproject.toml."""

import subprocess

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithNativeParts(build_py):
    def run(self) -> None:
        subprocess.run(["make", "--no-print-directory", "native"], check=True)
        super().run()


setup(
    cmdclass={"build_py": BuildWithNativeParts},
    cffi_modules=[f"pytest/build_ffi.py:{module}" for module in ("control", "verbs", "fabric")],
)
