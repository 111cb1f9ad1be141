"""`run --fail-on-leak` checks every process of its command, and counts every loss once."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest

from tests.support import LEAKTOP, PATIENCE, ROOT, Tracer, functions, leaktop, require_tool, sites_through

pytestmark = pytest.mark.usefixtures("root")

CLEAN_C = ("", "freed", "held", "held_by_a_frame", "held_by_a_thread")
# The function that lost blocks, how many, and their bytes.
LEAKING_C = {
    "once": ("lose", 1, 50_000_000),
    "local": ("lose_a_local", 1, 300),
    "list": ("lose_a_list", 2, 90),
    "leak": ("lose", 100, 100_000),
    "rare": ("handle", 10, 640),
    "thread": ("handle", 1, 64),
    "fork": ("lose", 1, 1000),
    "inherit": ("lose", 1, 1000),
    "child_drops": ("main", 1, 123),
    "spawn": ("lose", 100, 100_000),
    "thread_execs": ("lose", 100, 100_000),
    "killed": ("lose", 1, 1000),
    "daemon": ("lose", 1, 1000),
}
CLEAN_CPP, LEAKING_CPP = ("", "singleton", "careful", "too_large"), ("array", "cycle", "careless")


@pytest.fixture(scope="module")
def short(build):
    return build("short_test.c", "-ldl")


def check(*command, options=("--fail-on-leak",), status=3, **more):
    done = leaktop("run", *options, "--format", "json", "--", *command, **more)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def losses(document):
    """The innermost function, the blocks and the bytes of each site that fails the check."""
    lost = [site for site in document["sites"] if site["verdict"] == "lost"]
    return [((functions(site) or [None])[0], site["live_blocks"], site["live_bytes"]) for site in lost]


def in_turn(*commands):
    return "sh", "-c", " && ".join(shlex.join(map(str, command)) for command in commands)


def test_clean_tests_pass_even_the_strict_check(short, build):
    commands = [(short, mode) for mode in (*CLEAN_C, "unnoticed")]
    commands += [(build("short_test.cpp"), mode) for mode in CLEAN_CPP]
    document = check(*in_turn(*commands), status=0)
    assert document["blind_spots"] == [] and document["checked_processes"] > len(commands)
    assert check(short, options=["--fail-on-lost"], status=0)["checked_processes"] == 1


def test_threads_that_allocate_as_their_process_exits_do_not_spoil_its_check(short):
    check(*in_turn(*[(short, "busy_at_exit")] * 20), status=0)


def test_every_loss_is_found_with_its_stack_and_its_program(short, tmp_path):
    """A copy for each mode, as the same program's losses are summed."""
    for mode in LEAKING_C:
        (tmp_path / mode).write_bytes(short.read_bytes())
        (tmp_path / mode).chmod(0o755)
    document = check(*in_turn(*[(tmp_path / mode, mode) for mode in LEAKING_C]))
    found = {}
    for site in document["sites"]:
        if site["verdict"] == "lost":
            mode = os.path.basename(site["frames"][0]["module"])
            _, blocks, size = found.get(mode, (None, 0, 0))
            found[mode] = functions(site)[0], blocks + site["live_blocks"], size + site["live_bytes"]
            assert site["stack_complete"] and site["exact"]
            assert mode != "rare" or (site["allocated_blocks"], site["freed_blocks"]) == (100_000, 99_990)
    assert found == LEAKING_C and document["blind_spots"] == []
    notes = {finding["note"] for finding in document["findings"]}
    assert notes == {f"Lost by {tmp_path / mode}." for mode in LEAKING_C}


def test_the_summary_names_the_program_and_what_it_lost(short):
    done = leaktop("run", "--fail-on-leak", "--", "timeout", 60, *in_turn((short, "leak"), (short, "leak")))
    text = " ".join(done.stderr.split())
    assert (done.returncode, done.stdout) == (3, "")
    assert "1. LOST 200 kB: lose" in text and "short_test, in 2 processes" in text
    assert "before the attach" not in text and "/h" not in text


def test_a_failed_realloc_is_where_its_block_was_lost(short):
    (site,) = [site for site in check(short, "realloc")["sites"] if site["verdict"] == "lost"]
    assert (site["allocator"], site["live_blocks"]) == ("realloc", 1)


