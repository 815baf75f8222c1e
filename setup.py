"""Builds the compiled core. It needs g++ alone: CUDA is loaded at run time, and MPI is mpi4py's affair."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import nanobind
import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NANOBIND = Path(nanobind.source_dir()).parent
RUNTIME = str(NANOBIND / "src" / "nb_combined.cpp")
THEIR_HEADERS = [NANOBIND / "include", NANOBIND / "ext" / "robin_map" / "include", numpy.get_include()]
FLAGS = ["-std=c++20", "-O2", "-g0", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-plt", "-pthread"]
WARNINGS = ["-Wall", "-Wextra", *(["-Werror"] if os.environ.get("PYSHMEM_WERROR") else [])]


def files(folder: str, pattern: str) -> list[str]:
    return sorted(str(path) for path in Path(folder).rglob(pattern))


class ParallelBuild(build_ext):
    """Compiles a file on each core, and nanobind's run time without our warnings."""

    def build_extension(self, ext: Extension) -> None:
        compile_serially = self.compiler.compile

        def compile_one(source: str, options: dict[str, Any]) -> str:
            flags = options["extra_postargs"] + (["-w"] if source == RUNTIME else WARNINGS)
            return compile_serially([source], **{**options, "extra_postargs": flags})[0]

        def compile_all(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                return list(pool.map(lambda source: compile_one(source, options), [RUNTIME, *sources]))

        self.compiler.compile = compile_all
        super().build_extension(ext)


setup(
    ext_modules=[
        Extension(
            "pyshmem._core",
            sources=files("csrc", "*.cpp"),
            depends=files("csrc", "*.h") + files("pyshmem/include", "*.h"),
            include_dirs=["pyshmem/include"],
            define_macros=[("NB_COMPACT_ASSERTIONS", None)],
            extra_compile_args=FLAGS + [f"-isystem{folder}" for folder in THEIR_HEADERS],
            extra_link_args=["-pthread"],
            libraries=["dl"],
            language="c++",
        )
    ],
    cmdclass={"build_ext": ParallelBuild},
)
