"""Compiles the core and its C++ tests with g++, apart from the extension."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

from tests.support import ROOT, missing, run

FLAGS = ["-std=c++20", "-Wall", "-Wextra", "-Werror", "-fno-strict-aliasing", "-pthread"]
INCLUDES = [f"-I{ROOT}", f"-I{ROOT / 'pyshmem/include'}"]


def attempt(*arguments):
    if not shutil.which("g++"):
        missing("g++ is not installed")
    return run(["g++", *FLAGS, *INCLUDES, *arguments])


def gxx(*arguments):
    result = attempt(*arguments)
    assert result.returncode == 0, result.stderr


def compile_objects(folder, sources, *flags):
    """An object file in `folder` for each source, which is named from the root of the project."""
    objects = [folder / f"{source.replace('/', '_')}.o" for source in sources]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda source, out: gxx(*flags, "-c", source, "-o", out), sources, objects))
    return objects
