"""Build an sdist, and from it manylinux wheels with every transport compiled in.

The compiler, the Pythons and the transports' headers come from conda-forge, so this needs only micromamba.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
GLIBC = "2.28"  # Many clusters run RHEL 8.
SUBDIR = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[platform.machine()]
# A libfabric serves programs that were compiled against older headers.
TOOLCHAIN = [f"gxx_impl_{SUBDIR}=14", f"sysroot_{SUBDIR}={GLIBC}", "rdma-core", "libfabric=1.22"]
TOOLS = ["build", "auditwheel", "patchelf"]
LINK_FLAGS = [
    "-shared",
    "-s",
    "-static-libstdc++",  # RHEL 8's predates C++20.
    "-Wl,--exclude-libs,ALL",  # Ours stays hidden, so that it never meets PyTorch's.
    "-specs=builtin.specs",  # conda-forge's own make the core look for libraries in the build's folder.
]


def run(*command: str | Path, **variables: str) -> None:
    if subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode != 0:
        sys.exit(f"make: this failed: {' '.join(map(str, command))}")


def environment(version: str) -> Path:
    prefix = ROOT / f"build/manylinux/python{version}"
    stamp, packages = prefix / "pyshmem-packages", [f"python={version}", "pip", *TOOLCHAIN]
    if not stamp.exists() or stamp.read_text().split() != packages + TOOLS:
        shutil.rmtree(prefix, ignore_errors=True)
        run(
            "micromamba", "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge", *packages
        )
        run(prefix / "bin/python", "-m", "pip", "install", "--quiet", *TOOLS)
        stamp.write_text("\n".join(packages + TOOLS))
    return prefix


def build(prefix: Path, folder: Path) -> None:
    python, compiler = prefix / "bin/python", f"{prefix}/bin/{platform.machine()}-conda-linux-gnu-g++"
    flags = {
        "CC": compiler,
        "CXX": compiler,
        "CXXFLAGS": f"-DNDEBUG -isystem {prefix}/include",
        "LDCXXSHARED": f"{compiler} {' '.join(LINK_FLAGS)}",
    }
    with tempfile.TemporaryDirectory() as scratch:
        run(python, "-m", "build", "--quiet", "--outdir", scratch, **flags)
        (sdist,), (wheel,) = (Path(scratch).glob(pattern) for pattern in ("*.tar.gz", "*.whl"))
        policy = f"manylinux_{GLIBC.replace('.', '_')}_{platform.machine()}"
        repair = "repair", "--plat", policy, "--only-plat", "--wheel-dir", str(folder)
        run(python, "-m", "auditwheel", *repair, wheel, PATH=f"{prefix}/bin:{os.environ['PATH']}")
        shutil.copy(sdist, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pythons", nargs="*", default=PYTHONS, help=f"versions (default: {' '.join(PYTHONS)})"
    )
    options = parser.parse_args()
    if not shutil.which("micromamba"):
        sys.exit("make: building wheels needs micromamba, which fetches the compiler from conda-forge.")
    for version in options.pythons:
        print(f"Building for Python {version}", flush=True)
        build(environment(version), ROOT / "dist")


if __name__ == "__main__":
    main()
