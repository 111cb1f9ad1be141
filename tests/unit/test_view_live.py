import asyncio
import functools
from contextlib import asynccontextmanager

import pytest

from tests import sample_run as run
from tests.support import PATIENCE
from tracer.blind_spots import BlindSpot
from tracer.errors import LeaktopError, TargetGone
from tracer.model import BlockGroup, Cost, Frame, Site, Stack
from tracer.views.choice import Choice, Menu
from tracer.views.live.app import LiveView
from tracer.views.live.picker import Picker
from tracer.views.live.widgets import Canvas


def in_a_loop(test):
    @functools.wraps(test)
    def wrapper(*arguments, **options):
        asyncio.run(asyncio.wait_for(test(*arguments, **options), PATIENCE))

    return wrapper


class User:
    def __init__(self, pilot):
        self.pilot = pilot
        self.press = pilot.press

    def strips(self):
        canvas = self.pilot.app.query_one(Canvas)
        return [canvas.render_line(y) for y in range(canvas.size.height)]

    def lines(self):
        return [" ".join(strip.text.split()) for strip in self.strips()]

    def screen(self):
        return "\n".join(self.lines())

    def rows(self):
        lines = self.lines()
        first = next(y for y, line in enumerate(lines) if line.startswith(("VERDICT", "PID"))) + 1
        last = next(y for y, line in enumerate([*lines, ""]) if y >= first and line[:2] in ("", "──"))
        return lines[first:last]

    def selected(self):
        ends = ((strip.text, list(strip)[-1].style) for strip in self.strips())
        return next(text for text, style in ends if style and style.reverse)

    async def sees(self, text):
        while text not in self.screen():
            await asyncio.sleep(0.01)


@pytest.fixture(autouse=True)
def unicode_terminal(monkeypatch):
    monkeypatch.setattr("tracer.views.live.look.speaks_unicode", lambda: True)


@asynccontextmanager
async def using(app, size=(100, 30)):
    async with app.run_test(size=size) as pilot:
        yield User(pilot)


def viewing(source=None, size=(100, 30), save=None):
    return using(LiveView(source or run.Live(run.snapshot()), save, interval=0.02), size)


@in_a_loop
async def test_a_small_terminal_shows_all_that_matters():
    async with viewing(
        run.Live(run.snapshot(blind_spots=(BlindSpot("a", "A."), BlindSpot("b", "B.")))), (80, 24)
    ) as user:
        for fact in (
            "queued -f",
            "gate",
            "cost 1.2% (budget 2%)",
            "resident 40.0 MB",
            "sites +11.1 MB (92%)",
        ):
            assert fact in user.screen()
        assert "! blind spot: A. (+1 more, key i)" in user.lines()
        assert user.rows()[0] == "lost 60.0 kB 120 +3.6 MB/h ▂▃▃▄▅▆ ▸Digest::load (2 stacks)"
        assert user.rows()[1].startswith("growing 2.0 MB±5% 500 +7.2 MB/h")
        assert "digest.cpp:69" in user.screen()
        await user.press("i")
        assert user.lines()[:2] == ["! A.", "! B."]


@in_a_loop
async def test_a_cost_over_the_budget_is_said_in_words():
    async with viewing(run.Live(run.snapshot(cost=Cost(0.02, 0.5, 2)))) as user:
        assert "cost 4.0% (over budget 2%)" in user.screen()


@in_a_loop
async def test_tabs_group_the_same_sites_in_four_ways():
    async with viewing() as user:
        assert len(user.rows()) == 5
        await user.press("right")
        assert "Digest::load < on_command" in user.rows()[1]
        await user.press("2")
        assert len(user.rows()) == 6
        await user.press("tab")
        assert [(row.split()[1], row.split("▸")[1]) for row in user.rows()] == [
            ("60.0", "libqueue.so"),
            ("11.0", "queued"),
        ]
        await user.press("4", "right")
        assert [row.split("< ")[1] for row in user.rows()[1:3]] == ["on_command", "queued+0x1234"]
        await user.press("down", "left")
        assert len(user.rows()) == 5 and "Digest::load" in user.selected()


