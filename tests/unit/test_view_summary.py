"""The summary can be mailed as it stands."""

import pytest

from tests import sample_run as run
from tracer.model import BlockGroup, Loss, Reachability
from tracer.views.text import render_report, render_summary


def words(snapshot, **options):
    return " ".join(render_summary(snapshot, **options).split())


def test_it_gives_the_stack_of_the_direct_loss_with_offsets_and_sizes():
    lost = {"verdict": "lost", "bytes_per_second": 10.0}
    part = run.site(1, "fill()", live_bytes=9000, reachability=Reachability(0, 9000, 10, 0), **lost)
    root = run.site(2, run.LOAD, live_bytes=640, reachability=Reachability(640, 0, 10, 0), **lost)
    text = words(run.snapshot(sites=(part, root), findings=(run.finding(part, root),)))
    assert "malloc of 64 B Digest::load digest.cpp:69 libqueue.so+0x1234 main queued+0x1234" in text
    assert "Lost with them: fill < main" in text


@pytest.mark.parametrize(
    ("age", "judgement"),
    [
        (15_000_000, "It has run for 174 days, and today's rate explains that part."),
        (86_400, "It has run for 24 h. Today's rate would need 174 days for that, so most came faster."),
        (100_000_000, "Today's rate needs only 174 days for that, so it was slower before."),
    ],
)
def test_it_says_what_has_piled_up_and_whether_the_rate_explains_it(age, judgement):
    snapshot = run.scanned_snapshot(findings=(run.UNTRACED,))
    snapshot = snapshot._replace(
        heap=run.HEAP._replace(losses=(Loss(None, 1000, 1_500_000),)),
        memory=snapshot.memory._replace(resident_bytes=1_600_000_000),
        growth=snapshot.growth._replace(process_seconds=age),
    )
    opening = words(snapshot).partition("1. LOST")[0]
    assert "Of its 1.6 GB, 1.5 GB is lost." in opening and judgement in opening


@pytest.mark.parametrize(("resident", "is_told"), [(100_000_000, True), (12_000_000, False)])
def test_free_space_is_named_where_it_is_much_of_the_process(resident, is_told):
    snapshot = run.scanned_snapshot()
    snapshot = snapshot._replace(
        heap=run.HEAP._replace(live_bytes=5_000_000, free_bytes=80_000_000, overhead_bytes=0),
        memory=snapshot.memory._replace(resident_bytes=resident, anonymous_bytes=resident),
    )
    opening = words(snapshot).partition("1. LOST")[0]
    assert ("Up to 80.0 MB of its resident memory is free space" in opening) == is_told
    assert ("`leaktop mem 4242`" in opening) == is_told


def test_with_scans_only_a_hoard_can_hide_in_churn():
    assert "a hoard was sure to show only from" in words(run.scanned_snapshot()._replace(blind_spots=()))
    assert "One amid" in words(run.scanned_snapshot()._replace(heap=run.HEAP._replace(scans=1)))


def test_old_losses_are_said_not_to_grow_only_once_scans_have_shown_it():
    def heading(verdict):
        heap = run.HEAP._replace(losses=(Loss(None, 64, 10, verdict),))
        return words(run.scanned_snapshot()._replace(heap=heap, lost_earlier=(BlockGroup(None, 64, 10),)))

    assert "or untraced, and not growing" in heading("steady")
    assert "not growing" not in heading("undecided")


def test_a_long_path_does_not_push_a_scripts_name_out_of_the_title():
    snapshot = run.snapshot()
    target = snapshot.target._replace(command=f"/usr/bin/python3 /{'deep/' * 20}poller.py")
    assert words(snapshot._replace(target=target)).startswith("leaktop: python3 .../poller.py (pid")


def test_a_few_old_losses_are_not_made_much_of():
    assert "Of its" not in words(run.scanned_snapshot(findings=()))


def test_the_report_has_the_account_of_growth():
    text = " ".join(render_report(run.scanned_snapshot()).split())
    assert "Measured growth, +12.6 MB/h: +11.2 MB/h the findings +1.4 MB/h unexplained" in text


def test_it_says_once_what_it_could_have_seen():
    text = words(run.scanned_snapshot())
    assert (
        text.count("could have seen")
        == words(run.snapshot(sites=(), findings=())).count("could have seen")
        == 1
    )


def test_a_rough_and_tiny_finding_is_only_counted():
    noise = run.site(9, "noise()", verdict="growing", bytes_per_second=3.0, rate_error=2.0)
    snapshot = run.snapshot(sites=(run.CACHE, noise), findings=(run.finding(run.CACHE), run.finding(noise)))
    assert "noise" not in words(snapshot) and "1 more, too small and rough to list" in words(snapshot)


def test_after_the_live_view_the_conclusion_comes_last():
    snapshot = run.snapshot()
    headline = render_summary(snapshot).splitlines()[1]
    lines = render_summary(snapshot, conclusion_last=True).splitlines()
    assert lines.count(headline) == 1 and headline in lines[-10:]
    assert any("Digest::load" in line for line in lines[-10:])
