import json

import pytest

from tests.simulation import stack_of
from tests.support import leaktop
from tracer.analysis.compare import compare
from tracer.analysis.findings import group
from tracer.blind_spots import BlindSpot
from tracer.blind_spots.gate import GATE_STAYED_OUT
from tracer.blind_spots.tracing import BLOCK_TABLE_FULL
from tracer.model import (
    Filters,
    Finding,
    Frame,
    Heap,
    Loss,
    Owner,
    Reachability,
    Site,
    Snapshot,
    Suppressed,
    Target,
    TypeShare,
)
from tracer.store.writer import Writer

LOOP = ("loop", "main")
STAYED_OUT = GATE_STAYED_OUT(share="25%", percent=5)


def run(*leaks, seconds=60.0, verdict="growing", error=0.02, freeing=(), share=None):
    """Each leak is a stack and its bytes a second, in blocks of 100. `freeing` has stacks and their calls."""
    sites = [
        Site(index, stack, int(rate * seconds), int(rate * seconds / 100), verdict=verdict)._replace(
            bytes_per_second=rate,
            rate_error=error * rate,
            blocks_per_second=rate / 100,
            allocated_blocks=int(rate * seconds / 100 / share) if share else 0,
        )
        for index, (stack, rate) in enumerate(leaks)
    ]
    emptied = [
        Site(index, stack, 0, 0, allocated_blocks=calls, freed_blocks=calls, verdict="steady")
        for index, (stack, calls) in enumerate(freeing, len(sites))
    ]
    return Snapshot(Target(1, "daemon"), "gate", 0.0, seconds, sites, group(sites), emptied=emptied)


def only(old, new):
    (difference,) = compare("old", old, "new", new).differences
    return difference


def changes(old, new):
    return [(each.change, each.frames[0].function) for each in compare("old", old, "new", new).differences]


def rebuilt(stack):
    frames = (frame._replace(offset=frame.offset + 4096, module="/opt/v2/daemon") for frame in stack.frames)
    return stack._replace(frames=tuple(frames))


def test_rates_are_compared_and_not_totals():
    a, b, c, d, e = (stack_of(name, *LOOP) for name in "abcde")
    old = run((a, 500), (b, 500), (c, 500), (d, 500))
    new = run(
        *((rebuilt(s), rate) for s, rate in [(a, 520), (b, 1500), (c, 100), (e, 200)]),
        seconds=600,
        freeing=[(rebuilt(d), 3000)],
    )
    assert changes(old, new) == [
        ("new", "e"),
        ("faster", "b"),
        ("fixed", "d"),
        ("slower", "c"),
        ("unchanged", "a"),
    ]


def test_a_change_within_the_errors_is_none():
    leak = stack_of("a", *LOOP)
    assert changes(run((leak, 500), error=0.3), run((leak, 900), error=0.3)) == [("unchanged", "a")]


@pytest.mark.parametrize(
    "before, after",
    [
        (("Log::read(int)", "poll"), ("Log::read(long, bool) const", "poll")),
        (("read.isra.0", "poll"), ("read", "poll.cold")),
        (("void put<int>(int)", "poll"), ("void put<long>(long) [clone .part.0]", "poll")),
        (("app::read::h0123456789abcdef", "poll"), ("app::read::hfedcba9876543210", "poll")),
        (("helper", "read", "poll"), ("read", "poll")),
        (("read", "poll"), ("read", "retry", "poll")),
        (("a", "b", "c", "d", "direct"), ("a", "b", "c", "d", "deferred")),
        (("walk", "walk", "poll"), ("walk", "walk", "walk", "poll")),
    ],
)
def test_a_leak_is_recognised_in_another_version(before, after):
    found = changes(run((stack_of(*before, *LOOP), 500)), run((rebuilt(stack_of(*after, *LOOP)), 500)))
    assert [change for change, _ in found] == ["unchanged"]


def test_a_new_leak_does_not_hide_behind_a_fixed_one_with_the_same_wrapper():
    found = changes(run((stack_of("xmalloc", "a", *LOOP), 500)), run((stack_of("xmalloc", "b", *LOOP), 500)))
    assert [change for change, _ in found] == ["new", "unconfirmed"]


def stripped(offset, build, module):
    stack = stack_of(*LOOP)
    return run((stack._replace(frames=(Frame(None, module, offset, build_id=build), *stack.frames)), 500))


