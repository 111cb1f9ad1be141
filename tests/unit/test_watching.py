"""The parts of `watch` that need no target: trends over simulated weeks, the folder, and the notices."""

import os

import numpy as np
import pytest

from tests import sample_run
from tracer.errors import LeaktopError
from tracer.model import Heap, Loss, Memory
from tracer.store import codec
from tracer.target.process import Identity
from tracer.target.table import read_entry
from tracer.views.exports.common import leak_rates
from tracer.watching.case import Case, brief, event_of, read_case
from tracer.watching.folder import Folder
from tracer.watching.investigation import with_earlier_findings
from tracer.watching.member import Member
from tracer.watching.notices import Notices
from tracer.watching.roster import Admission
from tracer.watching.trends import STILL, Levels, Trend, Trends

MINUTE, HOUR, DAY = 60, 3600, 86400
PATIENCE = 30 * MINUTE
LEAKY, NOISY, CYCLIC = (Identity(pid, 1) for pid in (1, 2, 3))
SAMPLE = brief(sample_run.snapshot())
LEAK, HOARD = (next(each for each in SAMPLE.findings if each.verdict == name) for name in ("lost", "growing"))


def growing(trends):
    return {identity for identity, trend in trends.judge(PATIENCE).items() if trend.verdict == "growing"}


def test_a_leak_that_begins_after_a_month_is_seen_within_hours_and_noise_is_not():
    trends, chance, began = Trends(), np.random.default_rng(1), 30 * DAY
    seen = {}
    for seconds in [*range(0, began - HOUR, 20 * MINUTE), *range(began - HOUR, began + 4 * HOUR, MINUTE)]:
        own = {
            LEAKY: max(seconds - began, 0) * 10e6 / HOUR + chance.uniform(0, 1e6),
            NOISY: chance.uniform(0, 50e6),
            CYCLIC: seconds % (10 * MINUTE) * 1e5,
        }
        trends.add(seconds, {identity: Levels(100e6 + size) for identity, size in own.items()})
        if seconds % (5 * MINUTE if seconds > began else 12 * HOUR) == 0:
            seen = dict.fromkeys(growing(trends), seconds - began) | seen
    assert list(seen) == [LEAKY] and PATIENCE / 2 <= seen[LEAKY] <= 2 * HOUR
    assert trends.judge(PATIENCE)[LEAKY].rising.own_bytes == pytest.approx(10e6 / HOUR, rel=0.15)


def test_a_newcomer_has_no_past_and_must_outlast_the_patience():
    trends = Trends()
    for minute in range(60):
        trends.add(minute * MINUTE, {NOISY: Levels(minute * 1e6)})
    assert growing(trends) == {NOISY}
    trends.forget(NOISY)
    for minute in range(40):  # it gets the other's columns
        trends.add((60 + minute) * MINUTE, {LEAKY: Levels(1e9, descriptors=minute)})
        assert growing(trends) == ({LEAKY} if minute >= 30 else set())
    assert trends.judge(PATIENCE)[LEAKY].rising == pytest.approx((0, 0, 1 / MINUTE))


def test_trends_go_on_after_a_restart_but_not_after_a_boot():
    trends = Trends()
    for minute in range(35):
        trends = Trends.restored(trends.saved("boot"), "boot")
        trends.add(minute * MINUTE, {NOISY: Levels(5e6), LEAKY: Levels(minute * 1e6)})
    assert growing(trends) == {LEAKY}
    assert not Trends.restored(trends.saved("boot"), "another").since


def case_of(*findings, **fields):
    result = SAMPLE._replace(findings=findings)
    case = Case("20260101T000000Z-queued-7", "boot", 7, 1, 0, "queued", "it grew", 0, 3000, result=result)
    return case._replace(**{"is_finished": True, "updated": 600, **fields})


def member_with(case=None, rate=3000.0):
    member = Member(Admission(read_entry(os.getpid()), None, True, True), PATIENCE)
    member.trend = Trend("growing", rate, Levels(rate), PATIENCE) if rate else STILL
    if case:
        member.take(case)
    return member


def first_wish(member):
    moments = (600 + hours * HOUR / 2 for hours in range(24 * 30))
    return next(((now - 600) / HOUR for now in moments if member.wants_a_look(now)), None)


def test_what_is_explained_is_looked_at_more_and_more_rarely_unless_it_changes():
    assert [first_wish(member_with(case_of(LEAK, repeats=n))) for n in (0, 1, 2, 3, 99)] == [
        2,
        8,
        32,
        128,
        168,
    ]
    assert first_wish(member_with(case_of(HOARD, repeats=3), rate=9000)) == 0.5
    assert first_wish(member_with(case_of(HOARD), rate=0)) is None
    assert first_wish(member_with(case_of(LEAK), rate=0)) == 2, "or its rate would stand for ever"
    assert (first_wish(member_with()), first_wish(member_with(rate=0))) == (0, None)


