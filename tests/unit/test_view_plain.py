import json
import math

import pytest

from tests import sample_run as run
from tests.support import ROOT
from tracer.blind_spots import BlindSpot
from tracer.model import BlockGroup, Evidence, Frame, Reachability, Suppressed
from tracer.views.document import document, render_json
from tracer.views.evidence import meaning
from tracer.views.text import render_report, render_summary, render_table


def written(snapshot):
    return json.loads(render_json(document(snapshot)))


def summary(*sites, **changes):
    if sites:
        changes = {"sites": sites, "findings": (), **changes}
    return " ".join(render_summary(run.snapshot(**changes)).split())


def test_the_document_has_the_promised_fields():
    result = written(run.snapshot())
    assert result == document(run.snapshot())
    assert (result["schema"], result["engine"], result["seconds"], result["blind_spots"]) == (
        1,
        "gate",
        60,
        [],
    )
    assert (result["target"]["pid"], result["target"]["command"]) == (4242, "queued -f")
    assert [site["id"] for site in result["sites"]] == [1, 2, 3, 4, 5, 6]
    promised = {"kind": "heap", "allocator": "operator new", "verdict": "lost", "live_bytes": 30_000}
    promised |= {"live_blocks": 60, "bytes_per_second": 500, "exact": True, "stack_complete": True}
    assert promised.items() <= result["sites"][0].items()
    promised = {"function": "Digest::load(char const*)", "module": run.LIBRARY, "offset": 0x1234}
    promised |= {"file": "/src/digest.cpp", "line": 69, "language": "native"}
    assert promised.items() <= result["sites"][0]["frames"][1].items()
    assert result["findings"][0]["site_ids"] == [1, 2]


def test_a_rate_error_is_named_for_its_unit():
    heap, descriptors = (written(run.snapshot())["sites"][index] for index in (0, 3))
    assert (heap["bytes_per_second_error"], heap["blocks_per_second_error"]) == (10, None)
    assert (descriptors["bytes_per_second_error"], descriptors["blocks_per_second_error"]) == (None, 0.05)


def test_what_is_not_a_number_is_null():
    odd = run.CACHE._replace(rate_error=math.inf, bytes_error=math.nan, age=math.nan)
    snapshot = run.snapshot(sites=(odd,), findings=(), smallest_leak=math.inf)
    result = written(snapshot)
    assert result["smallest_leak_bytes_per_second"] is None
    assert result["sites"][0]["live_bytes_error"] is result["sites"][0]["mean_age_seconds"] is None
    assert "nan" not in render_summary(snapshot)


def test_the_summary_says_what_leaks_how_fast_and_until_when():
    text = summary()
    assert "2 growing, not proven to leak (+7.2 MB/h, +1,800 descriptors/h); 1 leak (+3.6 MB/h)" in text
    assert "the cgroup's limit is reached in about 10 h" in text
    assert "descriptors reach their limit of 1,024 in about 30 min" in text
    assert "1. LOST +3.6 MB/h (+/-2%): Digest::load in libqueue.so" in text
    for fact in (
        "digest.cpp:69",
        "kernel 6.1.0",
        f"b1d20 {run.LIBRARY}",
        "session_cache -> Node",
        "9618 (30)",
    ):
        assert fact in text


def test_growth_is_not_called_a_leak_and_an_unchecked_one_says_so():
    text = summary(run.CACHE._replace(reachability=None), scanned=None)
    assert "not proven" in text and "--scan" in text and "a leak." not in text


def test_files_count_towards_the_limit_only_if_their_descriptors_are_open():
    files = run.site(1, "poll", kind="file", allocator="fopen", verdict="lost", blocks_per_second=1.0)
    assert "descriptors reach" not in summary(files)
    assert "descriptors reach" in summary(files._replace(refers_to=(("/dev/null", 10),)))


def test_a_directory_stream_counts_towards_the_descriptor_limit():
    streams = run.site(1, "opendir", verdict="lost", blocks_per_second=1.0, refers_to=(("/etc", 10),))
    assert "descriptors reach" in summary(streams)


def test_a_clean_run_says_how_small_a_leak_it_could_have_seen():
    text = summary(run.TABLE)
    assert "No growth found in 1 site. This run could have seen a steady leak of 15 blocks" in text
    assert "heavy churn needed 36.0 kB an hour" in text
    assert "churn" not in summary(run.TABLE, smallest_leak=0.0)


@pytest.mark.parametrize(
    ("changes", "doubt"),
    [
        ({"sites": (), "smallest_leak": None}, "No verdict yet"),
        ({"sites": (), "blind_spots": (BlindSpot("dark", "No allocator was found."),)}, "but: 1 blind spot"),
        ({"sites": (run.YOUNG,)}, "No verdict yet"),
        ({"sites": (run.TABLE, run.YOUNG)}, "but: 1 of 2 sites undecided"),
        ({"blind_spots": (BlindSpot("dark", "12 stacks were dropped."),)}, "but: 1 blind spot"),
        ({"suppressed": (Suppressed("leak:x", 2, 9, 3),)}, "but: 2 sites suppressed"),
        ({"sites": (run.TABLE._replace(reachability=Reachability(70, 7, 2, 0)),)}, "77 B lost"),
    ],
)
def test_a_run_with_doubts_is_never_called_clean(changes, doubt):
    assert doubt in summary(run.TABLE, **changes)


