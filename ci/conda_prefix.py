"""Installs packages of conda-forge into a prefix, and their licences and recipes into its licenses/. See ci/conda."""

import argparse
import asyncio
import os
import shutil
from pathlib import Path

import rattler

# The oldest that the wheel runs on. Asking for it everywhere makes the choice of packages the same on each machine.
SYSTEM = {"__glibc": "2.28", "__linux": "4.18", "__unix": "0"}


async def install(prefix: Path, specs: list[str], compiled_in: Path | None) -> None:
    system = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in SYSTEM.items()
    ]
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=system)
    await rattler.install(records, prefix, alternative_target_prefix=compiled_in, show_progress=False)


def copy_licences(prefix: Path) -> None:
    for path in prefix.glob("conda-meta/*.json"):
        record = rattler.PrefixRecord.from_path(path)
        info, folder = Path(str(record.extracted_package_dir), "info"), prefix / "licenses" / record.name.normalized
        folder.mkdir(parents=True)
        for file in (*info.glob("licenses/**/*"), *info.glob("recipe/meta.yaml"), *info.glob("recipe/recipe.yaml")):
            if file.is_file():
                shutil.copy(file, folder)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--as", dest="compiled_in", type=Path)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("specs", nargs="+")
    options = parser.parse_args()
    prefix = options.prefix.resolve()
    # A prefix works only where it was installed.
    stamp, wanted = prefix / ".complete", "\n".join([str(prefix), *options.specs])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print("  CONDA   ", *options.specs, flush=True)
    shutil.rmtree(prefix, ignore_errors=True)
    asyncio.run(install(prefix, options.specs, options.compiled_in))
    copy_licences(prefix)
    stamp.write_text(wanted)


if __name__ == "__main__":
    main()
    # rattler's threads may still call into the interpreter, which would crash if it were shutting down.
    os._exit(0)