def test_a_near_limit_overrides_the_patience():
    member = member_with(rate=0)
    member.short_trend = Trend("growing", 1e6, Levels(1e6), 20)
    for room, wish in ((300_000_000, 0), (3_000_000_000, None)):
        member.limits = Memory(0, 0, 0, 0, rooms=(("cgroup", room),))
        assert first_wish(member) == wish


def test_a_hoard_lapses_with_the_growth_and_a_leak_stands():
    def rates(measured):
        return leak_rates(member_with(case_of(LEAK, HOARD), measured).standing(700, 1e9, False))

    assert rates(3000) == {"lost": 1000, "growing": 2000}
    assert rates(1100) == rates(0) == {"lost": 1000, "growing": 0}


def test_a_failed_look_does_not_wipe_out_a_proof():
    member = member_with(case_of(LEAK))
    member.take(case_of(failure="Its worker was killed."))
    assert member.verdict == "lost"
    member.take(case_of())
    assert member.verdict == "growing"


def test_a_cache_that_is_filling_raises_no_alert():
    trickle = LEAK._replace(bytes_per_second=10.0)
    assert [event_of(case_of(*each)) for each in ([HOARD], [trickle, HOARD], [])] == [None] * 3
    assert event_of(case_of(LEAK, HOARD)) == event_of(case_of(trickle, measured_rate=20)) == "leak"
    assert event_of(case_of(HOARD, updated=2 * HOUR)) == event_of(case_of(HOARD, is_urgent=True)) == "hoard"
    assert event_of(case_of(failure="It cannot be read.")) == "grows"


def test_a_leak_at_rest_is_measured_from_the_last_investigation():
    def with_lost(blocks):
        return SAMPLE._replace(findings=(), heap=Heap(1, 0, 0, losses=(Loss(None, 1000, blocks),)))

    earlier = case_of(result=with_lost(1000)._replace(findings=(LEAK,)))
    (again,) = with_earlier_findings(with_lost(3000), earlier, now=2600).findings
    assert (again.verdict, again.bytes_per_second, again.frames) == ("lost", 1000, LEAK.frames)
    assert (
        earlier.name in again.note and not with_earlier_findings(with_lost(1001), earlier, now=2600).findings
    )


def test_a_case_is_read_back_and_a_damaged_one_is_passed_over(tmp_path):
    folder, case = Folder(tmp_path), case_of(LEAK, HOARD)
    folder.store(case)
    for day, damage in enumerate(["", "[]", '{"pid": "x"}', codec.dumps(case), "\0\xff"], 2):
        (tmp_path / f"2026010{day}T000000Z-queued-7.case").write_text(damage)
    assert list(folder.cases()) == [case] == [read_case(codec.dumps(case))]


def test_the_folder_loses_its_oldest_cases_and_nothing_of_anyone_elses(tmp_path):
    names = [f"2026010{day}T000000Z-queued-7" for day in range(1, 6)]
    for name in (*(f"{name}{end}" for name in names for end in (".txt", ".leaktop")), "mine.leaktop"):
        (tmp_path / name).write_bytes(bytes(1 << 16))

    def left():
        return sorted({path.stem for path in tmp_path.iterdir()})

    assert Folder(tmp_path).prune(6 << 16, valued={names[0]}, current=names[4])
    assert left() == [names[0], names[3], names[4], "mine"]
    assert not Folder(tmp_path).prune(1000, valued={names[0]}, current=names[4])
    assert left() == [names[4], "mine"]


def test_a_folder_serves_one_watch(tmp_path):
    with Folder(tmp_path / "new").claimed(), pytest.raises(LeaktopError, match="Another"):
        Folder(tmp_path / "new").claimed().__enter__()
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o700


def test_the_admins_command_gets_the_targets_text_as_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    told, name = [], "$(touch x); `touch y`\n\x1b"
    notices = Notices('printf %s "$LEAKTOP_PROCESS" >name; cat >body; exit 7', told.append)
    notices.alert("leak", "headline", {"process": name}, "~!touch z")
    notices.close()
    assert sorted(os.listdir()) == ["body", "name"] and "status 7" in told[-1]
    assert (tmp_path / "name").read_text() == r"$(touch x); `touch y`\n\x1b"
    assert (tmp_path / "body").read_text() == "headline\n\n ~!touch z\n"
