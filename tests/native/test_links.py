"""The fabric link keeps the contract in link.h, on the system's libfabric and on the MPI wheel's."""

import sys
from pathlib import Path

import pytest

from tests.native.build import compile_objects, find_sources, gxx, require_header
from tests.native.fabric_shim import build_shim
from tests.support import run

SOURCES = find_sources("csrc/transport/fabric/*.cpp")
BUNDLED = sorted(Path(sys.prefix).glob("lib/*/libfabric.so.1"))
LIBRARIES = {"system": {}} | {path.parent.name: {"LD_LIBRARY_PATH": path.parent} for path in BUNDLED}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    require_header("rdma/fabric.h", "libfabric-dev")
    folder, names = (
        tmp_path_factory.mktemp("links"),
        ["link_check", "fabric_side_effects", "fabric_gpu_memory"],
    )
    objects = compile_objects(folder, [f"tests/native/{name}.cpp" for name in names] + SOURCES)
    for name, main in zip(names, objects, strict=False):
        gxx(main, *objects[len(names) :], "-ldl", "-o", folder / name)
    return folder


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    return build_shim(tmp_path_factory.mktemp("fabric_shim"))


@pytest.mark.parametrize("library", LIBRARIES)
def test_contract(programs, library):
    result = run([programs / "link_check", "fabric", "", "lo"], **LIBRARIES[library])
    assert result.returncode == 0, result.stdout + result.stderr
    description, *passed = result.stdout.splitlines()
    assert "provider tcp" in description and description.endswith(" on lo")
    assert (
        f"({LIBRARIES[library].get('LD_LIBRARY_PATH', '/')}" in description
        and "/libfabric.so.1)" in description
    )
    assert {"writes_and_reads", "waking", "wrong_key"} < set(passed)


@pytest.mark.parametrize("library", LIBRARIES)
def test_side_effects(programs, library):
    result = run([programs / "fabric_side_effects"], **LIBRARIES[library])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("provider", "interface", "advice"),
    [
        ("pigeon", "lo", "no provider 'pigeon' with reliable messages and RMA here; `fi_info"),
        ("tcp", "wire9", "no provider 'tcp' on the interface 'wire9'; set PYSHMEM_INTERFACE to one of: "),
    ],
)
def test_a_wrong_choice_is_explained(programs, provider, interface, advice):
    result = run([programs / "link_check", "fabric", provider, interface])
    assert result.returncode == 2 and advice in result.stderr


@pytest.mark.parametrize(
    ("provider", "settings", "obstacle"),
    [
        ("cxi", {}, None),
        ("verbs;ofi_rxm", {}, None),
        ("efa", {}, None),
        ("efa", {"SHIM_LACKS": "p2p"}, "the provider has no peer-to-peer access to a GPU"),
        ("cxi", {"SHIM_LACKS": "gdrcopy"}, "the provider cannot do without CUDA calls"),
        ("efa", {"SHIM_MINOR": 17}, "libfabric is older than 1.18"),
    ],
)
def test_gpu_memory_is_registered_unless_that_allows_cuda_calls(programs, shim, provider, settings, obstacle):
    command = [programs / "fabric_gpu_memory"]
    result = run(command, LD_LIBRARY_PATH=shim.parent, SHIM_PROVIDER=provider, **settings)
    assert result.returncode == 0, result.stderr
    description, outcome, _ = result.stdout.splitlines()
    assert outcome == ("staged" if obstacle else "registered")
    gpu_memory = f"GPU memory staged because {obstacle}" if obstacle else "GPUDirect RDMA on offer"
    assert f"({shim}), provider {provider} on nic0, {gpu_memory}" in description


def test_the_verbs_providers_claim_of_order_is_not_believed(programs, shim):
    """Adaptive routing does not keep that order."""
    result = run([programs / "fabric_gpu_memory"], LD_LIBRARY_PATH=shim.parent, SHIM_PROVIDER="verbs;ofi_rxm")
    assert result.stdout.splitlines()[-1:] == ["unordered"], result.stdout + result.stderr
