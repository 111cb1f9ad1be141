"""No command destroys a file, leaves half of one, or lets another user choose where root writes."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import sqlite3
import subprocess
import termios
from contextlib import closing

import pytest

from tests import sample_run
from tests.support import (
    LEAKTOP,
    PATIENCE,
    ROOT,
    Child,
    Tracer,
    leaktop,
    read_line,
    total,
    wait_for_upkeep,
    wait_until,
)
from tracer.errors import LeaktopError
from tracer.files import writing
from tracer.store.recording import open_recording
from tracer.store.writer import Writer

GOOD = ROOT / "tests" / "releases" / "0.1.0" / "old.leaktop"
STRANGER, CALLER = 65534, 4321
SUDO = {"SUDO_UID": str(CALLER), "SUDO_GID": str(CALLER + 1)}


@pytest.fixture(autouse=True)
def without_sudo(monkeypatch):
    for name in SUDO:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def good(tmp_path):
    return shutil.copy(GOOD, tmp_path / "good.leaktop")


@pytest.fixture
def target(root, build, start):
    return start(build("recorded.c"))


def refused(*arguments, status=1):
    done = leaktop(*arguments)
    assert done.returncode == status and "attached" not in done.stderr, done.stderr
    return done.stderr


def mode_and_owner(path):
    status = path.stat()
    return status.st_mode & 0o777, status.st_uid, status.st_gid


def plant(link, destination, user=STRANGER):
    link.symlink_to(destination)
    os.lchown(link, user, user)
    return link


def moment(seconds):
    site = sample_run.site(7, "leak", live_bytes=100 * seconds)
    return sample_run.snapshot(seconds=float(seconds), sites=(site,), findings=())


def commit(writer, seconds):
    writer.add(moment(seconds))
    writer.wait()
    return writer.problem


def history(path):
    return list(open_recording(path).history(7).values)


@pytest.mark.parametrize("option", ["--textfile", "--classad", "--log-file"])
def test_other_output_never_replaces_a_recording(target, good, option):
    assert "is a recording" in refused("top", target.pid, "-d", "1", option, good, "--force")
    assert good.read_bytes() == GOOD.read_bytes()


def test_a_report_replaces_another_recording_only_by_force(good, tmp_path):
    other = shutil.copy(good, tmp_path / "other")
    assert "--force" in refused("report", good, "-o", other)
    assert other.read_bytes() == GOOD.read_bytes()
    assert leaktop("report", good, "-o", other, "--force").returncode == 0
    assert "submit_job" in other.read_text()


def test_two_outputs_in_one_file_are_refused_however_they_are_spelled(target, tmp_path):
    (tmp_path / "here").symlink_to(".")
    run = tmp_path / "run"
    for first, second in (("-o", "--textfile"), ("--textfile", "--classad"), ("-o", "--log-file")):
        assert "would both write" in refused("top", target.pid, first, run, second, tmp_path / "here/run")
        run.unlink(missing_ok=True)
    assert "would both write" in refused("top", target.pid, "-o", run, "--classad", f"{run}-journal")
    with run.open("w") as redirected:
        command = [*LEAKTOP, "top", str(target.pid), "-o", run, "--force"]
        done = subprocess.run(command, cwd=ROOT, stdout=redirected, stderr=subprocess.PIPE, timeout=PATIENCE)
    assert done.returncode == 1 and b"standard output" in done.stderr


def test_nothing_replaces_an_input(target, good, tmp_path):
    (rules := tmp_path / "rules").write_text("leak:submit_job\n")
    (script := tmp_path / "script.sh").write_text("true\n")
    os.link(good, second_name := tmp_path / "second")
    for command in (
        ("report", good, "--suppressions", rules, "--format", "lsan-suppressions", "-o", rules),
        ("report", good, "-o", second_name, "--force"),
        ("diff", GOOD, good, "-o", good, "--force"),
        ("top", target.pid, "--suppressions", rules, "-o", rules, "--force"),
        ("record", target.pid, "--suppressions", rules, "--textfile", rules),
        ("run", "--classad", script, "--", "sh", script),
    ):
        assert "which this command reads" in refused(*command)
    assert (rules.read_text(), script.read_text()) == ("leak:submit_job\n", "true\n")
    assert good.read_bytes() == GOOD.read_bytes()


@pytest.mark.parametrize(
    ("format_name", "name"), [("html", "x.HTML"), ("json", "x.json"), ("pprof", "x.pb.gz")]
)
def test_a_recording_may_not_be_named_like_the_format(target, tmp_path, format_name, name):
    assert f"> {tmp_path / name}" in refused(
        "top", target.pid, "--format", format_name, "-o", tmp_path / name, status=2
    )
    assert not os.listdir(tmp_path)


def test_a_full_disk_leaves_the_old_report(root, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16k", "none", tmp_path], check=True)
    try:
        (report := tmp_path / "report").write_text("old")
        assert "No space left" in refused("report", GOOD, "--format", "html", "-o", report)
        assert report.read_text() == "old" and os.listdir(tmp_path) == ["report"]
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_devices_and_pipes_are_written_to_and_stay(tmp_path):
    expected = leaktop("report", GOOD).stdout
    assert leaktop("report", GOOD, "-o", "/dev/stdout").stdout == expected
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as appended:
        writing.write(f"/dev/fd/{appended.fileno()}", b"later\n")
    assert log.read_text() == "earlier\nlater\n"

    os.mkfifo(fifo := tmp_path / "fifo")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        writing.write(fifo, b"through")
        assert reader.read() == b"through" and fifo.is_fifo()
    ours, theirs = pty.openpty()
    writing.write(os.ttyname(theirs), b"shown")
    assert os.read(ours, 100) == b"shown"
    os.close(ours), os.close(theirs)


def test_root_follows_its_own_link_and_its_callers(root, tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (link := tmp_path / "latest").symlink_to("real/../real/report")
    writing.write(link, b"first")
    assert link.is_symlink() and (tmp_path / "real/report").read_text() == "first"
    for name, value in SUDO.items():
        monkeypatch.setenv(name, value)
    writing.write(plant(tmp_path / "mine", "real", CALLER) / "report", b"second")
    assert link.read_text() == "second"
    (tmp_path / "circle").symlink_to("circle")
    with pytest.raises(LeaktopError, match="Too many levels"):
        writing.write(tmp_path / "circle", b"")


def test_root_follows_no_link_of_another_user(target, tmp_path):
    (protected := tmp_path / "protected").mkdir()
    (precious := protected / "precious").write_text("precious")
    (tmp_path / "ours").symlink_to("to-file")
    paths = (
        plant(tmp_path / "to-file", precious),
        plant(tmp_path / "to-nothing", protected / "new"),
        plant(tmp_path / "to-directory", protected) / "precious",
        tmp_path / "ours",
    )
    for path in paths:
        for attempt in (
            lambda to: writing.write(to, b"x"),
            lambda to: writing.open_log(to, re.compile(b"")),
            lambda to: Writer(to, True),
        ):
            with pytest.raises(LeaktopError, match="belongs to another user"):
                attempt(path)
    assert "another user" in refused("report", GOOD, "-o", paths[0])
    assert "another user" in refused("top", target.pid, "--textfile", paths[2])
    assert precious.read_text() == "precious" and os.listdir(protected) == ["precious"]


def test_a_pipe_that_another_user_left_in_a_shared_place_gets_nothing(root, tmp_path):
    tmp_path.chmod(0o1777)
    os.mkfifo(fifo := tmp_path / "report")
    os.chown(fifo, STRANGER, STRANGER)
    with pytest.raises(LeaktopError, match="another user"):
        writing.write(fifo, b"private")


def test_a_recording_in_another_users_directory_cannot_be_led_elsewhere(root, tmp_path):
    theirs, protected = tmp_path / "theirs", tmp_path / "protected"
    (theirs / "logs").mkdir(parents=True), protected.mkdir()
    os.chown(theirs, STRANGER, STRANGER)
    writer = Writer(path := theirs / "logs" / "run")
    assert commit(writer, 10) is None
    (theirs / "logs").rename(theirs / "moved")
    link = plant(theirs / "logs", protected)
    assert "another user" in commit(writer, 20) and not os.listdir(protected)
    link.unlink(), (theirs / "moved").rename(theirs / "logs")
    writer.close(moment(30))
    assert history(path) == [1000, 2000, 3000] and os.listdir(path.parent) == ["run"]


def test_a_journal_that_another_user_left_is_not_used(root, tmp_path):
    tmp_path.chmod(0o1777)
    writer = Writer(path := tmp_path / "run")
    assert commit(writer, 10) is None
    with (tmp_path / "run-journal").open("w+b") as planted:
        os.fchown(planted.fileno(), STRANGER, STRANGER)
        assert commit(writer, 20) is None and planted.read() == b""
    writer.close()
    assert history(path) == [1000, 2000] and os.listdir(tmp_path) == ["run"]


def test_a_recording_that_is_deleted_comes_back_but_takes_no_other_files_place(tmp_path):
    writer = Writer(path := tmp_path / "run")
    commit(writer, 10)
    path.unlink()
    path.write_text("another's")
    assert "taken its place" in commit(writer, 20) and path.read_text() == "another's"
    path.unlink()
    writer.close(moment(30))
    assert history(path) == [1000, 2000, 3000]


def test_private_files_go_to_who_called_sudo_and_metrics_stay_readable(target, tmp_path):
    names = ("run", "log", "report", "run.prom", "run.ad", "report.prom")
    recording, log, report, textfile, ad, metrics = (tmp_path / name for name in names)
    report.write_text("readable by all")
    options = {"env": os.environ | SUDO, "umask": 0o077}
    files = ("-o", recording, "--textfile", textfile, "--classad", ad, "--log-file", log)
    leaktop("record", target.pid, "-d", "1", *files, **options)
    leaktop("report", recording, "--format", "prometheus", "-o", metrics, **options)
    leaktop("report", recording, "-o", report, **options | {"umask": 0})
    assert {mode_and_owner(path) for path in (recording, log, report)} == {(0o600, CALLER, CALLER + 1)}
    assert {mode_and_owner(path) for path in (textfile, ad, metrics)} == {(0o644, 0, 0)}


def test_a_reader_that_never_lets_go_costs_the_run_nothing(target, children, tmp_path):
    path = tmp_path / "run"
    children.append(tracer := Tracer("record", target.pid, "-o", path, "--scan", "--format", "json"))
    tracer.wait_for("attached")
    with closing(sqlite3.connect(path, PATIENCE)) as reader:
        wait_until(lambda: reader.execute("SELECT * FROM samples").fetchall(), "a sample")
        reader.execute("BEGIN")
        before = reader.execute("SELECT * FROM samples").fetchall()
        assert target.ask("keep") == "ok"
        tracer.finish()
        assert reader.execute("SELECT * FROM samples").fetchall() == before
        result = json.loads(leaktop("report", path, "--format", "json").stdout)
    assert result["ended"] and result["scanned_at_seconds"] and total(result, "keep_small") == 2100
    assert "warning" not in tracer.messages and os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize("how", ["hangup", "no signal", "no working directory"])
def test_the_run_is_saved_when_its_terminal_goes_away(target, tmp_path, how):
    work, home = tmp_path / "work", tmp_path / "home"
    work.mkdir(), home.mkdir()
    ours, theirs = pty.openpty()
    # Only a terminal that controls the process sends it SIGHUP.
    command = ["setsid", *["--ctty"] * (how != "no signal"), *LEAKTOP, "top", str(target.pid)]
    environment = os.environ | {"HOME": str(home), "TERM": "xterm", "PYTHONPATH": str(ROOT)}
    view = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=work, env=environment)
    try:
        shown = b""
        while b"leak\x1b" not in shown and b"leak " not in shown:  # the function's row
            shown += os.read(ours, 1 << 16)
        assert not termios.tcgetattr(theirs)[3] & termios.ICANON, "the live view has the terminal"
        if how == "no working directory":
            work.rmdir()
        os.close(ours)
        assert view.wait(PATIENCE) == 0
    finally:
        os.close(theirs)
        with contextlib.suppress(ProcessLookupError):
            view.send_signal(signal.SIGKILL)
    (saved,) = (home if how == "no working directory" else work).iterdir()
    result = json.loads(leaktop("report", saved, "--format", "json").stdout)
    assert result["ended"] and total(result, "leak") > 0 and mode_and_owner(saved)[0] == 0o600


def test_under_nohup_the_run_outlasts_its_terminal(target, children):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "nohup", *LEAKTOP, "top", target.pid, "--format", "json"]
    children.append(tracer := Child(command, cwd=ROOT, stdin=theirs, stderr=subprocess.PIPE))
    while not read_line(tracer.stderr).startswith("attached"):
        assert tracer.poll() is None
    os.close(ours), os.close(theirs)
    tracer.send_signal(signal.SIGHUP)  # as the shell does to its jobs
    wait_for_upkeep(tracer, 20)
    assert tracer.poll() is None and target.ask("keep") == "ok"
    tracer.terminate()
    assert total(json.loads(tracer.communicate(timeout=PATIENCE)[0]), "keep_small") == 2100
