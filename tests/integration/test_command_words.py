"""What the commands say of recordings and of slips, without tracing anything."""

import os
import shutil
import subprocess

import pytest

from tests import sample_run as run
from tests.support import LEAKTOP, ROOT, leaktop
from tracer.model import Target
from tracer.store.writer import Writer


def record(path, **changes):
    Writer(path).close(run.snapshot(ended="stopped", **changes))
    return path


def test_a_diff_shortens_a_long_command_line(tmp_path):
    path = record(tmp_path / "run", target=Target(1, "/opt/bin/java " + "-Dx=y " * 500))
    first = leaktop("diff", path, path).stdout.splitlines()[0].removeprefix(f"OLD  {path}: ")
    assert first.startswith("java -Dx=y") and first.endswith("..., 60 s") and len(first) < 70


def test_the_page_of_a_diff_leaves_out_what_is_suppressed_and_says_so(tmp_path):
    path = record(tmp_path / "run")
    assert "1 leak (" in leaktop("diff", path, path, "--format", "html").stdout
    (rules := tmp_path / "rules").write_text("leak:Digest::load\n")
    page = leaktop("diff", path, path, "--format", "html", "--suppressions", rules).stdout
    assert "1 leak (" not in page and "leak:Digest::load: 2 sites" in page


@pytest.mark.parametrize(
    ("words", "meant", "status"),
    [
        ("reprot x", "report", 2),
        ("reprot --help", "report", 2),
        ("-v rnu -- true", "run", 2),
        ("docter", "doctor", 1),
        ("--verison", "--version", 2),
    ],
)
def test_a_mistyped_command_is_recognised(words, meant, status):
    done = leaktop(*words.split())
    assert f"Did you mean `leaktop {meant}`?" in done.stderr and done.returncode == status


def test_a_target_or_an_option_that_resembles_a_command_is_no_slip(start, tmp_path):
    assert "mean" not in leaktop("top", "docter").stderr
    assert "Show this message" in leaktop("--scan", "--help").stdout
    start(shutil.copy(shutil.which("cat"), tmp_path / "memleakd"), ready=False)
    assert "Usage: leaktop top" in leaktop("memleakd", "--help").stdout


def test_a_shared_option_is_described_for_each_command():
    top, run_help, record_help = (
        " ".join(leaktop(name, "-h").stdout.split()) for name in ("top", "run", "record")
    )
    assert "live view" in top and "live view" not in record_help
    assert "Check every process that the command starts" in run_help and "the command" not in top


def test_the_list_of_commands_is_not_cut_short():
    assert "..." not in leaktop("--help").stdout.partition("Commands:")[2]


@pytest.mark.parametrize("format_name", ["text", "json"])
def test_a_full_disk_behind_standard_output_is_named(format_name, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [*LEAKTOP, "mem", str(os.getpid()), "--tree", "--format", format_name]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, cwd=ROOT, stdout=full, stderr=subprocess.PIPE, text=True)
    assert "cannot write the output: No space left" in done.stderr
    assert done.returncode == 1 and "Error" not in done.stderr, done.stderr
