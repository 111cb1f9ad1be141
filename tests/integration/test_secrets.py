"""A marker in a target's arguments, environment and heap appears in no output, unless the user asks."""

import base64
import contextlib
import gzip
import json
import os
import re
import sqlite3
import subprocess
import sys
import urllib.request
import zlib

import pytest
from click.testing import CliRunner

from tests.support import LEAKTOP, PATIENCE, ROOT, Tracer, leaktop, require_tool, wait_until
from tests.terminal import Terminal
from tracer.cli import COMMANDS
from tracer.cli import leaktop as commands
from tracer.views import formats

MARKER = "s3cr3tMARK"  # short enough to fit in a process's name
ENVIRONMENT = os.environ | {"TOKEN": MARKER}
RELEASE = ROOT / "tests" / "releases" / "0.1.0"
REPORT_FORMATS = (*formats.FORMATS, "lsan-suppressions", "valgrind-suppressions")


def opened_up(content):
    """The content, and all that is packed inside it, however deep."""
    yield content
    parts = [base64.b64decode(text) for text in re.findall(rb"(?<![\w+/])H4sI[\w+/\n]+=*", content)]
    if content.startswith(b"\x1f\x8b"):
        parts.append(gzip.decompress(content))
    for part in parts:
        yield from opened_up(part)


def blobs_of(recording):
    with contextlib.closing(sqlite3.connect(recording)) as database:
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        values = [
            value for table in tables for row in database.execute(f"SELECT * FROM {table}") for value in row
        ]
    return [zlib.decompress(value) for value in values if isinstance(value, bytes)]


def holds(content, marker=MARKER):
    spellings = (marker.encode(), marker.encode().hex().encode())
    return any(spelling in part for part in opened_up(content) for spelling in spellings)


def files_with_marker(directory):
    def contents(path):
        return [path.read_bytes(), *(blobs_of(path) if path.suffix == ".leaktop" else ())]

    return [path.name for path in directory.iterdir() if path.is_file() and any(map(holds, contents(path)))]


def output_of(*arguments, statuses=(0,)):
    command = [*LEAKTOP, *map(str, (arguments[0], "-v", *arguments[1:]))]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, timeout=PATIENCE, **streams)
    assert done.returncode in statuses and b"Traceback" not in done.stdout, done.stdout
    return done.stdout


def in_this_process(*arguments):
    """Starting leaktop for each format would take ten times as long."""
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout_bytes


def every_report(old, new):
    reports = {name: in_this_process("report", old, "--format", name) for name in REPORT_FORMATS}
    diffs = {
        f"diff {name}": in_this_process("diff", old, new, "--format", name)
        for name in ("text", "json", "html")
    }
    return reports | diffs


@pytest.fixture
def secretive(root, build, start):
    return lambda *arguments: start(build("secretive.c"), MARKER, *arguments, env=ENVIRONMENT)


