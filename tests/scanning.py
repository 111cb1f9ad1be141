"""Scans a child, as a user would or, where many scans are needed, from within the test."""

import json
import os

from tests.conftest import Lab
from tests.support import ROOT, leaktop, require
from tracer.heap import LiveMemory, scan_heap
from tracer.target.modules import Modules
from tracer.target.process import Process

EAGER = "-Wl,-z,now"  # lazy binding leaves registers on the stack
OLDEST = ROOT / "build/glibc/oldest"
LIBRARIES = {
    "oldest": OLDEST / "lib64",
    "lab": Lab.directory / "root/usr/lib/x86_64-linux-gnu",
    "newest": ROOT / "build/glibc/newest/usr/lib/x86_64-linux-gnu",
}
JEMALLOCS = {
    "5.2": ROOT / "build/jemalloc/5.2.1/lib/libjemalloc.so.2",
    "system": "libjemalloc.so.2",
    "5.3.1": ROOT / "build/jemalloc/5.3.1/lib/libjemalloc.so.2",
}
# jemalloc moves its cached pointers with memmove, and the programs cannot wipe the widest registers.
NARROW_COPIES = {"GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX2,-AVX_Fast_Unaligned_Load"}
LINKED_JEMALLOC = ("-l:libjemalloc_pic.a", "-lm")


def on_jemalloc(version="system", options=""):
    """The environment that preloads one of JEMALLOCS."""
    library = JEMALLOCS[version]
    require(version == "system" or library.exists(), f"{library}: run scripts/fetch-platforms")
    return os.environ | {"LD_PRELOAD": str(library), "MALLOC_CONF": options} | NARROW_COPIES


def for_any_glibc(build, source):
    require(OLDEST.exists(), "the oldest glibc: run scripts/fetch-platforms")
    kernel_headers = ["-idirafter/usr/include", "-idirafter/usr/include/x86_64-linux-gnu"]
    return build(source, EAGER, f"--sysroot={OLDEST}", f"-B{OLDEST}/usr/lib64", *kernel_headers, "-lrt")


def on_glibc(name, build, source):
    """The command that runs a test program on one of LIBRARIES."""
    directory = LIBRARIES[name]
    require(directory.exists(), f"{directory}: run scripts/setup")
    return [directory / "ld-linux-x86-64.so.2", "--library-path", directory, for_any_glibc(build, source)]


def scan(pid, *options):
    done = leaktop("scan", pid, "--format", "json", *options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def scans(pid, count=1, **options):
    with Process(pid) as process:
        modules = Modules(process).loaded
        for _ in range(count):
            with LiveMemory(process, modules) as memory:
                yield scan_heap(memory, **options)


def owner(document, *path):
    (found,) = (each for each in document["owners"] if each["path"] == list(path))
    return found


def check_owners_add_up(document):
    assert (
        sum(each["bytes"] for each in document["owners"]) == document["live_bytes"] - document["lost_bytes"]
    )
    assert (
        sum(each["blocks"] for each in document["owners"])
        == document["live_blocks"] - document["lost_blocks"]
    )
