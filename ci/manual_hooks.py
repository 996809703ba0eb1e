"""MkDocs hooks. The manual is written to be read in a checkout, so the site takes in what it links to outside docs/."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
PAGES_IN_ROOT = {"index.md": ROOT / "README.md", "changelog.md": ROOT / "CHANGELOG.md"}
LINK = re.compile(r"(?<=]\()(?!https?:)[^)#\s]+")


def _place_on_site(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    names = [name for name, page in PAGES_IN_ROOT.items() if page == path]
    return names[0] if names else f"source/{str(path.relative_to(ROOT)).lstrip('.')}.md"


def _source_page(path: Path) -> str:
    text = "\n".join(sorted(os.listdir(path))) if path.is_dir() else path.read_text()
    return f"# `{path.relative_to(ROOT)}`\n\n````{path.suffix[1:]}\n{text}\n````\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = [*PAGES_IN_ROOT.values(), *DOCS.glob("*.md")]
    linked = {(page.parent / name).resolve() for page in pages for name in LINK.findall(page.read_text())}
    for name, page in PAGES_IN_ROOT.items():
        files.append(File.generated(config, name, abs_src_path=str(page)))
    for path in sorted(linked):
        if path.exists() and _place_on_site(path).startswith("source/"):
            files.append(File.generated(config, _place_on_site(path), content=_source_page(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri.startswith("source/"):
        return markdown
    folder = ROOT if page.file.src_uri in PAGES_IN_ROOT else DOCS
    return LINK.sub(lambda link: _place_on_site((folder / link[0]).resolve()), markdown)