@in_a_loop
async def test_owners_are_a_tree_with_their_contents_and_stacks():
    async with viewing(run.Live(run.scanned_snapshot()), (120, 40)) as user:
        await user.press("5")
        cache, daemon, lost = user.rows()
        assert (
            cache.startswith("growing 8.0 MB 2,000 +7.2 MB/h") and "session_cache std::map of 2,000" in cache
        )
        assert daemon.startswith("growing 23.0 MB") and daemon.endswith("▸daemon")
        assert lost.endswith("(lost) -> Ticket, 48 B (some only probably)")
        assert "Sessions::remember" in user.screen()  # the stack that fills the selected owner
        await user.press("down", "right")
        assert [row.split()[1] for row in user.rows()[2:5]] == ["3.0", "20.0", "4.0"]
        assert user.rows()[4].endswith("(itself)")
        await user.press("left", "slash", *"jobs", "enter")
        assert len(user.rows()) == 2 and "jobs std::vector<> of 10,000 elements" in user.rows()[1]


@in_a_loop
async def test_the_tab_of_owners_says_how_to_get_them():
    async with viewing() as user:
        await user.press("5")
        assert "No scan has named the owners yet: press s." in user.screen()


@in_a_loop
async def test_findings_with_no_site_have_rows_details_and_a_baseline():
    source = run.Live(run.scanned_snapshot())
    async with viewing(source, (120, 40)) as user:
        names = [
            "blocks of Ticket",
            "session_cache, filled by Sessions::remember",
            "daemon -> names",
            "unexplained growth",
        ]
        assert all(name in row for name, row in zip(names, user.rows()))
        await user.press("down", "down", "enter")
        assert "No traced stack is known to make them" in " ".join(user.lines())
        chart = [line for line in user.lines() if "█" in line]
        assert chart[0].startswith("3.0 MB") and chart[-1].startswith("3.0 MB") and "██" not in chart[0][:20]
        await user.press("escape", "b")
        source.snapshot = run.scanned_snapshot(findings=(run.HOARD._replace(live_bytes=3_005_000),))
        await user.sees("growing +5.0 kB")


@in_a_loop
async def test_a_row_of_python_code_names_its_line():
    script = run.site(1, Frame("<module>", None, None, "/work/job.py", 6, "python"))
    async with viewing(run.Live(run.snapshot(sites=(script,), findings=()))) as user:
        assert user.rows()[0].endswith("<module> (job.py:6) < main")


@in_a_loop
async def test_order_and_filter():
    async with viewing() as user:
        await user.press("o")
        assert "load_config" in user.rows()[0]
        await user.press("o")
        assert "Sessions::remember" in user.rows()[0]
        await user.press("/", *"libq", "enter")
        assert len(user.rows()) == 1 and "filter: libq" in user.screen()
        await user.press("/", "/", "w", "enter")
        assert user.rows() == ["Nothing matches the filter."] and "filter: libq/w" in user.screen()
        await user.press("escape")
        assert len(user.rows()) == 5


@in_a_loop
async def test_details_have_the_stack_sizes_ages_and_holder():
    async with viewing(size=(140, 40)) as user:
        await user.press("enter")
        for fact in (
            "Sizes: 80 of 512 B, 40 of 640 B",
            "Ages: 40 under 10 s",
            "the last 60 s",
            "Stack 2 of 2",
        ):
            assert fact in user.screen()
        assert run.PUSH_BACK not in user.screen()
        await user.press("e")
        assert run.PUSH_BACK in user.screen() and "/src/digest.cpp:69" in user.screen()
        await user.press("q", "down")
        assert "session_cache" in user.screen()


@in_a_loop
async def test_pause_baseline_and_a_cursor_that_stays_with_its_row():
    source = run.Live(run.snapshot(sites=(run.TABLE, run.YOUNG), findings=()))
    async with viewing(source) as user:
        await user.press("down", "b", "p")
        grown = run.YOUNG._replace(live_bytes=1500, live_blocks=13)
        source.snapshot = source.snapshot._replace(seconds=61, sites=(grown, run.TABLE))
        source.progress = 0.5
        await user.sees("scanning 50%")
        assert "PAUSED" in user.screen() and "61 s" not in user.screen()
        await user.press("p")
        await user.sees("61 s")
        assert user.selected().split()[:4] == ["undecided", "+500", "B", "+3"]
        assert user.rows()[1].startswith("steady 0 B 0")


@in_a_loop
async def test_scan_and_save():
    saved = []

    def save(path):
        if path in saved:
            raise LeaktopError("it exists")
        saved.append(path)

    async with viewing(save=save) as user:
        await user.press("s")
        assert "scanning 25%" in user.screen()
        for answer in ("Saved x", "Not saved: it exists"):
            await user.press("w", "ctrl+u", "x", "enter")
            await user.sees(answer)
        await user.press("w", "escape")
    assert saved == ["x"]


