"""What is recorded is what happened."""

import collections
import math
import re
import subprocess

import pytest

from tests.support import Tracer, functions, require_tool, sites_through, total

ENGINES = ["gate", "uprobe"]


def _own(names):
    return tuple(name for name in names if re.fullmatch(r"site_\w+|all_sites|in_thread|main", name))


def _in_use_by_valgrind(program):
    require_tool("valgrind")
    options = [
        "--leak-check=full",
        "--show-leak-kinds=all",
        "--num-callers=50",
        "--soname-synonyms=somalloc=NONE",
    ]
    log = subprocess.run(
        ["valgrind", *options, program], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    held = collections.defaultdict(lambda: [0, 0])
    pattern = r"([\d,]+)(?: \(([\d,]+) direct.*?\))? bytes in ([\d,]+) blocks are .*\n"
    pattern += r"((?:==\d+== +(?:at|by) .*\n)+)"
    for size, direct, blocks, stack in re.findall(pattern, log.stderr):
        entry = held[_own(re.findall(r"0x\w+: (\w+)", stack))]
        entry[0] += int((direct or size).replace(",", ""))
        entry[1] += int(blocks.replace(",", ""))
    return {stack: amounts for stack, amounts in held.items() if stack and stack[0].startswith("site_")}


def _in_use_by_leaktop(program, children, *options):
    children.append(tracer := Tracer("run", "--format", "json", *options, "--", program))
    held = collections.defaultdict(lambda: [0, 0])
    for site in sites_through(tracer.result(), "site_"):
        if site["kind"] in ("heap", "file"):
            assert site["exact"] and site["stack_complete"]
            held[_own(functions(site))][0] += site["live_bytes"]
            held[_own(functions(site))][1] += site["live_blocks"]
    return held


def test_uprobes_agree_with_valgrind_stack_by_stack(root, build, children):
    program = build("ledger.cpp")
    expected = _in_use_by_valgrind(program)
    assert len(expected) >= 2 * 19
    assert _in_use_by_leaktop(program, children, "--engine", "uprobe") == expected


@pytest.mark.parametrize("engine", ENGINES)
def test_awkward_stacks_are_whole_or_marked_cut(build, start, attach, engine):
    target = start(build("awkward_stacks.c"))
    tracer = attach(target.pid, "--engine", engine)
    assert target.ask("") == "done"
    result = tracer.finish()
    by_size = {site["live_bytes"]: site for site in result["sites"]}

    def own_functions(size):
        return [frame["function"] for frame in by_size[size]["frames"] if "awkward" in frame["module"]]

    assert own_functions(1001) == ["leak", *["recurse"] * 201, "main", "_start"]
    assert own_functions(1002) == ["leak", *["recurse"] * 255]
    assert own_functions(1003) == ["leak", "handler", "interrupted", "main", "_start"]
    assert own_functions(1004) == ["leak", "clobber_rbp", "with_alloca", "main", "_start"]
    assert own_functions(1005) == ["leak", "realigned", "main", "_start"]
    assert own_functions(1006) == ["leak", "without_unwind_information"]
    assert {size for size in range(1001, 1007) if not by_size[size]["stack_complete"]} == {1002, 1006}
    assert any("2 of" in spot and "cut short" in spot for spot in result["blind_spots"])


def test_threads_that_have_ended_leave_room_for_new_ones(root, build, children):
    threads = 17_000  # more than the map of calls holds
    command = (build("brief_threads.c"), threads)
    children.append(tracer := Tracer("run", "--format", "json", "--engine", "uprobe", "--", *command))
    [site] = [site for site in sites_through(tracer.result(), "leak_one") if site["kind"] == "heap"]
    assert (site["live_blocks"], site["exact"]) == (threads, True)


KEEP_THE_GATE_IN = ("--budget", 60)  # passing it costs a program that does nothing but allocate a quarter


def test_rare_leaks_are_recorded_beside_heavy_churn(build, start, attach):
    target = start(build("busy_leaks.cpp"))
    tracer = attach(target.pid, *KEEP_THE_GATE_IN)
    assert int(target.ask("rare 10")) > 10_000_000
    result = tracer.finish()
    assert result["engine"] == "gate"
    for function, kind, allocator, size in (
        ("leak_file", "file", "fdopen", 472),
        ("leak_object", "heap", "operator new", 48),
    ):
        [site] = sites_through(result, function)
        assert (site["kind"], site["allocator"]) == (kind, allocator)
        assert site["frames"][0]["function"] == f"{function}()"
        assert (site["live_blocks"], site["live_bytes"], site["exact"]) == (10, 10 * size, True)
    assert not sites_through(result, "churn_objects") + sites_through(result, "churn_file")


def test_sampled_totals_are_accurate_and_state_their_error(build, start, attach):
    target = start(build("busy_leaks.cpp"))
    tracer = attach(target.pid, *KEEP_THE_GATE_IN)
    target.ask("spread 8")
    result = tracer.finish()
    for number in range(16):
        sites = sites_through(result, f"leak_spread<{number}>")  # several, where the loop is unrolled
        error = math.hypot(*(site["live_bytes_error"] for site in sites))
        truth = 8 * 200 * (number + 1) * 64
        assert abs(sum(site["live_bytes"] for site in sites) - truth) <= min(0.1 * truth, 4 * error)
    assert not any(site["exact"] for site in sites)


@pytest.mark.parametrize(("engine", "blocks"), [("gate", 20_000_000), ("uprobe", 1_100_000)])
def test_more_blocks_than_the_table_holds_are_thinned_not_dropped(build, start, attach, engine, blocks):
    target = start(build("busy_leaks.cpp"))
    tracer = attach(target.pid, "--engine", engine, *["--budget", "1000"] * (engine == "gate"))
    for _ in range(100):
        target.ask(f"flood {blocks // 100}")
    result = tracer.finish()
    assert total(result, "leak_flood", "live_blocks") == pytest.approx(blocks, rel=0.1)
    assert not any("full" in spot for spot in result["blind_spots"])