def test_the_marker_is_in_no_output_of_any_command(secretive, build, children, tmp_path):
    """The target also has it in its title and its name."""
    target, program = secretive("to leave room for the title"), build("secretive.c")
    recording, log = tmp_path / "run.leaktop", ("--log-file", tmp_path / "log")
    status_files = ("--textfile", tmp_path / "run.prom", "--classad", tmp_path / "run.ad", "--listen", "0")
    children.append(tracer := Tracer("record", target.pid, "-o", recording, "--scan", *status_files, *log))
    url = tracer.wait_for("serving").split()[-1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    wait_until(lambda: b"copy_secret" in direct.open(url).read(), "the site's series")
    outputs = {"metrics": direct.open(url).read()}
    tracer.terminate()
    outputs["record"] = b"".join(tracer.communicate(timeout=PATIENCE)) + tracer.messages.encode()
    outputs |= every_report(recording, recording)
    assert b"copy_secret" in outputs["text"] and json.loads(outputs["json"])["scanned_at_seconds"]

    for command in (
        ("top", target.pid, "-d", "1.5", "--follow"),
        ("scan", target.pid, "-o", tmp_path / "scan.leaktop"),
        ("scan", target.pid, "--format", "json"),
        ("mem", target.pid),
        ("mem", target.pid, "--format", "json"),
        ("mem", "--tree", os.getpid(), "--format", "json"),
        ("mem", "--tree", os.getpid()),
        ("memleak", "-c", f"{program} {MARKER}"),
        ("trim", target.pid),
        ("trim", target.pid, "--format", "json"),
        ("watch", target.pid, "-d", "1", "-o", tmp_path / "watch", "--format", "json", *status_files),
        ("detach", target.pid),
        ("doctor", target.pid),
        ("run", *log, "--", "env", f"KEY={MARKER}", "sh", "-c", f"exec {program} {MARKER}"),
        ("run", "--format", "json", "--", sys.executable, "-c", f"kept = bytes(9999), {MARKER!r}", MARKER),
    ):
        outputs[" ".join(map(str, command))] = output_of(*command)
    outputs["no target"] = output_of("top", statuses=(2,))
    outputs["no such program"] = output_of("run", "--", tmp_path / "absent", MARKER, statuses=(1, 127))

    assert [name for name, content in outputs.items() if holds(content)] == []
    assert files_with_marker(tmp_path) == []
    tried = {name.split()[0] for name in outputs} | {"report"}
    assert set(COMMANDS) - tried == {"demo"}, "which has a target of its own"


def test_the_marker_is_not_in_the_views_on_a_terminal(secretive, tmp_path):
    require_tool("tmux")
    target = secretive()
    with contextlib.closing(Terminal(tmp_path, columns=200, lines=50)) as terminal:
        terminal.run(*LEAKTOP, "top", target.pid)
        screens = [terminal.wait_for("copy_secret")]
        terminal.press("w", "C-u", tmp_path / "saved.leaktop", "Enter")
        screens.append(terminal.wait_for("Saved"))
        terminal.press("q")
        wait_until(lambda: terminal.screen().rstrip().endswith("ready:"), "the prompt")
        screens.append(terminal.screen())
        terminal.run(*LEAKTOP, "mem", "--tree", os.getpid())
        screens.append(
            wait_until(
                lambda: "secretive" in (now := terminal.screen()) and "quit" in now and now, "the list"
            )
        )
    assert not any(MARKER in screen for screen in screens) and files_with_marker(tmp_path) == []


def test_a_recording_of_the_first_release_gives_no_password_away():
    for name in ("old", "python"):
        recording = RELEASE / f"{name}.leaktop"
        assert b"PASSWORD" in recording.read_bytes()
        outputs = every_report(recording, RELEASE / "new.leaktop")
        assert [name for name, content in outputs.items() if holds(content, "PASSWORD")] == []
    assert json.loads(outputs["json"])["target"]["command"] == "/usr/bin/python3 hoard.py"


def test_arguments_are_stored_and_shown_only_where_asked_for(secretive, build, tmp_path):
    target, recording = secretive(), tmp_path / "run.leaktop"
    status_files = ("--textfile", tmp_path / "run.prom", "--classad", tmp_path / "run.ad")
    assert holds(output_of("record", target.pid, "-d", "1", "--arguments", "-o", recording, *status_files))
    assert files_with_marker(tmp_path) == ["run.leaktop"]

    def command(*options):
        return json.loads(leaktop("report", recording, "--format", "json", *options).stdout)["target"][
            "command"
        ]

    assert (command(), command("--arguments")) == (
        str(build("secretive.c")),
        f"{build('secretive.c')} {MARKER}",
    )
    # This also shows that the search finds the marker where it is compressed, or spelled in hex.
    for format_name in ("pprof", "html"):
        leaktop("report", recording, "--arguments", "--format", format_name, "-o", tmp_path / "out")
        assert holds((tmp_path / "out").read_bytes())
    assert holds(output_of("scan", target.pid, "--contents", "--format", "json"))
    assert holds(output_of("mem", target.pid, "--arguments", "--format", "json"))
