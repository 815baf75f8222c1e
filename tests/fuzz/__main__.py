"""Fuzzes the WQE parser, the engine's checks and the network's message parser: `python -m tests.fuzz`."""

import argparse
import json
import os
import platform
import re
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
FUZZED = ["csrc/engine/parser.cpp", "csrc/engine/executor.cpp", "csrc/engine/loopback.cpp"]
FUZZED += ["csrc/engine/host_requests.cpp", "csrc/engine/index_list.cpp", "csrc/engine/scatter.cpp"]
FUZZED += ["csrc/transport/message.cpp", "csrc/transport/network_batch.cpp", "csrc/transport/network.cpp"]
LINKED = ["cuda/*.cpp", "failure/wait_context.cpp", "common/signature.cpp", "failure/health.cpp"]
LINKED += [
    "engine/copy_stream.cpp",
    "engine/copy_order.cpp",
    "engine/gpu_copier.cpp",
    "engine/slab.cpp",
    "transport/local_link.cpp",
]
CLANG = ["clang++", "-std=c++20", "-fno-strict-aliasing", "-pthread", "-I.", "-Ipyshmem/include"]
CACHE = ["env", "CCACHE_NOHASHDIR=1", "ccache"] if shutil.which("ccache") else []
SANITIZE = ["-O1", "-g1", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
COUNT = ["-fprofile-instr-generate", "-fcoverage-mapping"]
IS_MESSAGE, DCI, STAMPED, NETWORKED = 1, 2, 4, 8  # engine.cpp's Settings


def seeds():
    """libmlx5's WQEs, each alone and repeated to fill a ring, and a message of each kind."""
    vectors = json.loads((ROOT / "tests/data/mlx5_golden.json").read_text())["wqe"]
    for vector in vectors:
        wqe, flags = bytes.fromhex(vector["wqe_hex"]), DCI * (vector["transport"] == "DCI")
        depth_and_index = struct.pack(">BH", 1, vector["start_index"] % 65536)
        yield bytes([flags]) + depth_and_index + wqe
        for route in (0, NETWORKED):
            yield bytes([flags | STAMPED | route]) + depth_and_index + wqe * (16 * 64 // len(wqe))
    # libmlx5 wrote no masked atomic, so these are its fetch-add with another opcode and modifier.
    add = bytes.fromhex(next(vector["wqe_hex"] for vector in vectors if vector["name"] == "fetch_add"))
    for opcode, width, operands in [(0x14, 4, 1), (0x14, 8, 2), (0x15, 4, 1), (0x15, 8, 1)]:
        control = bytes([8 + (width == 8), 0, 0, opcode, 0, 0, 0, 3 + operands]) + add[8:16]
        wqe = control + add[16:32] + add[32:48] * operands + struct.pack(">I", width) + add[52:64]
        yield bytes([STAMPED, 1, 0, 0]) + wqe
    # Nor does it know the engine's own opcodes.
    engine_only = [(0, opcode, struct.pack(">4I", 4, 3, 8, 40), 44) for opcode in (0xE0, 0xE1)]
    engine_only += [
        (op << 4 | word, 0xE2, add[32:48], 4 << word // 3) for op in range(9) for word in range(6)
    ]
    for opmod, opcode, fields, length in engine_only:
        wqe = (
            bytes([opmod, 0, 0, opcode, 0, 0, 0, 4])
            + add[8:32]
            + fields
            + struct.pack(">I", length)
            + add[52:64]
        )
        for route in (0, NETWORKED):
            yield bytes([STAMPED | route, 1, 0, 0]) + wqe
    write = bytes.fromhex(next(vector["wqe_hex"] for vector in vectors if vector["name"] == "inline_8"))
    yield bytes([STAMPED | NETWORKED, 1, 0, 0]) + 2 * (write[:3] + b"\xe3" + write[4:])
    address, key = (int(vectors[0]["ops"][0][name], 16) for name in ("raddr", "rkey"))
    strides, maximum = struct.pack("4I", 2, 3, 4, 20), struct.pack("4B4x4Q", 0, 1, 8, 5, 7, 0, 0, 0)
    entries = [(1, 0, b"12345678"), (2, 0, b""), (3, 0, struct.pack("5Q", 1, 7, 0, 0, 0)), (3, 0, maximum)]
    for kind, strided, payload in [*entries, (1, 1, strides + b"12345678"), (2, 1, strides)]:
        entry = struct.pack("QIIBxB5x", address, key, 8, kind, strided)
        yield bytes([IS_MESSAGE, 0, 0, 0]) + 2 * (entry + payload)
    # Lists of each kind of access, in a message and in a WQE. Kinds 2 and 3 are atomics.
    codes = [
        0,
        1 << 16,
        *(kind << 16 | op << 8 | word for kind in (2, 3) for op in range(1, 9) for word in range(6)),
    ]
    for code in codes:
        operands = b"12345678" * (0 if not code else 2 if code >> 8 & 255 == 2 else 1)
        records = b"".join(struct.pack("I", offset) + operands for offset in (56, 8))
        entry = struct.pack("QIIB7x4I", address, key, len(records), 4, 64, 8, code, 0)
        yield bytes([IS_MESSAGE, 0, 0, 0]) + 2 * (entry + records)
        segments = struct.pack(">4I2IQ", 64, 8, code, 0, len(records), 0x100, 0)
        yield bytes([STAMPED, 1, 0, 0, 0, 0, 0, 0xE4, 0, 0, 0, 4]) + add[8:32] + segments


def build(folder, counted):
    linked = [str(path.relative_to(ROOT)) for pattern in LINKED for path in (ROOT / "csrc").glob(pattern)]
    instrumented = SANITIZE + COUNT * counted
    flags = dict.fromkeys(["tests/fuzz/engine.cpp", *FUZZED], instrumented)
    flags |= dict.fromkeys(linked, ("-fsanitize=address",))

    def compile_one(source):
        out = folder / f"{source.replace('/', '_')}.o"
        subprocess.run([*CACHE, *CLANG, *flags[source], "-c", source, "-o", out], cwd=ROOT, check=True)
        return out

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, flags))
    subprocess.run([*CLANG, *instrumented, *objects, "-ldl", "-o", folder / "engine"], check=True)
    return folder / "engine"


def report_coverage(program, counts):
    merged = counts.with_suffix(".profdata")
    subprocess.run(["llvm-profdata", "merge", counts, "-o", merged], check=True)
    sources = [*FUZZED, "csrc/memory/regions.h", "csrc/engine/backend.h", "csrc/engine/update.h"]
    subprocess.run(
        ["llvm-cov", "report", program, f"-instr-profile={merged}", *sources], cwd=ROOT, check=True
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--coverage", action="store_true", help="report the lines reached; needs llvm-cov")
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "build/fuzz", help="keeps the corpus and crashes"
    )
    options = parser.parse_args()

    folder = options.folder.resolve()
    corpus, counts = folder / "corpus", folder / "engine.profraw"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    program = build(folder, options.coverage)
    # Older sanitizers fail at random under the address-space randomisation of newer kernels.
    fixed = ["setarch", platform.machine(), "-R"]
    fixed *= subprocess.run([*fixed, "true"], stderr=subprocess.DEVNULL).returncode == 0
    limits = [f"-max_total_time={max(options.seconds, 1)}", "-max_len=4100", "-timeout=20"]
    command = [
        *fixed,
        program,
        corpus,
        *limits,
        "-use_value_profile=1",
        "-print_final_stats=1",
        "-print_funcs=0",
        "-verbosity=0",
    ]
    env = os.environ | {"LLVM_PROFILE_FILE": str(counts)}
    result = subprocess.run(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True)
    print(re.sub(r"(?s)###### Recommended.*dictionary. ######\n", "", result.stderr), end="", flush=True)
    if result.returncode:
        raise SystemExit(f"The fuzzer failed. To repeat an input, in {folder}: ./engine FILE")
    if options.coverage:
        report_coverage(program, counts)


main()
