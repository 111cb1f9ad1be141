"""-v and --log-file."""

import os
import re
import subprocess

import pytest

from tests.support import LEAKTOP, ROOT, leaktop

LINE = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z (DEBUG|INFO|WARNING|ERROR) [\w.]+: ")
MARKER = "hunter2-marker"


def test_the_log_explains_a_failed_attach(root, build, start, tmp_path):
    target, log = start(build("family.c")), tmp_path / "log"
    without_bpf = ["setpriv", "--bounding-set=-bpf,-sys_admin,-perfmon"]
    command = [*without_bpf, *LEAKTOP, str(target.pid), "--log-file", log]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and not LINE.search(done.stderr)
    text = log.read_text()
    assert all(LINE.match(line) for line in text.splitlines())
    for fact in (
        os.uname().release,
        "CapEff",
        "TracerPid",
        "libc.so",
        "Operation not permitted",
        "libbpf: ",
    ):
        assert fact in text
    assert log.stat().st_mode & 0o777 == 0o600


def test_a_run_is_logged_without_its_arguments_or_environment(root, build, tmp_path):
    log, environment = tmp_path / "log", os.environ | {"PASSWORD": MARKER}
    command = ["sh", "-c", f"exec {build('family.c')}", MARKER]
    done = leaktop("-v", "run", "--log-file", log, "--", *command, input="", env=environment)
    assert done.returncode == 0, done.stderr
    for text in (log.read_text(), done.stderr):
        assert "starting the gate engine" in text and text.count("attached to") == 1
        assert MARKER not in text


def test_a_log_is_appended_to_but_no_other_file(tmp_path):
    log, other = tmp_path / "log", tmp_path / "rules"
    for _ in range(2):
        leaktop("--log-file", log, "report", tmp_path / "absent")
    assert log.read_text().count("command report") == 2
    other.write_text("leak:known\n")
    done = leaktop("report", tmp_path / "absent", "--log-file", other)
    assert done.returncode == 1 and "not a log" in done.stderr and other.read_text() == "leak:known\n"


def test_a_full_disk_ends_the_log_and_not_the_command():
    done = leaktop("mem", os.getpid(), "--tree", "--log-file", "/dev/full")
    assert done.returncode == 0 and done.stderr.count("the log file ends here") == 1


@pytest.mark.parametrize("command", ["report absent", "scan absent", "mem absent", "top absent -d 2"])
def test_a_closed_standard_output_gives_one_line(command):
    done = subprocess.run(
        ["sh", "-c", '"$@" >&-', "sh", *LEAKTOP, *command.split()], cwd=ROOT, capture_output=True, text=True
    )
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "standard output is closed" in line
