"""The troubleshooting page quotes real messages, and leaves out no exception."""

import re

import pyshmem as shmem
from tests.support import ROOT

PAGE = (ROOT / "docs/troubleshooting.md").read_text()


def test_each_quotation_is_in_the_source():
    files = [path for folder in ("csrc", "pyshmem") for path in (ROOT / folder).rglob("*")]
    source = "".join(path.read_text() for path in files if path.suffix in (".py", ".cpp", ".h"))
    source = re.sub(r'"\s*\n\s*f?"', "", source)  # joins literals that a line break has split
    quoted = []
    for heading, _, *rows in (table.splitlines() for table in re.findall(r"(?:^\|.*\n)+", PAGE, re.M)):
        if " Message " in (columns := heading.split("|")):
            quoted += [
                q for row in rows for q in re.findall("`(.+?)`", row.split("|")[columns.index(" Message ")])
            ]
    assert len(quoted) > 40
    assert [text for text in quoted if text not in source] == []


def test_each_exception_has_a_row():
    assert [
        name for name in shmem.__all__ if re.fullmatch(r"\w+Error", name) and f"| `{name}` |" not in PAGE
    ] == []
