"""Kernels of Triton and numba.cuda compile and link for a GPU. No GPU is needed."""

import importlib
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import pyshmem as shmem
from pyshmem._base import file_cache, jit
from pyshmem._cuda import link
from tests.support import ROOT, whole
from tests.support.ahead_of_time import compile_numba, compile_triton, handle, numba_ctx
from tests.support.nvrtc import load_nvrtc

F16, F32, I32, U64 = (np.zeros(16, dtype) for dtype in ("f2", "f4", "i4", "u8"))


def test_an_entry_point_is_compiled_once_and_again_after_any_change(tmp_path, monkeypatch):
    load_nvrtc()
    compiled, compile_entry = [], link._compile
    monkeypatch.setattr(file_cache, "_cache_folder", lambda: tmp_path)
    monkeypatch.setattr(link, "_code", link._code.__wrapped__)
    monkeypatch.setattr(link, "_compile", lambda *args: compiled.append(args) or compile_entry(*args))

    def code(route="direct"):
        return link.Entry(link.Variant.of(handle(route)), "fence<Block>", 0).code("ptx")

    assert code() == code() and b"membar" in code() and b"complete_rings" not in code() and len(compiled) == 1
    assert b"complete_rings" in code("mixed")
    monkeypatch.setattr(link, "_compile", lambda *args: compiled.append(args) or b"")
    monkeypatch.setenv("PYSHMEM_CHECK", "1")
    code()
    monkeypatch.setattr(jit, "headers_digest", lambda: "0" * 64)
    code()
    assert len(compiled) == len(list(tmp_path.iterdir())) == 4


