"""MkDocs hooks that add the pages which docs/ lacks, and point links to files outside docs/ at them."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
OUTSIDE = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
# Each module with an API page, and the page of the manual that explains it.
MODULES = {
    "pyshmem": "reference.md",
    "pyshmem.torch": "pytorch.md",
    "pyshmem.ops": "ops.md",
    "pyshmem.moe": "moe.md",
    "pyshmem.triton": "kernels.md#triton",
    "pyshmem.numba": "kernels.md#numba-on-the-cpu",
    "pyshmem.qp": "reference.md#queue-pairs",
    "pyshmem.external": "vulkan.md",
    "pyshmem.compat.shmem": "migrating.md#from-shmem4py",
}
# Code is matched too, so that what looks like a link within it is passed over.
LINK = re.compile(r"```.*?```|`[^`]*`|\]\((?!\w+:)(?P<path>[^)#]+)(?P<anchor>#[^)]*)?\)", re.S)
LANGUAGES = {".sbatch": "sh", ".h": "cpp", ".cuh": "cuda", ".cu": "cuda"}


def place_in_site(file: Path) -> str:
    if file.is_relative_to(DOCS):
        return file.relative_to(DOCS).as_posix()
    return OUTSIDE.get(file, f"source/{file.relative_to(ROOT)}.md")


def target(link: re.Match[str], page: Path) -> Path:
    return (page.parent / link["path"]).resolve()


def listing(file: Path) -> str:
    language = LANGUAGES.get(file.suffix, file.suffix.removeprefix("."))
    return f"# `{file.relative_to(ROOT)}`\n\n````{language}\n{file.read_text()}````\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    texts = {place: file.read_text() for file, place in OUTSIDE.items()}
    for module, guide in MODULES.items():
        pointer = f"These are the module's docstrings. [The manual](../{guide}) explains how to use it."
        texts[f"api/{module}.md"] = f"# {module}\n\n{pointer}\n\n::: {module}\n"
    for page in [*OUTSIDE, *DOCS.rglob("*.md")]:
        for file in (target(link, page) for link in LINK.finditer(page.read_text()) if link["path"]):
            if file.is_file() and not file.is_relative_to(DOCS) and file not in OUTSIDE:
                texts[place_in_site(file)] = listing(file)
    for place, text in texts.items():
        files.append(File.generated(config, place, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    place = page.file.src_uri
    if place.startswith("source/"):
        return markdown
    origin = next((file for file, name in OUTSIDE.items() if name == place), DOCS / place)

    def moved(link: re.Match[str]) -> str:
        if not link["path"]:
            return link[0]
        path = os.path.relpath(place_in_site(target(link, origin)), Path(place).parent)
        return f"]({path}{link['anchor'] or ''})"

    return LINK.sub(moved, markdown)
