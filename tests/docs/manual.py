"""Reads the README and docs/. `pyshmem run -n 2 -m tests.docs.manual FOLDER` runs their samples."""

import ast
import contextlib
import io
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pyshmem
from tests.support import ROOT, has_gpu

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(
    r"^(?P<vulkan><!-- needs Vulkan -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.M | re.S
)


@dataclass(frozen=True)
class Sample:
    page: Path
    line: int
    code: str
    needs_vulkan: bool

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def strings(self):
        nodes = ast.walk(ast.parse(self.code))
        return [node.value for node in nodes if type(node) is ast.Constant and type(node.value) is str]

    @property
    def obstacle(self):
        """Why it cannot run here, if it cannot."""
        if self.needs_vulkan:
            return "runs only beside Vulkan"
        needs_gpu = "cuda" in self.strings or re.search("^import cupy", self.code, re.M)
        return "no GPU" if needs_gpu and not has_gpu() else None


def samples(page):
    text = page.read_text()
    return [
        Sample(page, text.count("\n", 0, block.start("code")) + 1, block["code"], bool(block["vulkan"]))
        for block in FENCED.finditer(text)
        if block["language"] == "python"
    ]


def programs(page):
    """The page's samples in groups. One that imports `shmem` starts a program, and others continue it."""
    groups = []
    for sample in samples(page):
        if not groups or re.search(r"\b(as|import) shmem\b", sample.code):
            groups.append([])
        groups[-1].append(sample)
    return groups


def source(samples):
    """Samples of one page as a module, with each line where the page has it, for the sake of messages."""
    code = ""
    for sample in samples:
        code += "\n" * (sample.line - 1 - code.count("\n")) + sample.code
    return code


def block(page, text):
    """The one block of any language on the page that holds `text`."""
    (code,) = (found["code"] for found in FENCED.finditer(page.read_text()) if text in found["code"])
    return code


def prose(page):
    return FENCED.sub("", page.read_text())


def main(folder):
    """Each program is a job of its own. What a sample prints goes to a file, once it has succeeded."""
    for program in (program for page in PAGES for program in programs(page)):
        names = {}
        for sample in program:
            if sample.obstacle is None:
                with contextlib.redirect_stdout(io.StringIO()) as printed:
                    exec(compile(source([sample]), sample.page, "exec"), names)
                (folder / f"{sample}.{pyshmem.my_pe()}").write_text(printed.getvalue())
        if names:
            pyshmem.finalize()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
