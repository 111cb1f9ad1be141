"""Descriptors and mappings are named with their stack and count, and churn is not."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.support import Tracer, functions, sites_through, total, wait_for_upkeep, wait_until

PAGE = 4096
AMPLE = ("--budget", "100000")  # so that every call is recorded, however slow the machine
# For each leak_NAME of the program: the function that it calls, how many it leaks, and on what.
DESCRIPTORS = {
    "open": ("open", 1, "/dev/zero"),
    "openat": ("openat", 1, "/"),
    "socket": ("socket", 1, "UDP socket"),
    "socketpair": ("socketpair", 2, "UNIX socket"),
    "pipe": ("pipe", 2, "pipe"),
    "accept": ("accept", 1, "TCP connection from 127.0.0.1 to port"),
    **{name: (name, 1, "listening TCP socket") for name in ("dup", "dup2", "dup3", "fcntl")},
    **{name: (name, 3, "listening TCP socket") for name in ("recvmsg", "recvmmsg")},
    "eventfd": ("eventfd", 1, "eventfd"),
    "epoll_create1": ("epoll_create1", 1, "eventpoll"),
    "timerfd_create": ("timerfd_create", 1, "timerfd"),
    "signalfd": ("signalfd", 1, "signalfd"),
    "inotify_init1": ("inotify_init1", 1, "inotify"),
    "memfd_create": ("memfd_create", 1, "/memfd:leaked"),
    "pidfd_open": ("pidfd_open", 1, "pidfd"),
    "clone": ("clone", 1, "pidfd"),
}
MAPPINGS = {"mmap": ("mmap", 5), "mremap": ("mremap", 9), "fixed": ("mmap", 3), "partly": ("mmap", 6)}


def _is_watching(tracer):
    """Whether a helper of this leaktop holds the tracepoint."""
    for children in Path(f"/proc/{tracer.pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in children.read_text().split():
                if b"sys_exit" in Path(f"/proc/{child}/cmdline").read_bytes():
                    links = [os.readlink(link) for link in Path(f"/proc/{child}/fd").iterdir()]
                    if any("bpf_link" in link or "bpf-raw" in link for link in links):
                        return child
    return None


def _provoke(target, tracer):
    """Grow until the tracepoint is there, and long enough for it to linger."""
    began = time.monotonic()

    def grown():
        target.ask("grow 1")
        wait_for_upkeep(tracer, 1)
        return _is_watching(tracer) and time.monotonic() > began + 2

    wait_until(grown, "the tracepoint")


def _only(result, function):
    [site] = [site for site in result["sites"] if function in functions(site) and site["kind"] != "heap"]
    return site


def _check_all(result, rounds):
    for name, (allocator, count, target) in DESCRIPTORS.items():
        site = _only(result, f"leak_{name}")
        assert (site["kind"], site["allocator"], site["stack_complete"]) == ("fd", allocator, True)
        assert "resource_leaks" in site["frames"][0]["module"]
        [opened] = site["refers_to"]
        assert opened["name"].startswith(target)
        assert (site["live_blocks"], site["live_bytes"], site["exact"]) == (count * rounds, 0, True), name
        assert opened["descriptors"] == count * rounds
    for name, (allocator, pages) in MAPPINGS.items():
        site = _only(result, f"leak_{name}")
        assert (site["kind"], site["allocator"]) == ("mmap", allocator)
        assert (site["live_blocks"], site["live_bytes"]) == (rounds, rounds * pages * PAGE)
    stacks = _only(result, "leak_thread")
    assert (stacks["kind"], stacks["allocator"], stacks["live_blocks"]) == ("mmap", "pthread_create", rounds)
    for name in ("fopen", "fdopen"):  # one site each, not two
        site = _only(result, f"leak_{name}")
        assert (site["kind"], site["refers_to"]) == ("file", [{"name": "/dev/full", "descriptors": rounds}])
    for name in ("popen", "tmpfile"):
        [site] = sites_through(result, f"leak_{name}")
        assert (site["kind"], sum(each["descriptors"] for each in site["refers_to"])) == ("file", rounds)
    for name in ("opendir", "fdopendir"):
        [site] = sites_through(result, f"leak_{name}")
        assert (site["kind"], site["refers_to"]) == ("heap", [{"name": "/dev", "descriptors": rounds}])
    assert [site["refers_to"] for site in sites_through(result, "leak_lookalike")] == [[]]
    assert [site["kind"] for site in sites_through(result, "leak_malloc")] == ["heap"]
    assert sum(site["kind"] == "mmap" for site in result["sites"]) == len(MAPPINGS) + 1
    for function in ("overwritten", "mapped_over", "connected", "closed_by_range"):
        assert not sites_through(result, function)


@pytest.mark.parametrize("engine", ["gate", "uprobe"])
def test_a_launched_command_is_exact_from_its_start(root, build, children, engine):
    command = (build("resource_leaks.c"), "all", 7)
    children.append(tracer := Tracer("run", "--format", "json", "--engine", engine, *AMPLE, "--", *command))
    result = tracer.result()
    _check_all(result, 7)
    assert not [spot for spot in result["blind_spots"] if "account for" in spot]


def test_growth_in_another_pid_namespace_brings_the_tracepoint(build, start, attach):
    target = start("unshare", "--pid", "--kill-child", build("resource_leaks.c"))
    twin = start("unshare", "--pid", "--kill-child", build("resource_leaks.c"))  # its pid there is the same
    pid = int(Path(f"/proc/{target.pid}/task/{target.pid}/children").read_text())
    tracer = attach(pid, *AMPLE)
    wait_for_upkeep(tracer, 10)
    assert not _is_watching(tracer)
    _provoke(target, tracer)
    twin.ask("all 2")
    target.ask("all 5")
    opened = sum(os.readlink(link) == "/dev/urandom" for link in Path(f"/proc/{pid}/fd").iterdir())
    result = tracer.finish()
    _check_all(result, 5)
    missed = opened - total(result, "grow", "live_blocks")
    assert missed > 0 and any(spot.startswith(f"{missed} more descriptor") for spot in result["blind_spots"])


@pytest.mark.parametrize("kept", ["ctypes.CDLL('libstdc++.so.6')", "[bytes(200_900) for _ in range(100)]"])
def test_libraries_and_large_blocks_are_no_unexplained_mappings(start, attach, kept):
    source = "import ctypes; print('ready'); kept = eval(input()); print(); input()"
    target = start(sys.executable, "-uc", source)
    tracer = attach(target.pid, *AMPLE)
    target.ask(kept)
    assert not [spot for spot in tracer.finish()["blind_spots"] if "more is mapped" in spot]


def test_churn_is_not_named(root, build, children):
    command = (build("resource_leaks.c"), "churn", 30)
    children.append(tracer := Tracer("run", "--format", "json", *AMPLE, "--", *command))
    result = tracer.result()
    # The C library keeps the stack of a joined thread for the next.
    assert [site["live_blocks"] for site in sites_through(result, "leak_") if site["kind"] != "heap"] == [1]
    assert _only(result, "leak_thread") and not result["findings"]


@pytest.mark.parametrize("library", ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
def test_another_allocator_keeps_its_own_mappings_and_no_others(root, build, children, library):
    command = (build("resource_leaks.c", "-Wl,--no-as-needed", f"-l:{library}"), "all", 3)
    children.append(tracer := Tracer("run", "--format", "json", *AMPLE, "--", *command))
    mapped = {functions(site)[0] for site in tracer.result()["sites"] if site["kind"] == "mmap"}
    assert mapped == {f"leak_{name}" for name in (*MAPPINGS, "thread")}


def test_threads_that_take_each_others_places_are_not_confused(root, build, children):
    command = (build("resource_leaks.c"), "race", 1)
    children.append(tracer := Tracer("run", "--format", "json", *AMPLE, "--", *command))
    result = tracer.result()
    held = {
        site["kind"]: site["live_blocks"] for site in sites_through(result, "rival") if site["kind"] != "heap"
    }
    assert held.keys() == {"fd", "mmap"} and all(1000 < count <= 2000 for count in held.values())
    assert not sites_through(result, "busy")


def test_what_is_released_after_the_tracepoint_has_gone_is_not_held(build, start, attach):
    target = start(build("resource_leaks.c"))
    tracer = attach(target.pid, *AMPLE)
    _provoke(target, tracer)
    target.ask("all 1")
    target.ask("map 1")
    wait_until(lambda: not _is_watching(tracer), "the tracepoint to go")
    target.ask("close 6")  # the last that `all` kept: those that came as rights
    target.ask("swap 2")  # the two before them
    target.ask("trim 10")
    result = tracer.finish()
    for name in ("recvmsg", "recvmmsg", "memfd_create", "inotify_init1"):
        assert not sites_through(result, f"leak_{name}")
    assert _only(result, "leak_timerfd_create")["live_blocks"] == 1
    [trimmed] = [site for site in result["sites"] if site["kind"] == "mmap" and functions(site)[0] == "obey"]
    assert (trimmed["live_blocks"], trimmed["live_bytes"]) == (1, 90 * PAGE)


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP])
def test_the_tracepoint_does_not_outlast_leaktop(build, start, attach, end):
    target = start(build("resource_leaks.c"))
    tracer = attach(target.pid, *AMPLE)
    _provoke(target, tracer)
    descriptors = Path(f"/proc/{_is_watching(tracer)}/fd")
    assert list(descriptors.iterdir())
    tracer.send_signal(end)

    def has_gone():
        with contextlib.suppress(FileNotFoundError):
            return not list(descriptors.iterdir())
        return True

    wait_until(has_gone, "the helper to end")


def test_a_leak_beside_heavy_churn_is_estimated_and_the_churn_is_not_blamed(build, start, attach):
    target = start(build("resource_leaks.c"))
    tracer = attach(target.pid, "--budget", "8")
    target.ask("heavy 5")
    result = tracer.finish()
    site = _only(result, "leak_open")
    assert 500 / 4 < site["live_blocks"] <= 500  # an estimate, which is capped by how many there are
    assert not site["exact"] and site["refers_to"][0]["name"] == "/dev/zero"
    assert not sites_through(result, "busy")
    assert any("of the time" in spot for spot in result["blind_spots"])