def test_a_leak_that_has_paused_or_is_partly_referenced_is_not_overstated():
    leak = run.site(1, "f", verdict="lost", live_bytes=1000, bytes_per_second=100.0, age=5.0)
    assert "It keeps rising, and nothing points to its blocks" in summary(leak)
    leak = leak._replace(age=60.0, reachability=Reachability(500, 0, 5, 500))
    assert "has paused, and nothing points to some of its blocks" in summary(leak)


def test_old_samples_do_not_make_a_leak_that_scans_see_rising_paused():
    evidence = Evidence("scans", 6000, 60, 20, 0, 1e-6)
    leak = run.site(1, "f", verdict="lost", live_bytes=1000, bytes_per_second=100.0, age=60.0)
    assert "It has risen at this rate, and" in meaning(leak._replace(evidence=evidence))


def test_what_was_lost_before_the_attach_is_told_with_its_likely_origin():
    groups = (BlockGroup(None, 4104, 200, origin=1), BlockGroup("FILE", 472, 3))
    text = summary(lost_earlier=groups)
    assert (
        "822 kB lost before" in text
        and "200 x 4,104 B, likely from Digest::load 1.4 kB: 3 x 472 B FILE" in text
    )
    assert "but: 822 kB lost before" in summary(run.TABLE, lost_earlier=groups)
    assert written(run.snapshot(lost_earlier=groups))["lost_earlier"][0]["bytes"] == 820_800


def test_every_field_of_the_document_is_documented():
    def fields(value):
        if isinstance(value, dict):
            return {*value, *fields([item for key, item in value.items() if key != "versions"])}
        return {name for item in value for name in fields(item)} if isinstance(value, list) else set()

    full = run.scanned_snapshot(
        lost_earlier=(BlockGroup(None, 8, 1),), suppressed=(Suppressed("x", 1, 1, 1),)
    )
    manual = (ROOT / "docs" / "json.md").read_text("utf-8")
    assert {
        name for name in fields([document(full), document(run.snapshot())]) if f"`{name}`" not in manual
    } == set()


def test_the_summary_stays_short_but_keeps_the_python_line():
    deep = [*(f"f{depth}()" for depth in range(100)), Frame("read_log", None, None, "/x.py", 3, "python")]
    snapshot = run.snapshot(sites=[run.site(n, *deep, verdict="lost") for n in range(200)], findings=())
    text = render_summary(snapshot)
    assert len(text.splitlines()) < 90 and "read_log  x.py:3" in text and "and 192 more" in text
    assert render_report(snapshot).count("f99()") == 200


def test_the_table_leads_with_the_programs_own_function_and_counts_what_it_leaves_out():
    lines = [" ".join(line.split()) for line in render_table(run.snapshot(), rows=3).splitlines()]
    assert lines[-3:] == [
        "lost 30.0 kB 60 +1.8 MB/h 12 s Digest::load < queued+0x1234 < main",
        "growing 2.0 MB 5% 500 +7.2 MB/h 12 s Sessions::remember < main",
        "and 3 more sites with 9.0 MB",
    ]


@pytest.mark.parametrize(("error", "shown"), [(100, "+3.6 MB/h"), (900, "-")])
def test_a_table_leaves_out_a_rate_that_is_noise(error, shown):
    young = run.YOUNG._replace(bytes_per_second=1000, rate_error=error)
    assert f" 10 {shown} 0 s " in " ".join(render_table(run.snapshot(sites=(young,))).split())


@pytest.mark.parametrize("render", [render_table, render_summary, render_report])
def test_text_from_the_target_cannot_drive_the_terminal(render):
    text = render(run.hostile_snapshot()._replace(ended=run.HOSTILE))
    assert "\\x1b]0;owned" in text and text.replace("\n", "").isprintable()
    assert render(run.snapshot()).isascii()


@pytest.mark.parametrize(
    ("scan", "words"),
    [
        (Reachability(500, 0, 1, 20), "500 B lost, 20 B referenced."),
        (Reachability(500, 1500, 4, 0), "2.0 kB lost (1.5 kB of it indirectly), nothing referenced."),
        (Reachability(0, 700, 1, 0), "700 B lost (all of it indirectly), nothing referenced."),
        (
            Reachability(0, 0, 0, 9, ("cache[abi:cxx11]+16", "Node", "Node", "Node", "Leaf")),
            "nothing lost, 9 B referenced. Held by: cache+16 -> Node (x3) -> Leaf.",
        ),
    ],
)
def test_a_scan_is_told_in_plain_words(scan, words):
    assert f"At the last scan: {words}" in summary(run.CACHE._replace(reachability=scan))
