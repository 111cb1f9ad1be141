import json
import os
import re
import subprocess
from contextlib import closing
from datetime import datetime, timezone

import pytest

from tests import sample_run
from tests.simulated_run import DAY, LEAK_RATE, SimulatedRun
from tests.support import LEAKTOP, ROOT, functions, leaktop, require_tool
from tests.terminal import Terminal
from tracer.blind_spots import BlindSpot
from tracer.errors import LeaktopError
from tracer.model import Frame
from tracer.store import tables
from tracer.store.recording import open_recording
from tracer.store.writer import Writer, save
from tracer.views.document import document


def report(*arguments, status=0):
    done = leaktop("report", *arguments)
    assert done.returncode == status, done.stderr
    return done


def reported(*arguments):
    return json.loads(report(*arguments, "--format", "json").stdout)


def write(path, snapshots):
    writer = Writer(path)
    for snapshot in snapshots:
        writer.add(snapshot)
        writer.wait()
    writer.close()
    return path


@pytest.fixture
def sample(tmp_path):
    return write(
        tmp_path / "sample",
        [sample_run.snapshot(ended="it exited", blind_spots=(BlindSpot("dark", "Dark."),))],
    )


@pytest.fixture(scope="module")
def stopped_leak(tmp_path_factory):
    """Leaks 100 bytes a second for an hour, and nothing for the next."""

    def moment(seconds):
        held = 100 * min(seconds, 3600)
        verdict = "growing" if seconds <= 3600 else "steady"
        site = sample_run.site(1, "leak", live_bytes=held, live_blocks=held // 100, verdict=verdict)
        return sample_run.snapshot(seconds=float(seconds), sites=(site,), findings=())

    return write(tmp_path_factory.mktemp("range") / "stopped", map(moment, range(60, 7201, 60)))


def test_the_json_is_that_of_the_run(sample):
    done = report(sample, "--format", "json")
    assert json.loads(done.stdout) == document(open_recording(sample).latest()) and not done.stderr
    assert "Digest::load" in report(sample, "--fail-on-leak", status=3).stdout


def test_a_format_with_no_room_for_blind_spots_has_them_on_standard_error(sample):
    assert report(sample, "--format", "folded").stderr == "blind spot: Dark.\n"


def test_a_range_is_judged_by_itself(stopped_leak):
    (site,) = reported(stopped_leak, "--until", "50m")["sites"]
    assert (site["verdict"], site["live_bytes"]) == ("growing", 300_000)
    assert site["bytes_per_second"] == pytest.approx(100, rel=0.05)
    (site,) = reported(stopped_leak, "--since", "-50m")["sites"]
    assert (site["verdict"], site["live_bytes"]) == ("steady", 360_000)
    report(stopped_leak, "--since", "10m", "--until", "50m", "--fail-on-leak", status=3)
    report(stopped_leak, "--fail-on-leak")


def test_a_limit_may_be_a_time_of_day(stopped_leak):
    moment = datetime.fromtimestamp(sample_run.snapshot().started + 1200, timezone.utc)
    assert reported(stopped_leak, "--until", f"{moment:%FT%TZ}")["seconds"] == 1200
    assert reported(stopped_leak, "--until", f"{moment.astimezone():%F %T}")["seconds"] == 1200


def test_a_bad_range_is_explained(stopped_leak):
    assert "no sample in that range" in report(stopped_leak, "--since", "3h", status=1).stderr
    assert "not a time" in report(stopped_leak, "--since", "noon", status=2).stderr


def test_a_saved_view_takes_since_but_not_until(tmp_path):
    save(sample_run.Recorded(sample_run.snapshot()), path := tmp_path / "saved")
    assert open_recording(path, since=10).history(sample_run.CACHE.id).seconds[0] == 10
    with pytest.raises(LeaktopError, match="saved from the live view"):
        open_recording(path, until=30)


def test_module_keeps_the_stacks_and_findings_through_it(sample):
    result = reported(sample, "--module", "libqueue")
    assert [site["id"] for site in result["sites"]] == result["findings"][0]["site_ids"] == [1, 2]
    assert "passes through 'libabsent'" in reported(sample, "--module", "libabsent")["blind_spots"][-1]


@pytest.mark.parametrize("dialect", ["lsan", "valgrind"])
def test_written_suppressions_silence_the_run(tmp_path, dialect):
    leak = sample_run.site(1, "leak", verdict="growing", bytes_per_second=1.0)
    path = write(tmp_path / "run", [sample_run.snapshot(sites=(leak,), findings=(sample_run.finding(leak),))])
    report(path, "--format", f"{dialect}-suppressions", "-o", rules := tmp_path / "rules")
    assert reported(path, "--suppressions", rules, "--fail-on-leak")["suppressed"][0]["live_bytes"] == 1000


def test_debug_files_give_a_stripped_trace_its_lines(tmp_path):
    require_tool("gcc")
    (tmp_path / "app.c").write_text("int\nmain(void) { return 0; }\n")
    (symbols := tmp_path / "debug" / ".build-id" / "ab").mkdir(parents=True)
    build_id, program = "ab" + "12" * 19, symbols / f"{'12' * 19}.debug"
    subprocess.run(
        ["gcc", "-g", f"-Wl,--build-id=0x{build_id}", tmp_path / "app.c", "-o", program], check=True
    )
    address = int(re.search(r"(\w+) T main", subprocess.check_output(["nm", program], text=True))[1], 16)
    site = sample_run.site(1, Frame(None, "/opt/absent/app", address + 1, build_id=build_id))
    path = write(tmp_path / "run", [sample_run.snapshot(sites=(site,), findings=())])
    assert functions(reported(path)["sites"][0])[0] == "?"
    frame = reported(path, "--debug-dir", tmp_path / "debug")["sites"][0]["frames"][0]
    assert (frame["function"], os.path.basename(frame["file"]), frame["line"]) == ("main", "app.c", 2)


def test_output_never_replaces_a_recording(sample):
    assert "which this command reads" in report(sample, "-o", sample, status=1).stderr
    assert "No such file" in report(sample, "-o", sample.parent / "missing" / "out", status=1).stderr
    assert reported(sample)["sites"]


def test_a_recording_opens_in_the_interactive_view(sample):
    assert "needs a terminal" in report(sample, "-i", status=2).stderr
    require_tool("tmux")
    with closing(Terminal(sample.parent)) as terminal:
        terminal.run(*LEAKTOP, "report", sample, "-i")
        terminal.wait_for("Digest::load")
        terminal.press("q")
        terminal.wait_for("ready:")


def test_a_closed_pipe_ends_it_quietly(sample):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*LEAKTOP, "report", sample], cwd=ROOT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


def test_thirty_days_stay_within_the_limits(tmp_path, monkeypatch):
    """At a twentieth of the size; scripts/bench/store.py does it in full."""
    monkeypatch.setattr(tables, "MOST_SAMPLE_BYTES", tables.MOST_SAMPLE_BYTES // 20)
    writer = Writer(path := tmp_path / "month")
    SimulatedRun(5000 // 20).record(writer, 30 * DAY, steps=900)
    writer.close()
    assert path.stat().st_size < 50e6 / 20
    seconds, held = open_recording(path).history(0)
    assert seconds[0] < DAY / 10 and seconds[-1] == 30 * DAY and 300 < len(seconds) < 900
    assert list(held) == [int(LEAK_RATE * moment) for moment in seconds]
    (leak,) = open_recording(path, since=10 * DAY, until=20 * DAY).latest().findings
    assert leak.bytes_per_second == pytest.approx(LEAK_RATE, rel=0.02)
