import json

import pytest

from tests.simulation import stack_of
from tests.support import leaktop
from tracer.analysis.compare import compare
from tracer.analysis.findings import group
from tracer.model import Frame, Site, Snapshot, Target
from tracer.store.writer import Writer

LOOP = ("loop", "main")


def run(*leaks, seconds=60.0, verdict="growing", error=0.02):
    """Each leak is a stack and its bytes a second."""
    sites = [
        Site(index, stack, int(rate * seconds), int(rate * seconds / 100), verdict=verdict)._replace(
            bytes_per_second=rate, rate_error=error * rate, blocks_per_second=rate / 100
        )
        for index, (stack, rate) in enumerate(leaks)
    ]
    return Snapshot(Target(1, "daemon"), "gate", 0.0, seconds, sites, group(sites))


def changes(old, new):
    return [(each.change, each.frames[0].function) for each in compare("old", old, "new", new).differences]


def rebuilt(stack):
    frames = (frame._replace(offset=frame.offset + 4096, module="/opt/v2/daemon") for frame in stack.frames)
    return stack._replace(frames=tuple(frames))


def test_rates_are_compared_and_not_totals():
    a, b, c, d, e = (stack_of(name, *LOOP) for name in "abcde")
    old = run((a, 500), (b, 500), (c, 500), (d, 500))
    new = run(*((rebuilt(s), rate) for s, rate in [(a, 520), (b, 1500), (c, 100), (e, 200)]), seconds=600)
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
    assert [change for change, _ in found] == ["new", "fixed"]


def stripped(offset, build, module):
    stack = stack_of(*LOOP)
    return run((stack._replace(frames=(Frame(None, module, offset, build_id=build), *stack.frames)), 500))


def test_unnamed_code_is_matched_by_offset_in_one_build_and_by_library_across_builds():
    old = stripped(0x10, "aa", "/lib/libutils_23_9.so")
    assert changes(old, stripped(0x99, "aa", "/lib/libutils_23_9.so")) == [("new", None), ("fixed", None)]
    (difference,) = compare("", old, "", stripped(0x99, "bb", "/opt/libutils_24_1.so")).differences
    assert difference.change == "unchanged" and "no name" in difference.note


def test_a_run_that_could_not_see_the_leak_does_not_call_it_fixed():
    slow = (stack_of("a", *LOOP), 1)
    assert changes(run(slow, seconds=3600), run(seconds=60)) == [("unconfirmed", "a")]
    assert changes(run(slow, seconds=3600), run(slow, seconds=3600, verdict="undecided")) == [
        ("unconfirmed", "a")
    ]
    assert changes(run(slow, seconds=3600), run(seconds=3600)) == [("fixed", "a")]


@pytest.fixture
def recordings(tmp_path):
    runs = {"clean": run(), "leaky": run((stack_of("evil\x1b[2J<b>", *LOOP), 500))}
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
