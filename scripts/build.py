#!/usr/bin/env python3
"""Compiles bpf/ and native/ into tracer/_built, with warnings as errors.

Usage: build.py [NAME...]
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OUTPUT = ROOT / "tracer" / "_built"
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
HOST = ["-target", "x86_64-linux-gnu.2.28", "-O2", "-s", "-D_GNU_SOURCE"]
LIBRARY = [*HOST, "-shared", "-fPIC"]
# As distributions build C++, but with line information. -fno-builtin keeps the needless allocations.
DEMO = [
    *("-target", "x86_64-linux-gnu.2.28", "-O2", "-g", "-fdebug-compilation-dir=.", "-fomit-frame-pointer"),
    *("-fasynchronous-unwind-tables", "-fno-exceptions", "-fno-sized-deallocation", "-fno-builtin", "-fPIC"),
]

# What each part is built from, and how.
PARTS: dict[str, tuple[list[str], list[str]]] = {
    # Linux 5.10 rejects the atomics of later BPF versions.
    "recorder.bpf.o": (["bpf/recorder.bpf.c"], ["-target", "bpfel-freestanding", "-mcpu=v2", "-O2", "-g", "-c"]),
    "gate.so": (
        ["native/gate/*.c"],
        [
            *("-target", "x86_64-linux-none", "-O2", "-shared", "-fPIC", "-nostdlib", "-ffreestanding"),
            *("-fno-stack-protector", "-fomit-frame-pointer", "-fasynchronous-unwind-tables"),
            *("-fcf-protection=branch", "-Wl,-z,max-page-size=4096", "-s"),
        ],
    ),
    "leaktop-ptrace": (["native/ptrace/*.c", "native/ptrace/*.S"], HOST),
    "leaktop-guard": (["native/guard/*.c"], HOST),
    "libcfi.so": (["native/cfi/*.c"], LIBRARY),
    "libheap.so": (["native/heap/*.c"], LIBRARY),
    "link-only.so": (["native/demo/libstdc++.c"], [*LIBRARY, "-Wl,-soname,libstdc++.so.6"]),
    "libdemo_utils.so": (
        ["native/demo/query.cpp"],
        [*DEMO, "-shared", "-Wl,-soname,libdemo_utils.so", "tracer/_built/link-only.so"],
    ),
    "leaktop-demo": (
        ["native/demo/daemon.cpp"],
        [*DEMO, "-pie", "-Wl,-rpath,$ORIGIN", "tracer/_built/libdemo_utils.so", "tracer/_built/link-only.so"],
    ),
}


def compile_part(name: str) -> None:
    patterns, flags = PARTS[name]
    sources = [str(path.relative_to(ROOT)) for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    OUTPUT.mkdir(exist_ok=True)
    partial = OUTPUT / f"partial-{name}"
    command = [sys.executable, "-m", "ziglang", "cc", *WARNINGS, *flags, "-Ibpf", *sources, "-o", str(partial)]
    subprocess.run(command, cwd=ROOT, check=True)
    os.replace(partial, OUTPUT / name)


if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        compile_part(part)