def test_unnamed_code_is_matched_by_its_offset_and_only_within_one_build():
    old = stripped(0x10, "aa", "/lib/libutils_23_9.so")
    assert changes(old, old) == [("unchanged", None)]
    assert only(old, run(freeing=[(old.sites[0].stack, 300)])).change == "fixed"
    for other in (
        stripped(0x99, "aa", "/lib/libutils_23_9.so"),
        stripped(0x10, "bb", "/opt/libutils_24_1.so"),
    ):
        assert changes(old, other) == [("new", None), ("unconfirmed", None)]
        assert only(old, run(freeing=[(other.sites[0].stack, 300)])).change == "unconfirmed"


def test_a_stripped_build_is_not_said_to_have_made_no_allocation():
    unnamed = stripped(0x10, "aa", "/lib/libutils_23_9.so")
    stack = unnamed.sites[0].stack
    named = stack.frames[0]._replace(function="submit", build_id="bb")
    result = compare("", unnamed, "", run((stack._replace(frames=(named, *stack.frames[1:])), 500)))
    assert ["--debug-dir" in each.note for each in result.differences] == [True, True]


def test_unnamed_callers_of_a_wrapper_are_not_merged_across_builds():
    def through_wrapper(build, *offsets):
        wrapper, *loop = stack_of("xmalloc", *LOOP).frames
        callers = (Frame(None, "/bin/daemon", offset, build_id=build) for offset in offsets)
        leaks = run(*((stack_of()._replace(frames=(wrapper, caller, *loop)), 500) for caller in callers))
        return leaks._replace(findings=[group([site])[0] for site in leaks.sites])

    assert "no name" in only(through_wrapper("aa", 1), through_wrapper("bb", 2)).note
    assert compare("", through_wrapper("aa", 1), "", through_wrapper("bb", 2, 3)).regressed


LEAK = stack_of("submit", *LOOP)
OLD = run((LEAK, 500), share=1)
MENDED = run(freeing=[(rebuilt(LEAK), 300)])
BLIND = BlindSpot("dark", "Calls went unseen.", could_hide_leak=True)


def holding(verdict, blocks, **facts):
    site = Site(0, LEAK, 100 * blocks, blocks, allocated_blocks=300, verdict=verdict, **facts)
    return run()._replace(sites=[site])


