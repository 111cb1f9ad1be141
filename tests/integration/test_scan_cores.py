"""`leaktop scan CORE`."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from tests.scanning import EAGER, scan
from tests.support import Child, leaktop, require, require_tool
from tracer.heap import scan_heap
from tracer.heap.memory.core import CoreMemory
from tracer.heap.memory.core_file import NotACore

pytestmark = pytest.mark.usefixtures("root")

ROUNDS = int(os.environ.get("LEAKTOP_FUZZ_ROUNDS", 60))
NOBODY = 65534


def gcore(pid, directory):
    require_tool("gcore")
    subprocess.run(["gcore", "-o", directory / "core", str(pid)], check=True, capture_output=True)
    return directory / f"core.{pid}"


@pytest.fixture(scope="module")
def dumped(build):
    """A program, what a scan of it said, and its core. Anyone may read the files."""
    with tempfile.TemporaryDirectory() as name:
        (directory := Path(name)).chmod(0o755)
        program = Path(shutil.copy(build("scan_holders.cpp", EAGER, "-rdynamic"), directory))
        child = Child([program, "--password=hunter2"])
        try:
            assert child.line() == "ready"
            live, core = scan(child.pid), gcore(child.pid, directory)
        finally:
            child.end()
        core.chmod(0o644)
        yield program, live, core


def test_a_core_gives_the_same_as_the_live_process(dumped):
    _, live, core = dumped
    document = scan(core)
    assert (document["owners"], document["census"]) == (live["owners"], live["census"])
    assert (document["lost_bytes"], document["blind_spots"]) == (0, [])
    assert document["target"]["pid"] == live["target"]["pid"] and "hunter2" not in json.dumps(document)


def test_a_core_needs_no_root(dumped):
    _, live, core = dumped
    # The interpreter may lie where no other user can reach it, so root is given up once all is loaded.
    script = f"""if True:
        import json, os, sys
        from tracer.heap import scan_heap
        from tracer.heap.memory.core import CoreMemory
        with CoreMemory({str(core)!r}) as memory:
            scan_heap(memory)
        os.setuid({NOBODY})
        with CoreMemory({str(core)!r}) as memory:
            print(json.dumps(scan_heap(memory, name_owners=False).live_bytes))
    """
    assert int(subprocess.check_output([sys.executable, "-c", script])) == live["live_bytes"]


def test_the_kernels_core_has_the_losses_as_probable(build, start, tmp_path):
    require(
        Path("/proc/sys/kernel/core_pattern").read_text().strip() == "core", "cores in the working directory"
    )
    child = start(build("scan_objects.cpp", EAGER), cwd=tmp_path)
    live = scan(child.pid)
    resource.prlimit(child.pid, resource.RLIMIT_CORE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    child.send_signal(signal.SIGABRT)
    child.wait()
    document = scan(next(tmp_path.glob("core*")))
    assert document["census"] == live["census"]
    # The kernel kept the only pointer to one block, for epoll.
    assert document["lost_blocks"] == live["lost_blocks"] + 1
    assert document["probable_bytes"] == document["lost_bytes"] and document["blind_spot_codes"] == [
        "core-lacks-roots"
    ]


def test_a_program_that_has_moved_is_found_by_its_build_id(build, start, tmp_path):
    (directory := tmp_path / "bin").mkdir()
    child = start(shutil.copy(build("scan_holders.cpp", EAGER, "-rdynamic"), directory / "daemon"))
    core = gcore(child.pid, tmp_path)
    directory.rename(elsewhere := tmp_path / "elsewhere")
    directory.mkdir()
    shutil.copy("/bin/true", directory / "daemon")
    without = scan(core)
    assert without["blind_spot_codes"] == ["core-module-missing"] and without["lost_bytes"] == 0
    assert scan(core, "--debug-dir", elsewhere)["owners"][0]["path"] == ["job_queue"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda core: core[: len(core) // 2], "is cut off"),
        (lambda core: core[:100], "is cut off"),
        (lambda core: core[:10], "is cut off"),
        (lambda core: b"", "is empty"),
        (lambda core: b"\x28\xb5\x2f\xfd" + core, "zstd -d"),
        (lambda core: core[:18] + b"\xb7\0" + core[20:], "not built for x86-64"),
        (lambda core: Path("/bin/true").read_bytes(), "a program or a library"),
        (lambda core: b"Dear admin,\n" * 9, "not a core file"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(dumped, tmp_path, change, cause):
    (path := tmp_path / "dump").write_bytes(change(dumped[2].read_bytes()))
    done = leaktop("scan", path)
    assert done.returncode == 1 and cause in done.stderr


def test_a_core_is_never_written_over(dumped):
    core = dumped[2]
    size = core.stat().st_size
    assert leaktop("scan", core, "-o", core, "--force").returncode != 0 and core.stat().st_size == size


def test_random_damage_gives_a_message_or_a_blind_spot(build, start, tmp_path):
    core = gcore(start(build("scan_graph.c", EAGER), 1, 300).pid, tmp_path)
    with CoreMemory(str(core)) as memory:
        contents = [
            (each.offset, each.end - each.start)
            for each in memory.source().segments
            if each.end - each.start < 1 << 20
        ]
    size, chance, outcomes = core.stat().st_size, random.Random(1), Counter()
    with core.open("r+b", buffering=0) as file:
        for _ in range(ROUNDS):
            # gcore puts the headers first, and the notes last.
            start_at, length = chance.choice([(0, 2000), (size - 30000, 30000), chance.choice(contents)])
            places = [
                (start_at + chance.randrange(length)) // 8 * 8 for _ in range(chance.choice([1, 5, 200]))
            ]
            sound = {at: os.pread(file.fileno(), 8, at) for at in places if at + 8 <= size}
            for at in sound:
                word = chance.choice(
                    [0, 1, 4096, 2**47, 2**63, 2**64 - 1, chance.getrandbits(chance.randrange(1, 64))]
                )
                os.pwrite(file.fileno(), word.to_bytes(8, "little"), at)
            try:
                with CoreMemory(str(core)) as memory:
                    result = scan_heap(memory)
                assert result.checked or result.blind_spots
                outcomes["checked" if result.checked else "blind"] += 1
            except NotACore:
                outcomes["refused"] += 1
            for at, word in sound.items():
                os.pwrite(file.fileno(), word, at)
    assert outcomes["refused"] and outcomes["checked"]
