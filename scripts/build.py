#!/usr/bin/env python3
"""Compiles bpf/ and native/ into tracer/_built, with warnings as errors."""

from __future__ import annotations

import argparse
import compileall
import os
import subprocess
import sys
from pathlib import Path

from building import charts, libbpf

ROOT = Path(__file__).resolve().parent.parent
OUTPUT = ROOT / "tracer" / "_built"
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
HOST = ["-target", "x86_64-linux-gnu.2.28", "-O2", "-s", "-D_GNU_SOURCE"]
BPF = [
    *("-target", "bpfel-freestanding", "-O2", "-g", "-c"),
    "-mcpu=v2",  # Linux 5.10 rejects the atomics of later versions
    # So that only loops jump backwards. The JIT of older kernels can fail on such a jump; see bpf/kernel.h.
    *("-mllvm", "-disable-block-placement", "-mllvm", "-disable-branch-fold"),
]
IN_THE_TARGET = [
    *("-target", "x86_64-linux-none", "-O2", "-shared", "-fPIC", "-nostdlib", "-ffreestanding"),
    *("-fno-stack-protector", "-fomit-frame-pointer", "-fasynchronous-unwind-tables"),
    *("-fcf-protection=branch", "-Wl,-z,max-page-size=4096", "-s"),
]
LIBRARY = [*HOST, "-shared", "-fPIC"]
# The scan counts bits and compares pages, which processors since 2013 do much faster. So it is built twice.
SCAN_SOURCES = ["native/heap/*.c", "native/heap/allocators/*.c"]
SCAN = [*LIBRARY, "-fvisibility=hidden", "-flto"]
# As distributions build C++, but with line information. -fno-builtin keeps the needless allocations.
DEMO = [
    *("-target", "x86_64-linux-gnu.2.28", "-O2", "-g", "-fdebug-compilation-dir=.", "-fomit-frame-pointer"),
    *("-fasynchronous-unwind-tables", "-fno-exceptions", "-fno-sized-deallocation", "-fno-builtin", "-fPIC"),
    "-Wl,--build-id",
]

# What each part is built from, and how. A flag that starts with {built}/ names an earlier part.
PARTS: dict[str, tuple[list[str], list[str]]] = {
    "recorder.bpf.o": (["bpf/recorder.bpf.c"], BPF),
    "hold.bpf.o": (["bpf/hold.bpf.c"], BPF),
    "check.bpf.o": (["bpf/check.bpf.c"], BPF),
    "threads.bpf.o": (["bpf/threads.bpf.c"], BPF),
    "gate.so": (["native/gate/*.c"], IN_THE_TARGET),
    "tap.so": (["native/tap/*.c"], [*IN_THE_TARGET, "-mgeneral-regs-only"]),
    "leaktop-ptrace": (["native/ptrace/*.c", "native/ptrace/*.S", "native/common/*.c"], HOST),
    "leaktop-guard": (["native/guard/*.c", "native/common/*.c"], HOST),
    "leaktop-demangle": (["native/sandbox/*.c"], HOST),
    "libconfine.so": (["native/sandbox/confine.c"], LIBRARY),
    "libcfi.so": (["native/cfi/*.c"], LIBRARY),
    "libheap.so": (SCAN_SOURCES, [*SCAN, "-mcpu=x86_64_v3"]),
    "libheap-baseline.so": (SCAN_SOURCES, SCAN),
    "link-only.so": (["native/demo/libstdc++.c"], [*LIBRARY, "-Wl,-soname,libstdc++.so.6"]),
    "libdemo_utils.so": (
        ["native/demo/query.cpp"],
        [*DEMO, "-shared", "-Wl,-soname,libdemo_utils.so", "{built}/link-only.so"],
    ),
    "leaktop-demo": (
        ["native/demo/daemon.cpp"],
        [*DEMO, "-pie", "-Wl,-rpath,$ORIGIN", "{built}/libdemo_utils.so", "{built}/link-only.so"],
    ),
}


def compile_part(name: str, output: Path) -> None:
    patterns, flags = PARTS[name]
    sources = [str(path.relative_to(ROOT)) for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    flags = [flag.replace("{built}", str(output)) for flag in flags]
    partial = output / f"partial-{name}"
    command = [
        sys.executable,
        "-m",
        "ziglang",
        "cc",
        *WARNINGS,
        *flags,
        "-Ibpf",
        *sources,
        "-o",
        str(partial),
    ]
    if subprocess.run(command, cwd=ROOT).returncode:
        raise SystemExit(f"{name} did not compile.")
    os.replace(partial, output / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--into", type=Path, default=OUTPUT, metavar="DIRECTORY")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(PARTS)} and libbpf.so")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*PARTS, "libbpf.so"}:
        parser.error(f"there is no part {min(unknown)}")
    output = arguments.into.resolve()
    output.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or PARTS:
        if name in PARTS:
            compile_part(name, output)
    if not arguments.names:
        charts.provide(output)
    if not arguments.names and output == OUTPUT:
        # As pip does for an installed copy. Where Python may not write bytecode, each start would compile.
        compileall.compile_dir(OUTPUT.parent, quiet=1)
    # It takes longer than all the rest, and no edit here changes it.
    if "libbpf.so" in arguments.names or not (arguments.names or (output / "libbpf.so").exists()):
        libbpf.provide(output)


if __name__ == "__main__":
    main()