def test_a_leak_is_fixed_if_its_code_ran_and_kept_nothing():
    assert (only(OLD, MENDED).change, only(OLD, MENDED).new.calls) == ("fixed", 300)
    assert only(OLD, MENDED._replace(blind_spots=(BLIND,))).change == "fixed"
    assert only(OLD, holding("steady", 2)).change == "fixed"
    assert only(OLD, MENDED._replace(target=Target(1, "/opt/patched"))).change == "fixed"
    assert only(OLD, run(freeing=[(stack_of("helper", "submit", *LOOP), 300)])).change == "fixed"


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        (run(), "was idle"),
        (run(seconds=3), "was idle"),
        (run(freeing=[(stack_of("keep_alive", *LOOP), 10**6)]), "no allocation there"),
        (run(seconds=1, freeing=[(LEAK, 5)]), "too seldom"),
        (run(freeing=[(LEAK, 5)])._replace(blind_spots=(STAYED_OUT,)), "--budget 5 would"),
        (run()._replace(blind_spots=(STAYED_OUT,)), "only 25% of the time"),
        (run()._replace(filters=Filters(("libssl",))), "--module libssl"),
        (MENDED._replace(suppressed=(Suppressed("leak:^submit$", 1, 100, 1),)), "leak:^submit$"),
        (run()._replace(suppressed=(Suppressed("by valgrind", 1, 100, 1),)), "suppressed some"),
        (run()._replace(target=Target(1, "/bin/sleep")), "another program, sleep"),
        (run()._replace(emptied=None), "does not say what code ran"),
        (run()._replace(engine="scan"), "is a scan"),
        (run()._replace(blind_spots=(BLIND,)), "Calls went unseen"),
        (MENDED._replace(blind_spots=(BLOCK_TABLE_FULL(count=9),)), "table of blocks was full"),
        (MENDED._replace(emptied=[MENDED.emptied[0]._replace(peak=29_000)]), "was then freed"),
        (holding("undecided", 100), "too little for a verdict"),
        (holding("steady", 290), "then stopped"),
        (holding("steady", 20, reachability=Reachability(2000, 0, 20, 0)), "lost 20 blocks too"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_that_could_not_see_the_leak_does_not_call_it_fixed(new, reason):
    assert only(OLD, new).change == "unconfirmed" and reason in only(OLD, new).note


def test_every_program_has_a_main():
    in_main = stack_of("main", "_start")
    other = run(freeing=[(in_main, 300)])._replace(target=Target(1, "/bin/other"))
    assert "another program" in only(run((in_main, 500), share=1), other).note


def test_calls_that_never_leaked_are_no_evidence():
    deep = ("copy", "parse", "read", "serve")
    by_line = LEAK._replace(frames=(LEAK.frames[0]._replace(offset=0x777), *LEAK.frames[1:]))
    for leak, innocent in (
        (stack_of(*deep, "submit", *LOOP), stack_of(*deep, "query", *LOOP)),
        (LEAK, by_line),
    ):
        old = run((leak, 500), share=1, freeing=[(innocent, 300)])
        assert only(old, run(freeing=[(rebuilt(innocent), 300)])).change == "unconfirmed"
        assert only(old, run(freeing=[(rebuilt(innocent), 300), (rebuilt(leak), 300)])).change == "fixed"


def test_a_rare_leak_needs_many_calls_and_enough_samples():
    old = run((LEAK, 500), share=0.001)
    assert "too seldom" in only(old, run(freeing=[(LEAK, 3000)])).note
    busy = run(freeing=[(LEAK, 300_000)])
    assert only(old, busy).change == "fixed"
    sampled = busy._replace(emptied=[busy.emptied[0]._replace(exact=False)], smallest_leak=5000)
    assert "too thinly" in only(old, sampled).note
    assert only(old, sampled._replace(smallest_leak=50)).change == "fixed"


@pytest.mark.parametrize(
    ("rate", "share", "other_calls", "change"),
    [
        (100, 0.5, 200, "unchanged"),  # a lighter load
        (2500, 0.5, 5000, "unchanged"),  # a heavier one
        (2500, 0.5, 1000, "faster"),  # The load is the same, and the new version calls it more often.
        (500, 1.0, 500, "faster"),  # The lighter load hides that every call now leaks.
        (500, 0.05, 10_000, "slower"),
    ],
)
def test_what_each_call_leaks_is_compared_where_it_is_known(rate, share, other_calls, change):
    def of_build(build, stack):
        return stack._replace(frames=tuple(frame._replace(build_id=build) for frame in stack.frames))

    churn = stack_of("query", *LOOP)
    old = run((of_build("aa", LEAK), 500), share=0.5, freeing=[(of_build("aa", churn), 1000)])
    new = run((of_build("bb", LEAK), rate), share=share, freeing=[(of_build("bb", churn), other_calls)])
    assert only(old, new).change == change


def owner(*path, size, container=None, type=None, **facts):
    return Owner(
        path, size, size // 100, size // 100, (TypeShare(type, size, 1),), container=container, **facts
    )


def scan(*owners, losses=(), findings=()):
    live = sum(each.bytes for each in (*owners, *losses))
    heap = Heap(1.0, live, live // 100, owners, losses)
    return Snapshot(Target(1, "daemon"), "scan", 0.0, 1.0, (), findings, heap=heap, scanned=1.0, ended="done")


OLD_SCAN = scan(
    owner("pool", size=1_000_000),
    owner("state", "+0x10", size=500_000, container="std::map", type="Job"),
    owner("state", "+0x40", size=200_000, container="std::vector", type="User"),
    owner("libq_1.so+0x40", size=90_000, container="std::list", type="Timer"),
    owner("retired", size=70_000),
    losses=(Loss("Job", 24, 1000),),
)
NEW_SCAN = scan(
    owner("pool", size=9_000_000),
    owner("state", "+0x40", size=500_000, container="std::map", type="Job"),
    owner("state", "+0x70", size=250_000, container="std::vector", type="User"),
    owner("libq_2.so+0x88", size=90_000, container="std::list", type="Timer"),
    owner("<b>\x1b[2J", size=300_000),
)


def test_owners_are_matched_by_path_and_by_shape_where_offsets_moved():
    pairs = [
        (each.old and each.old.path, each.new and each.new.path)
        for each in compare("", OLD_SCAN, "", NEW_SCAN).owners
    ]
    assert pairs[0] == (("pool",), ("pool",)) and set(pairs[1:]) == {
        (None, ("<b>\x1b[2J",)),
        (("retired",), None),
        (("state", "+0x10"), ("state", "+0x40")),
        (("state", "+0x40"), ("state", "+0x70")),
        (("libq_1.so+0x40",), ("libq_2.so+0x88",)),
    }


def test_findings_without_a_stack_are_matched_by_their_owner_or_their_blocks():
    def found(verdict, rate, **name):
        return Finding((), (), "heap", verdict, 60 * rate, 60, rate, 1.0, 1.0, **name)

    hoard, loss = found("growing", 500, owner=("state", "+0x10")), found("lost", 50, type="Job", sizes=(24,))
    old = OLD_SCAN._replace(findings=(hoard, loss))
    moved = hoard._replace(owner=("state", "+0x40"), bytes_per_second=2000)
    differences = compare("", old, "", NEW_SCAN._replace(findings=(moved, loss))).differences
    assert [(each.change, each.finding.owner) for each in differences] == [
        ("faster", ("state", "+0x40")),
        ("unchanged", None),
    ]
    assert {each.change for each in compare("", old, "", NEW_SCAN).differences} == {"unconfirmed"}
    assert compare("", OLD_SCAN, "", NEW_SCAN._replace(findings=(loss,))).regressed


def test_the_command_shows_owners_in_every_format(tmp_path):
    paths = [tmp_path / "old", tmp_path / "new"]
    for path, snapshot in zip(paths, (OLD_SCAN, NEW_SCAN)):
        Writer(path).close(snapshot)
    text = leaktop("diff", *paths).stdout
    assert "single scan" in text and "    1.0 MB     9.0 MB    +8.0 MB  pool\n" in text
    assert "lost: Job of 24 B" in text and "\x1b" not in text
    result = json.loads(leaktop("diff", *paths, "--format", "json").stdout)
    assert (result["owners"][0]["path"], result["owners"][0]["new"]["elements"]) == (["pool"], 90_000)
    changed = sum(each["change_bytes"] for each in result["owners"] + result["losses"])
    assert changed == NEW_SCAN.heap.live_bytes - OLD_SCAN.heap.live_bytes
    page = leaktop("diff", *paths, "--format", "html").stdout
    assert "<td>+8.0 MB</td>" in page and "&lt;b&gt;\\x1b[2J" in page


@pytest.fixture
def recordings(tmp_path):
    evil = stack_of("evil\x1b[2J<b>", *LOOP)
    runs = {"clean": run(freeing=[(evil, 300)]), "leaky": run((evil, 500))}
    for name, snapshot in runs.items():
        Writer(tmp_path / name).close(snapshot)
    return tmp_path / "clean", tmp_path / "leaky"


def test_the_command_fails_only_for_a_regression(recordings, tmp_path):
    clean, leaky = recordings
    worse = leaktop("diff", clean, leaky, "--fail-on-leak")
    assert worse.returncode == 3 and "NEW: evil\\x1b[2J" in worse.stdout and "+1.8 MB/h" in worse.stdout
    assert leaktop("diff", leaky, leaky, "--fail-on-leak").returncode == 0
    better = leaktop("diff", leaky, clean, "--fail-on-leak", "--format", "json")
    (difference,) = json.loads(better.stdout)["differences"]
    assert (better.returncode, difference["change"], difference["old"]["bytes_per_second"]) == (
        0,
        "fixed",
        500,
    )
    (rules := tmp_path / "rules").write_text("leak:evil\n")
    hidden = leaktop("diff", clean, leaky, "--fail-on-leak", "--suppressions", rules)
    assert hidden.returncode == 0 and "leak:evil" in hidden.stdout


def test_the_command_writes_a_page_but_never_over_a_recording(recordings, tmp_path):
    assert leaktop("diff", *recordings, "--format", "html", "-o", tmp_path / "page").returncode == 0
    assert "evil" in (tmp_path / "page").read_text()
    assert leaktop("diff", *recordings, "-o", recordings[0]).returncode == 1


def test_the_command_names_a_file_that_is_no_recording(recordings, tmp_path):
    (other := tmp_path / "notes").write_text("not a recording")
    done = leaktop("diff", recordings[0], other)
    assert done.returncode == 1 and str(other) in done.stderr
