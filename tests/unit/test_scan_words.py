from tracer.model import BlockGroup, Owner, Snapshot, Target
from tracer.scan_result import Effort, Scan
from tracer.views.layout import wrapped
from tracer.views.scan import render_scan


def scanned(lost_blocks, pause=0.002):
    live, lost, held = BlockGroup(None, 24, 1000), BlockGroup(None, 24, lost_blocks), 1000 - lost_blocks
    owners = (Owner(("table",), 24 * held, held),)
    scan = Scan((), Effort(longest_pause=pause), census=(live,), lost=(lost,), owners=owners)
    snapshot = Snapshot(Target(7, "daemon", "host"), "scan", 0.0, 1.0, (), heap=scan.as_heap(0.5))
    return render_scan(snapshot, scan, rows=5)


def test_it_says_how_much_of_the_heap_is_lost():
    assert "30% of the heap in use is lost." in scanned(300)
    assert "Less than 1% of the heap in use is lost." in scanned(1)


def test_a_short_pause_is_not_shown_as_none():
    assert "longest pause 0.032 ms" in scanned(1, pause=0.000032)
    assert "longest pause 2.0 ms" in scanned(1)


def test_a_command_is_never_split_over_lines():
    for words in range(40):
        assert any(
            "`leaktop top 7 --scan`" in line for line in wrapped("a " * words + "`leaktop top 7 --scan`")
        )