@in_a_loop
async def test_the_end_of_a_scan_is_told_with_its_result():
    source = run.Live(run.snapshot(scanned=None))
    async with viewing(source, (80, 24)) as user:
        await user.press("s")
        source.progress = None
        source.snapshot = run.snapshot(lost_earlier=(BlockGroup(None, 100, 7),))
        await user.sees("Scanned these rows: 60.0 kB lost (20.0 kB of it indirectly), 2.0 MB referenced.")
        await user.sees("700 B lost before the attach")


@in_a_loop
async def test_help_opens_over_another_page_and_its_own_key_closes_it():
    async with viewing() as user:
        await user.press("enter", "right", "question_mark")
        assert user.lines()[0] == "Keys"
        await user.press("question_mark")
        assert len(user.rows()) == 5


@in_a_loop
async def test_the_column_of_the_order_is_marked():
    async with viewing() as user:
        for column in ("VERDICT", "LIVE", "GROWTH", "BLOCKS", "AGE"):
            headings = next(strip for strip in user.strips() if strip.text.startswith("VERDICT"))
            assert [segment.text for segment in headings if segment.style.reverse] == [column]
            await user.press("o")


@in_a_loop
async def test_a_live_view_ends_with_its_run_even_when_paused():
    source = run.Live(run.snapshot())
    async with viewing(source) as user:
        await user.press("p")
        source.snapshot = run.snapshot(ended="the target exited")
        while user.pilot.app.return_code is None:
            await asyncio.sleep(0.01)
    assert user.pilot.app.return_code == 0


@in_a_loop
async def test_a_recording_stays_open_and_says_what_it_cannot_do():
    async with viewing(run.Recorded(run.snapshot(ended="the target exited"))) as user:
        assert "o order" in user.screen() and "baseline" not in user.screen()
        await user.press("s")
        assert "cannot be scanned" in user.screen() and user.pilot.app.return_code is None


@in_a_loop
async def test_only_the_visible_rows_have_their_history_read():
    class Counting(run.Live):
        read = 0

        def history(self, site_id):
            self.read += 1
            return self.resident_history()

    sites = [run.TABLE._replace(id=number) for number in range(100_000)]
    async with viewing(source := Counting(run.snapshot(sites=sites, findings=()))) as user:
        await user.press("end")
        assert "100,000/100,000" in user.screen() and 0 < source.read < 100


@pytest.mark.parametrize(
    "snapshot",
    [
        run.hostile_snapshot(),
        run.snapshot(sites=(), findings=(), memory=None, growth=None, cost=None, seconds=0),
        run.snapshot(sites=(Site(0, Stack("heap", "malloc", (), False), 0, 0, exact=False),), findings=()),
    ],
    ids=["hostile", "empty", "frameless"],
)
@in_a_loop
async def test_every_page_at_any_size_is_printable(snapshot):
    async with viewing(run.Live(snapshot)) as user:
        for size, keys in (((200, 60), "e 3 right 4 right enter"), ((12, 3), "escape 1 i"), ((80, 24), "q")):
            await user.pilot.resize_terminal(*size)
            for key in keys.split():
                await user.press(key)
                assert all(
                    strip.text.isprintable() and strip.cell_length == size[0] for strip in user.strips()
                )
        assert ("\\x1b]0;owned\\x07[red]x[/]" in user.screen()) == (snapshot.engine == run.HOSTILE)


MASTER, STARTD, JOB = (
    Choice(1, "master", 10),
    Choice(2, "startd", None, parent=1),
    Choice(3, "job", 9, 1.0, "growing", 2),
)


@in_a_loop
async def test_the_picker_attaches_to_the_chosen_process_though_rows_move():
    rows = [MASTER, STARTD]
    async with using(picker := Picker(lambda: Menu(rows.copy()), 0.02, True)) as user:
        await user.press("down")
        rows.insert(0, JOB)
        await user.sees("3 9 B +3.6 kB/h growing job")
        await user.press("enter")
    assert picker.return_value == STARTD


@in_a_loop
async def test_the_picker_filters_and_may_be_left():
    async with using(picker := Picker(lambda: Menu([MASTER, JOB]), 60, True)) as user:
        await user.press("/", "j", "enter")
        assert user.rows() == ["3 9 B +3.6 kB/h growing job"]
        await user.press("escape", "escape")
    assert (picker.return_value, picker.return_code) == (None, 0)


@in_a_loop
async def test_the_picker_hands_back_a_failure_to_list():
    answers = [Menu([MASTER])]

    def rows():
        if not answers:
            raise TargetGone("gone")
        return answers.pop()

    async with using(picker := Picker(rows, 0.02, True)):
        while picker.return_code is None:
            await asyncio.sleep(0.01)
    assert isinstance(picker.failure, TargetGone)
