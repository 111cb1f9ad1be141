"""No false all-clear and no refusal, on allocators that are linked in or cannot be walked."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.integration.test_automatic_scans import recorded
from tests.scanning import LINKED_JEMALLOC, scan
from tests.support import functions, leaktop, sites_through, wait_until

pytestmark = pytest.mark.usefixtures("root")

SCRIPT = """import time, own_parser
print("ready", flush=True)
while True:
    own_parser.parse("whole")
    own_parser.parse("")
    time.sleep(0.005)
"""
LEAKING_LINE = 5


@pytest.fixture
def until(attach, tmp_path):
    """Traces a process until a snapshot meets a condition, and gives the result."""

    def trace(child, condition, *options):
        tracer = attach(child.pid, "--fail-on-leak", "-o", tmp_path / "run", *options)
        wait_until(lambda: recorded(tmp_path / "run", condition), "the finding")
        return tracer.finish(status=3)

    return trace


def is_lost(run, with_stack=False):
    return any(each.verdict == "lost" and (each.frames or not with_stack) for each in run.findings)


def is_lost_with_stack(run):
    return is_lost(run, with_stack=True)


def test_a_scan_that_judged_little_says_so_first_and_does_not_pass(build, start):
    child = start(build("mem_shapes.c"))
    child.ask("blocks 10000")
    judged = scan(child.pid, "--fail-on-leak")["judged"]
    assert judged["share"] > 0.95 and judged["bytes"] == pytest.approx(10e6, rel=0.05)

    child.ask("private 30720")
    done = leaktop("scan", child.pid, "--fail-on-leak")
    assert (
        done.returncode == 1 and done.stdout.startswith("Only 24% ") and "Nothing is lost" not in done.stdout
    )
    document = scan(child.pid)
    assert document["blind_spot_codes"] == ["mostly-unjudged"]
    rest = document["judged"]["rest"][0]
    assert "anonymous" in rest["name"] and rest["bytes"] == pytest.approx(30 << 20, rel=0.01)


def test_a_check_does_not_pass_a_command_that_it_could_hardly_judge(build):
    done = leaktop("run", "--fail-on-leak", "--", build("mem_shapes.c"), input="private 30720\n")
    assert done.returncode == 1 and "of private memory could be checked" in " ".join(done.stderr.split())


@pytest.mark.parametrize("allocator", ["libtcmalloc_minimal.so.4", "libmimalloc.so.2", "musl"])
def test_traced_blocks_are_judged_where_the_heap_cannot_be_walked(build, start, until, allocator):
    if allocator == "musl":
        child = start(build("growth/plain_leak.c", compiler="musl-gcc"))
    else:
        child = start(build("growth/plain_leak.c"), env=os.environ | {"LD_PRELOAD": allocator})
    document = until(child, is_lost_with_stack)
    (lost,) = (each for each in document["findings"] if each["verdict"] == "lost")
    assert functions(lost)[0] == "leak_one" and lost["bytes_per_second"] == pytest.approx(1e5, rel=0.3)
    assert not any(site["reachability"] for site in sites_through(document, "keep_one"))
    assert "only-traced-judged" in document["blind_spot_codes"] and document["owners"] is None


def test_a_leak_by_new_on_a_linked_jemalloc_gets_its_own_stack(build, start, until):
    """The churn beside it has the same size, so the leak keeps taking addresses that the churn has had."""
    document = until(start(build("growth/leak_by_new.cpp", *LINKED_JEMALLOC)), is_lost_with_stack)
    (lost,) = document["findings"]
    assert "make_note" in functions(lost)[0] and lost["bytes_per_second"] == pytest.approx(1e5, rel=0.3)
    assert not sites_through(document, "churn")


def test_without_symbols_a_leak_has_its_rate_and_a_reason(build, start, until):
    document = until(start(build("growth/leak_by_new.cpp", *LINKED_JEMALLOC, "-static", "-s")), is_lost)
    (lost,) = document["findings"]
    assert not lost["frames"] and lost["bytes_per_second"] == pytest.approx(1e5, rel=0.3)
    assert any("no symbols to place probes by" in spot for spot in document["blind_spots"])


def test_without_scans_an_allocator_that_is_not_probed_is_no_all_clear(build, start, attach):
    flags = (*LINKED_JEMALLOC, "-Wl,--exclude-libs=ALL", "-s")
    tracer = attach(start(build("growth/leak_by_new.cpp", *flags)).pid, "--no-scan", "--fail-on-leak")
    assert "allocator-unwatched" in tracer.finish(status=1)["blind_spot_codes"]


def test_a_python_extension_with_its_own_jemalloc(build, start, until, tmp_path):
    archive = subprocess.check_output(["gcc", "-print-file-name=libjemalloc_pic.a"], text=True).strip()
    renames = [f"--redefine-sym={name}=own_{name}" for name in ("malloc", "free", "malloc_conf")]
    subprocess.run(["objcopy", *renames, archive, tmp_path / "own.a"], check=True)
    flags = "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-Wl,--exclude-libs=ALL"
    shutil.copy(
        build("own_jemalloc_extension.c", *flags, tmp_path / "own.a", "-lm"), tmp_path / "own_parser.so"
    )
    (tmp_path / "script.py").write_text(SCRIPT)
    room_for_its_tls = {"GLIBC_TUNABLES": "glibc.rtld.optional_static_tls=65536"}
    document = until(start(sys.executable, tmp_path / "script.py", env=room_for_its_tls), is_lost_with_stack)
    (site,) = sites_through(document, "parse")
    line = next(frame for frame in site["frames"] if frame["language"] == "python")
    assert (document["engine"], site["verdict"], line["line"]) == ("gate", "lost", LEAKING_LINE)