@whole
class TestTriton:
    @pytest.fixture
    def kernels(self):
        pytest.importorskip("triton")
        return importlib.import_module("tests.jobs.kernels.triton_kernels")

    def test_on_direct_accesses_are_vectorised_and_there_are_no_rings(self, kernels):
        ptx = compile_triton(kernels.copy_tile, "direct", F16, F16, 80, 1, 64, 64).asm["ptx"]
        assert "st.global.v4" in ptx and "ld.volatile.global.v4" in ptx and "queue_" not in ptx

    def test_where_some_peers_are_mapped_a_store_may_go_either_way(self, kernels):
        ptx = compile_triton(kernels.ring, "mixed", F32, U64, F32, 512, 1024).asm["ptx"]
        assert "st.global.v4" in ptx and "queue_copy" in ptx
        # Static shared memory would move Triton's own off its alignment.
        assert not re.search(r"^\s*\.shared", ptx, re.M)

    @pytest.mark.parametrize(("route", "tritons"), [("direct", True), ("mixed", False)])
    def test_atomics_are_tritons_only_if_the_whole_job_is_direct(self, route, tritons, kernels):
        compiled = compile_triton(kernels.take_tickets, route, I32, I32, I32, 4)
        assert ("add, relaxed, sys" in compiled.asm["ttir"]) == tritons
        assert ("queue_atomic" in compiled.asm["ptx"]) != tritons

    def test_the_source_may_be_constant_and_of_float8(self, kernels):
        array = np.zeros(16, ml_dtypes.float8_e5m2)
        assert "ld.volatile" in compile_triton(kernels.copy_some, "direct", array, array, 0).asm["ptx"]

    def test_a_small_block_is_loaded_by_one_thread_for_each_element(self, kernels):
        for block in 1, 4:
            compiled = compile_triton(kernels.poll_by_loads, "direct", I32, I32, 1, block, num_warps=8)
            loads = re.findall(r"tt.load .*isVolatile.* tensor<(\d+)x(\d+)x", compiled.asm["ttgir"])
            assert loads == [(str(256 // block), str(block))]

    def test_no_load_is_started_ahead_of_a_wait(self, kernels):
        def pipelined(wait):
            arguments = F16, F16, F32, U64, 9, wait
            return (
                "async_copy"
                in compile_triton(kernels.multiply_as_they_arrive, "direct", *arguments).asm["ttgir"]
            )

        assert pipelined(False) and not pipelined(True)

    @pytest.mark.parametrize("name", ["copy_tile", "store_one"])
    def test_only_a_store_too_large_to_be_inline_may_be_a_tile(self, name, kernels):
        arguments = (F16, F16, 80, 1, 8, 8) if name == "copy_tile" else (F16, 1)
        compiled = compile_triton(getattr(kernels, name), "queued", *arguments)
        ptx = compiled.asm["ptx"]
        assert ("transfer_tile" in compiled.asm["ttir"]) == (name == "copy_tile")
        assert "queue_wqe" in ptx and "queue_copy" not in ptx and "queue_consistency" not in ptx

    def test_a_descriptors_accesses_are_ordered_with_the_calls(self, kernels):
        ptx = compile_triton(kernels.relay_by_descriptors, "direct", I32, I32, U64, I32, 0, 9, 32).asm["ptx"]
        store, load = r"cp.async.bulk.tensor.2d.global", r"cp.async.bulk.tensor.2d.shared"
        steps = store, "cp.async.bulk.wait_group 0", "ld.acquire", "fence.proxy.async.global", load
        assert re.search(".*".join(steps), ptx, re.S)

    def test_autotune_is_refused_for_a_kernel_that_waits(self, kernels):
        import triton

        def tuned(kernel):
            configs = [triton.Config({}, num_warps=warps) for warps in (1, 2)]
            inner = triton.heuristics({})(kernel)
            return triton.autotune(configs, [], do_bench=lambda launch, quantiles: launch() or [1])(inner)

        compile_triton(kernels.wait, "direct", U64, U64, num_warps=1, num_stages=3)  # It is cached now.
        with pytest.raises(triton.CompilationError, match="cannot tune a kernel that calls wait_until"):
            compile_triton(tuned(kernels.wait), "direct", U64, U64)
        assert "st.global" in compile_triton(tuned(kernels.store_one), "direct", U64, 0).asm["ptx"]

    def test_tritons_own_decorator_is_refused(self, kernels):
        import triton

        with pytest.raises(triton.CompilationError, match=r"needs pyshmem\.triton\.jit"):
            compile_triton(triton.jit(kernels.store_one.fn), "direct", F32, 0, num_warps=16)

    def test_warp_specialization_is_refused(self, kernels):
        with pytest.raises(ValueError, match="warp specialization"):
            compile_triton(kernels.specialized, "direct", F16, F16, F16, 4096)

    def test_a_change_of_settings_compiles_the_kernel_again(self, kernels, monkeypatch):
        assert "audit" not in compile_triton(kernels.wait, "direct", U64, U64).asm["ptx"]
        monkeypatch.setenv("PYSHMEM_CHECK", "1")
        assert "audit" in compile_triton(kernels.wait, "direct", U64, U64).asm["ptx"]

    @pytest.mark.parametrize(
        ("name", "arguments", "options", "message"),
        [
            ("wait", (F16, U64), {}, "it takes 32- and 64-bit integers and floats, not fp16"),
            ("ring", (F32, I32, F32, 1, 16), {}, "a signal has dtype uint64 or int64, not int32"),
            ("store_one", (F32, 0.5), {}, "pe must be an integer"),
            ("store_one", (F32, 0), {"num_ctas": 2}, "num_ctas=1"),
        ],
    )
    def test_misuse_is_explained(self, name, arguments, options, message, kernels):
        with pytest.raises(Exception, match=message):
            compile_triton(getattr(kernels, name), "direct", *arguments, **options)


@whole
class TestNumba:
    @pytest.fixture
    def kernels(self):
        pytest.importorskip("numba_cuda")
        return importlib.import_module("tests.jobs.kernels.cuda_kernels")

    def test_kernels_link(self, kernels):
        assert b"queue_copy" in compile_numba(kernels.put, "queued", I32, I32, 0)
        assert b"queue_" not in compile_numba(kernels.elements, "direct", *[np.zeros(1, complex)] * 3, U64)

    def test_a_change_of_settings_changes_the_contexts_type(self, kernels, monkeypatch):
        types = [kernels.put.typeof_pyval(numba_ctx(route)) for route in ("direct", "direct", "queued")]
        monkeypatch.setenv("PYSHMEM_CHECK", "1")
        types.append(kernels.put.typeof_pyval(numba_ctx("direct")))
        assert types[0] is types[1] and len(set(map(str, types))) == len(set(types)) == 3

    @pytest.mark.parametrize(
        ("source", "message"),
        [(F32, "the source has dtype float32 and the target int32"), (I32[::2], "contiguous")],
    )
    def test_misuse_is_explained(self, source, message, kernels):
        with pytest.raises(Exception, match=message):
            compile_numba(kernels.put, "direct", I32, source, 0)

    @pytest.mark.parametrize("value", [1.5, 2**32])
    def test_a_wait_does_not_narrow_its_value(self, value, kernels):
        kernel = kernels.cuda.jit(lambda ctx, word: (ctx.test(word, ">=", value), None)[1])
        with pytest.raises(Exception, match="int32 cannot be compared"):
            compile_numba(kernel, "direct", I32)

    def test_one_element_may_come_from_any_slice(self, kernels):
        kernel = kernels.cuda.jit(lambda ctx, table: ctx.atomic_inc(table[1:2, 3], 0))
        assert b"queue_atomic" in compile_numba(kernel, "queued", I32.reshape(4, 4))

    def test_a_loop_that_only_waits_is_refused_and_a_bounded_one_reads_anew(self, kernels):
        with pytest.raises(Exception, match=r"use ctx\.wait_until"):
            compile_numba(kernels.poll_for_ever, "direct", I32)
        ptx, _ = kernels.cuda.compile_ptx(kernels.poll.py_func, "void(int64[::1], int64[::1])", cc=(9, 0))
        assert re.search(r"(\$L\w+):[^$]*fence.acq_rel.sys.*ld.global.*bra\s+\1;", ptx, re.S)

    def test_a_loop_that_updates_its_own_element_has_no_fence(self, kernels):
        def compress(parents):
            i = kernels.cuda.grid(1)
            while parents[i] != parents[parents[i]]:
                parents[i] = parents[parents[i]]

        assert "fence.acq_rel" not in kernels.cuda.compile_ptx(compress, "void(int64[::1])", cc=(9, 0))[0]

    def test_a_host_call_in_a_kernel_is_explained(self, kernels):
        with pytest.raises(Exception, match="put runs on the CPU; a kernel calls the methods of"):
            compile_numba(kernels.cuda.jit(lambda ctx, a: shmem.put(a, a, 0)), "direct", I32)

    def test_njit_has_the_c_interfaces_functions_in_its_order(self, kernels):
        from pyshmem.numba._host_api import FUNCTIONS

        header = Path(ROOT, "pyshmem/include/pyshmem/host.h").read_text()
        assert tuple(re.findall(r"^  int \(\*(\w+)\)", header, re.M)) == FUNCTIONS
