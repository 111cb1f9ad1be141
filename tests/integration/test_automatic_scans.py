"""A run scans by itself, unless that is forbidden."""

import ctypes.util
import os

import pytest

from tests.support import Tracer, leaktop, require, wait_until
from tracer.errors import LeaktopError
from tracer.store.recording import open_recording


def recorded(path, condition):
    try:
        return condition(open_recording(path).latest())
    except LeaktopError:  # it has no sample yet
        return False


def test_a_plain_run_compares_scans_and_one_without_them_has_none(root, build, start, attach, tmp_path):
    plain, forbidden = (start(build("mem_shapes.c")) for _ in range(2))
    without = attach(forbidden.pid, "--no-scan")
    tracer = attach(plain.pid, "-o", tmp_path / "run")
    wait_until(lambda: recorded(tmp_path / "run", lambda run: run.heap and run.heap.scans > 1), "two scans")
    document, unscanned = tracer.finish(), without.finish()
    assert document["owners"] and document["growth"]["heap_bytes_per_second"] == 0
    assert (unscanned["owners"], unscanned["scanned_at_seconds"]) == (None, None)


@pytest.mark.parametrize("options, is_scanned", [((), True), (("--no-scan",), False)])
def test_no_scan_forbids_the_last_scan_of_run_too(root, children, options, is_scanned):
    children.append(tracer := Tracer("run", "--format", "json", *options, "--", "sort", "/dev/null"))
    assert (tracer.result()["scanned_at_seconds"] is not None) == is_scanned


def test_a_check_for_leaks_cannot_do_without_scans(root):
    done = leaktop("run", "--no-scan", "--fail-on-leak", "--", "true")
    assert done.returncode == 2 and "--no-scan" in done.stderr


def test_an_automatic_scan_that_fails_says_so_and_fails_no_check(root, build, start, attach, tmp_path):
    require(library := ctypes.util.find_library("mimalloc"), "mimalloc")
    target = start(build("mem_shapes.c"), env={**os.environ, "LD_PRELOAD": library})
    tracer = attach(target.pid, "--fail-on-leak", "-o", tmp_path / "run")
    wait_until(lambda: recorded(tmp_path / "run", lambda run: run.blind_spots), "the blind spot")
    assert any("mimalloc" in spot for spot in tracer.finish(status=0)["blind_spots"])
