"""The manual's pages as `make manual` shows them, with their generated parts."""

import pkgutil
import re
import runpy

from support import ROOT


def page(name):
    text = runpy.run_path(ROOT / "ci/manual_tables.py")["on_page_markdown"]((ROOT / "docs" / name).read_text())
    return re.sub(r"(?m)^::: (\S+)", lambda found: pkgutil.resolve_name(found[1]).__doc__ or "", text)
