"""Rules that leaktop writes from a real run work in the real tools, and theirs work here."""

import os
import re
import resource
import subprocess

import pytest

from tests import sample_run
from tests.support import PATIENCE, PROGRAMS, leaktop, require_tool
from tracer.analysis.suppressions import lines, load, write
from tracer.store.recording import open_recording
from tracer.store.writer import save

VERSIONS = ("-rdynamic", f"-Wl,--version-script={PROGRAMS / 'suppressed_leaks.map'}")
INLINED = 1017  # without debug information, LeakSanitizer has no frame for its function
CASES = {
    "c": (("suppressed_leaks.c", *VERSIONS), set(range(1001, 1018)) - {1007}),
    "c++": (("suppressed_objects.cpp",), set(range(1001, 1007))),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, root, build, tmp_path_factory):
    """How to build the program, the sizes of its leaks, and a snapshot of them."""
    recipe, sizes = CASES[request.param]
    path = tmp_path_factory.mktemp("suppressions") / "run.leaktop"
    leaktop("run", "--engine", "uprobe", "-o", path, "--", build(*recipe))
    snapshot = open_recording(path).latest()
    sites = [site._replace(verdict="lost") for site in snapshot.sites if site.live_bytes in sizes]
    assert {site.live_bytes for site in sites} == sizes
    return recipe, sizes, snapshot._replace(sites=sites, findings=())


def valgrind(program, *options):
    require_tool("valgrind")
    command = ["valgrind", "--vgdb=no", "--leak-check=full", "--show-leak-kinds=all", *options, program]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE).stderr


def left_by_valgrind(program, rules):
    report = valgrind(program, f"--suppressions={rules}").replace(",", "")
    return set(map(int, re.findall(r"(\d+) bytes in 1 blocks are", report)))


def left_by_sanitizer(program, rules):
    options = f"suppressions={rules}:use_stacks=0:use_registers=0:fast_unwind_on_malloc=0"
    environment = os.environ | {"LSAN_OPTIONS": options}
    report = subprocess.run([program], env=environment, capture_output=True, text=True, timeout=PATIENCE)
    return set(map(int, re.findall(r"Direct leak of (\d+) byte", report.stderr)))


def left_here(snapshot, rules):
    return {site.live_bytes for site in load([rules]).apply(snapshot).sites}


@pytest.mark.parametrize(
    ("tool", "flags"),
    [("valgrind", ()), ("valgrind", ("-g0",)), ("lsan", ("-fsanitize=leak", "-g0"))],
)
@pytest.mark.parametrize("half", [0, 1])
def test_written_rules_hide_their_own_leaks_and_no_others(case, build, tmp_path, tool, flags, half):
    recipe, sizes, snapshot = case
    rules, known = tmp_path / "rules", [site for site in snapshot.sites if site.live_bytes % 2 == half]
    rules.write_text(write(snapshot._replace(sites=known), tool))
    left_by_tool = left_by_sanitizer if tool == "lsan" else left_by_valgrind
    others = {size for size in sizes if size % 2 != half}
    assert left_here(snapshot, rules) == others
    judged = sizes - {INLINED} if tool == "lsan" else sizes
    assert left_by_tool(build(*recipe, *flags), rules) & judged == others & judged, rules.read_text()


def test_the_rules_that_valgrind_writes_work_here(case, build, tmp_path):
    recipe, sizes, snapshot = case
    report = valgrind(build(*recipe), "--gen-suppressions=all").replace(",", "")
    rules = {
        int(size): rule for size, rule in re.findall(r"(?ms)(\d+) bytes in 1 blocks.*?^(\{.*?^\}\n)", report)
    }
    for size in sizes:
        (tmp_path / "rules").write_text(rules[size])
        assert left_here(snapshot, tmp_path / "rules") == sizes - {size}, rules[size]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: "leak:" + "a*" * 1_000_000, "line 1: longer than 16,000 characters"),
        (lambda: "leak:a\n" * (lines.MOST_LINES + 1), "more than 1,000,000 lines"),
        (None, "more than 64.0 MB"),
    ],
)
def test_oversized_rules_are_refused_in_little_time_and_memory(tmp_path, content, message):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    save(sample_run.Recorded(sample_run.snapshot()), recording := tmp_path / "run.leaktop")
    if content:
        (tmp_path / "rules").write_text(content())
    rules = tmp_path / "rules" if content else "/dev/zero"
    done = leaktop("report", recording, "--suppressions", rules, preexec_fn=limit)
    assert done.returncode == 1 and message in done.stderr
