"""Plants faults, one at a time, in a scratch copy of the project, and checks that the tests catch each.

Run it with the Python of `make test`. It uses ccache if that is installed.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from faults import FAULTS, Fault, Tests

ROOT = Path(__file__).resolve().parent.parent
COMPILED = ("csrc/", "pyshmem/include/")


class Failure(NamedTuple):
    test: str
    output: str


def copy_build(source: Path, target: Path) -> None:
    """Copies the extension and its object files with their times, by which the next build goes."""
    for file in [*source.glob("build/objects/**/*.[od]"), *source.glob("pyshmem/*.so")]:
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(file, copy)


class Scratch:
    def __init__(self, folder: Path, build_command: str) -> None:
        self.folder, self.clean_build, self.build_command = (
            folder / "project",
            folder / "clean",
            build_command,
        )
        listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
        for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
            if (ROOT / name).is_file():
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(ROOT / name, self.folder / name)
        copy_build(ROOT, self.folder)
        self.build()
        copy_build(self.folder, self.clean_build)

    def run(self, *command: str, **variables: str) -> subprocess.CompletedProcess[str]:
        path = f"/usr/lib/ccache:{os.environ['PATH']}"
        env = os.environ | {"PATH": path, "PYTHONPATH": str(self.folder), "PYSHMEM_TEST_STRICT": "1"}
        return subprocess.run(
            command,
            cwd=self.folder,
            env=env | variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def build(self) -> None:
        """Code that does not compile counts as no catch."""
        if (built := self.run("sh", "-c", self.build_command)).returncode:
            sys.exit(f"The extension does not build:\n{built.stdout}")

    def first_failure(self, tests: Tests) -> Failure | None:
        settings = [word for word in tests if re.match(r"[A-Z_]+=", word)]
        variables = dict(word.split("=", 1) for word in settings)
        result = self.run(
            sys.executable, "-m", "pytest", "-qx", "--color=no", *tests[len(settings) :], **variables
        )
        failed = re.search(r"^FAILED (\S+)", result.stdout, re.MULTILINE)
        if result.returncode and not failed:
            sys.exit(f"The tests could not run:\n{result.stdout}")
        return Failure(failed[1], result.stdout) if failed else None

    def catcher(self, fault: Fault) -> Failure | None:
        file = self.folder / fault.file
        source, before = file.read_text(), file.stat()
        rebuilds = fault.file.startswith(COMPILED) and not fault.tests[-1].startswith("tests/native")
        file.write_text(source.replace(fault.right, fault.wrong))
        try:
            if rebuilds:
                self.build()
            return self.first_failure(fault.tests)
        finally:
            file.write_text(source)
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
            if rebuilds:
                copy_build(self.clean_build, self.folder)


def require_site(name: str, fault: Fault) -> None:
    file = ROOT / fault.file
    if (count := file.read_text().count(fault.right) if file.exists() else 0) != 1:
        sys.exit(f"{name}: {fault.file} has `{fault.right}` {count} times, not once. Update tools/faults.py.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the faults whose names start so; by default, all")
    parser.add_argument("--dry-run", action="store_true", help="only check that each fault's code is there")
    parser.add_argument("--verbose", action="store_true", help="show how each test fails")
    build = shlex.join([sys.executable, "setup.py", "build_ext", "--inplace", "--force"])
    parser.add_argument("--build", default=build, metavar="COMMAND", help="builds the extension in place")
    options = parser.parse_args()
    chosen = {name: fault for name, fault in FAULTS.items() if name.startswith(tuple(options.names) or "")}
    if not chosen:
        parser.error(f"the faults are {', '.join(FAULTS)}")
    for name, fault in chosen.items():
        require_site(name, fault)
    if options.dry_run:
        return print(f"All {len(chosen)} faults can be planted.")

    survivors = []
    with tempfile.TemporaryDirectory(prefix="pyshmem-faults-") as folder:
        scratch = Scratch(Path(folder), options.build)
        for tests in dict.fromkeys(fault.tests for fault in chosen.values()):
            if failure := scratch.first_failure(tests):
                sys.exit(f"{failure.output}{failure.test} fails with no fault planted.")
        for name, fault in chosen.items():
            catcher = scratch.catcher(fault)
            if catcher and options.verbose:
                print(catcher.output)
            print(f"{name:18} {f'caught by {catcher.test}' if catcher else 'SURVIVED'}", flush=True)
            survivors += [] if catcher else [name]
    if survivors:
        sys.exit(f"The tests missed {', '.join(survivors)}.")


if __name__ == "__main__":
    main()