def test_a_library_is_hooked_before_any_of_its_code_runs(short, build):
    plugin, eager = (build("short_plugin.c", "-shared", "-fPIC", *more) for more in ([], ["-DLOSE_AT_LOAD"]))
    document = check(*in_turn((short, "plugin", plugin), (short, "unloaded", eager)))
    assert sorted(losses(document)) == [("set_up_plugin", 1, 400), ("work", 1, 200)]
    assert all("main" in functions(site) for site in document["sites"] if site["verdict"] == "lost")


@pytest.mark.parametrize(("flags", "options"), [(["-static"], []), ([], ["--engine", "uprobe"])], ids=str)
def test_uprobes_record_what_the_tap_cannot(build, flags, options):
    program = build("family.c", *flags)
    document = check(program, options=["--fail-on-leak", *options], input="leak 1\nfork\nleak 2\n")
    assert sum(blocks for name, blocks, _ in losses(document) if name == "leak_on_request") == 3


def test_a_budget_costs_stacks_but_hides_no_loss(short):
    document = check(short, "thread", options=["--fail-on-leak", "--budget", 1])
    assert [blocks for _, blocks, _ in losses(document)] == [1]
    assert document["blind_spot_codes"] == ["losses-sampled"]


def test_without_bpf_losses_are_still_found(short):
    command = ["setpriv", "--bounding-set=-bpf,-sys_admin,-perfmon", *LEAKTOP, "run", "--fail-on-leak", "--"]
    done = subprocess.run([*command, short, "leak"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 3 and "have no stacks" in " ".join(done.stderr.split()), done.stderr


def test_only_the_strict_check_counts_the_systems_own_losses():
    command = "sh", "-c", f"sort /etc/passwd >/dev/null; {sys.executable} -c 'import json, readline'"
    done = leaktop("run", "--fail-on-leak", "--", *command)
    assert done.returncode == 0 and "--fail-on-lost does not" in done.stderr, done.stderr
    document = check(*command, options=["--fail-on-lost"])
    assert any("sort" in finding["note"] for finding in document["findings"])


def test_a_call_through_ctypes_is_the_scripts_own():
    script = "import ctypes\nfor _ in range(20): ctypes.CDLL(None).malloc(5000)"
    (site,) = [site for site in check(sys.executable, "-c", script)["sites"] if site["verdict"] == "lost"]
    lines = [frame["line"] for frame in site["frames"] if frame["file"] == "<string>"]
    assert (site["live_bytes"], lines) == (100_000, [2])


LOSING_OBJECTS = """
import ctypes, time
class Ticket: pass
def lose(thing): ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
for _ in range({at_once}): lose(Ticket())
for _ in range({slowly}):
    lose(Ticket())
    time.sleep(0.1)
"""


def test_python_objects_that_are_lost_once_are_listed_and_fail_only_the_strict_check():
    document = check(sys.executable, "-c", LOSING_OBJECTS.format(at_once=500, slowly=0), status=0)
    assert sum(group["blocks"] for group in document["lost_earlier"] if "Ticket" in str(group["type"])) > 450
    strict = check(
        sys.executable, "-c", LOSING_OBJECTS.format(at_once=500, slowly=0), options=["--fail-on-lost"]
    )
    assert any("Ticket" in str(finding["type"]) for finding in strict["findings"])


def test_lost_objects_are_remembered_while_their_process_outlives_python():
    lingering = "libc = ctypes.CDLL(None)\nlibc['__cxa_atexit'](libc.sleep, 2, None)"
    document = check(sys.executable, "-c", LOSING_OBJECTS.format(at_once=3000, slowly=0) + lingering)
    assert any("Ticket" in str(finding["type"]) for finding in document["findings"])


def test_arenas_that_outlast_python_are_no_unjudged_memory():
    """Also in a fork, which shuts Python down for itself."""
    script = "import os\nkept = [str(n) for n in range(300_000)][::50]\nif os.fork(): os.wait()"
    script = f"import ctypes\n{script}\nctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))"
    assert check(sys.executable, "-c", script, status=0)["checked_processes"] == 2


def test_a_test_that_loses_many_objects_fails_however_quick_it_is():
    document = check(sys.executable, "-c", LOSING_OBJECTS.format(at_once=3000, slowly=0))
    assert any("Ticket" in str(finding["type"]) for finding in document["findings"])


def test_python_objects_that_keep_being_lost_fail(children):
    command = sys.executable, "-c", LOSING_OBJECTS.format(at_once=300, slowly=10**6)
    children.append(tracer := Tracer("run", "-v", "--fail-on-leak", "--format", "json", "--", *command))
    counts = set()
    while len(counts) < 5:
        counts.update(re.findall(r" (\d{3,}) lost objects in process", tracer.wait_for("")))
    tracer.send_signal(signal.SIGINT)
    assert any("Ticket" in str(finding["type"]) for finding in tracer.result(3)["findings"])


def test_suppressed_losses_pass(short, tmp_path):
    (tmp_path / "rules").write_text("leak:^lose$\n")
    check(short, "leak", options=["--fail-on-leak", "--suppressions", tmp_path / "rules"], status=0)


def test_a_leak_goes_before_the_commands_own_status(short):
    check("sh", "-c", f"{short} once; exit 7", status=3)
    check(short, "skip", status=77)


def test_a_process_that_cannot_be_checked_is_named(build, tmp_path):
    source = tmp_path / "bare.c"
    source.write_text('void _start(void) { __asm__("int $0x80" : : "a"(1), "b"(0)); }\n')
    program = build(source, "-m32", "-nostdlib", "-static")
    done = leaktop("run", "--fail-on-leak", "--", *in_turn([program], ["true"]))
    text = " ".join(done.stderr.split())
    assert done.returncode == 1 and "could not be checked" in text and "bare is not built for x86-64" in text


OUTSIDE_THE_HEAP = """
#include <string.h>
#include <sys/mman.h>
char table[20 << 20], *volatile filled = table;
int main(int count, char **arguments)
{
    if (count > 1)
        filled = mmap(NULL, sizeof table, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(filled, 1, sizeof table);
    return 0;
}
"""


def test_a_large_static_table_passes_and_what_may_be_a_pool_does_not(build, tmp_path):
    (source := tmp_path / "outside.c").write_text(OUTSIDE_THE_HEAP)
    assert check(build(source), status=0)["blind_spot_codes"] == ["mostly-unjudged"]
    assert check(build(source), "mapped", status=1)["blind_spot_codes"] == ["process-not-checked"]


def test_what_still_runs_at_the_end_is_checked_as_it_stands(build, children):
    children.append(tracer := Tracer("run", "--fail-on-leak", "--format", "json", "--", build("family.c")))
    tracer.wait_for("attached")
    tracer.stdin.write(b"leak 3\n")
    while not (line := tracer.wait_for("")).strip().isdigit():
        assert line
    tracer.send_signal(signal.SIGINT)
    assert [site["live_blocks"] for site in sites_through(tracer.result(3), "leak_on_request")] == [3]


def test_a_left_over_tool_is_not_waited_for_and_not_harmed():
    done = leaktop("run", "--fail-on-leak", "--", "sh", "-c", "sleep 100 >&- 2>&- & echo $!")
    os.kill(int(done.stdout), signal.SIGKILL)
    assert done.returncode == 0, done.stderr


def test_the_command_runs_on_when_leaktop_is_killed(build, children):
    children.append(tracer := Tracer("run", "--fail-on-leak", "--", build("family.c")))
    assert tracer.line() == "ready"
    child = tracer.ask("fork")
    tracer.send_signal(signal.SIGSTOP)
    tracer.send("exec")  # it is now held, or about to be
    tracer.kill()
    tracer.wait(PATIENCE)
    assert (tracer.line(), tracer.ask("leak 5000")) == ("ready", child)


def test_valgrind_agrees_on_which_runs_lose_memory(build):
    """Only the runs that are most in doubt. `scripts/soak-check` compares all."""
    require_tool("valgrind")
    c, cpp = build("short_test.c", "-O0", "-ldl"), build("short_test.cpp")
    for command in ((c, "local"), (c, "held_by_a_frame"), (cpp, "careless")):
        options = ("--leak-check=full", "--errors-for-leak-kinds=definite", "--error-exitcode=3")
        theirs = subprocess.run(["valgrind", "-q", *options, *command], capture_output=True).returncode
        check(*command, status=theirs)
