"""A corrupt heap gives a blind spot, never a crash or a hang."""

import json
import os
import subprocess
import sys

import pytest

from tests.scanning import on_jemalloc, scan
from tests.support import PATIENCE, ROOT
from tracer.heap import LiveMemory
from tracer.heap.allocators.glibc_state import find_malloc
from tracer.target.modules import Modules
from tracer.target.process import Process

pytestmark = pytest.mark.usefixtures("root")

ROUNDS = int(os.environ.get("LEAKTOP_FUZZ_ROUNDS", 70))


@pytest.mark.parametrize("victim", ["header", "heap"])
def test_an_overflow_is_a_blind_spot(build, start, victim):
    child = start(build("scan_graph.c"), 1, 500)
    with Process(child.pid) as process, LiveMemory(process, Modules(process).loaded) as memory:
        run = next(find_malloc(memory).other_runs())
        process.write(run.start if victim == "header" else run.base, b"A" * 16)
    document = scan(child.pid)
    assert document["lost_bytes"] is None and "corrupt" in document["blind_spots"][0]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    library = tmp_path_factory.mktemp("sanitized") / "libheap.so"
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    sources = sorted((ROOT / "native/heap").rglob("*.c"))
    subprocess.run(["gcc", "-g", "-shared", "-fPIC", *sanitizers, *sources, "-o", library], check=True)
    return library


@pytest.mark.xdist_group("sanitized heap")
@pytest.mark.parametrize("allocator", ["glibc", "jemalloc"])
def test_random_damage_under_sanitizers(build, start, library, allocator):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    child = start(build("scan_graph.c"), 2, 900, env=on_jemalloc() if allocator == "jemalloc" else None)
    done = subprocess.run(
        [sys.executable, "-m", "tests.heap_fuzz", str(child.pid), library, str(ROUNDS), str(ROUNDS)],
        cwd=ROOT,
        env=os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"},
        capture_output=True,
        text=True,
        timeout=PATIENCE + ROUNDS,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    outcomes = json.loads(done.stdout)
    assert outcomes["blind"] > ROUNDS / 10 and outcomes["checked"] > ROUNDS / 10
