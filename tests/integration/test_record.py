"""Recordings of real processes, and what real mishaps leave of them."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import pytest

from tests.simulated_run import LEAK_RATE, SimulatedRun
from tests.support import PATIENCE, ROOT, Tracer, leaktop, total, wait_until
from tracer.errors import LeaktopError
from tracer.store.recording import open_recording
from tracer.store.writer import Writer

NOBODY = 65534


@pytest.fixture
def target(build, start):
    return start(build("recorded.c"))


@pytest.fixture
def record(root, children, target):
    def start_recording(path, *options, said="attached"):
        children.append(tracer := Tracer("record", target.pid, "-o", path, *options))
        tracer.wait_for(said)
        return tracer

    return start_recording


@pytest.fixture
def small_disk(root, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fill(directory):
    with contextlib.suppress(OSError), open(directory / "filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    return directory / "filler"


def recorded_seconds(path):
    """0 before the first sample."""
    try:
        return open_recording(path).latest().seconds
    except LeaktopError as error:
        assert "holds no sample" in str(error)
        return 0


def reported(path):
    done = leaktop("report", path, "--format", "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def ended(tracer, status=0):
    tracer.messages += tracer.communicate(timeout=PATIENCE)[1].decode()
    assert tracer.returncode == status and "Traceback" not in tracer.messages, tracer.messages
    return tracer.messages


def test_a_killed_target_leaves_a_complete_private_recording(tmp_path, target, record):
    tracer = record(path := tmp_path / "run")
    assert target.ask("keep") == "ok"
    wait_until(lambda: recorded_seconds(path) > 1, "a sample")
    target.kill()
    ended(tracer)
    result = reported(path)
    assert result["ended"] and total(result, "keep_small") == 2100 and total(result, "leak") > 0
    assert all(frame["build_id"] for site in result["sites"] for frame in site["frames"])
    assert os.listdir(tmp_path) == ["run"] and path.stat().st_mode & 0o777 == 0o600
    assert b"secret" not in path.read_bytes()


def test_a_killed_leaktop_leaves_a_recent_recording(tmp_path, target, record):
    tracer = record(path := tmp_path / "run")
    wait_until(lambda: recorded_seconds(path) > 3, "a few samples")
    wait_until(lambda: total(reported(path), "leak"), "the names, which come later on a busy machine")
    tracer.kill()
    killed = time.time()
    tracer.wait()
    result = reported(path)
    assert killed - (result["started"] + result["seconds"]) < 10 and total(result, "leak") > 0
    assert "had not ended" in leaktop("report", path).stderr
    assert target.ask("keep") == "ok"


def test_a_full_disk_is_reported_and_outlived(small_disk, target, record):
    tracer = record(path := small_disk / "run")
    wait_until(lambda: recorded_seconds(path), "a sample")
    filler = fill(small_disk)
    while "full" not in tracer.wait_for(""):
        pass
    written = recorded_seconds(path)
    assert written and target.ask("keep") == "ok"
    filler.unlink()
    tracer.terminate()
    ended(tracer)
    assert recorded_seconds(path) > written and total(reported(path), "keep_large") == 100_000


def test_when_above_waits_unattached(tmp_path, target, record):
    maps = Path(f"/proc/{target.pid}/maps")
    tracer = record(path := tmp_path / "run", "--when-above", "50M", said="waiting")
    assert "leaktop-gate" not in maps.read_text()
    assert target.ask("grow") == "ok"
    tracer.wait_for("attached")
    assert "leaktop-gate" in maps.read_text()
    tracer.terminate()
    ended(tracer)
    result = reported(path)
    assert result["memory"]["resident_bytes"] > 50 << 20 and total(result, "grow") == 0


def test_an_existing_file_is_refused_before_the_attach(root, tmp_path, target):
    (path := tmp_path / "run").write_text("precious")
    done = leaktop("record", target.pid, "-o", path)
    assert (done.returncode, path.read_text()) == (1, "precious")
    assert "--force" in done.stderr and "attached" not in done.stderr


def test_a_recording_feeds_prometheus_and_htcondor(tmp_path, target, record):
    textfile, ad = tmp_path / "leaks.prom", tmp_path / "leaks.ad"
    tracer = record(tmp_path / "run", "--textfile", textfile, "--classad", ad, "--listen", "0")
    while not (url := re.search(r"http://127.0.0.1:\S+", tracer.messages)):
        tracer.wait_for("")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    wait_until(lambda: b'function="leak"' in direct.open(url[0]).read(), "the leak's series")
    tracer.terminate()
    ended(tracer)
    assert re.search(r"leaktop_attached\S+ 0", textfile.read_text())
    assert f"LeaktopPid = {target.pid}\nLeaktopAttached = false\n" in ad.read_text()


READ_AS_NOBODY = f"""
import os, sys
from tracer.cli import main
from tracer.cli.report import command
command.main([sys.argv[1], "-o", os.devnull], standalone_mode=False)  # nobody may be unable to import
os.setuid({NOBODY})
sys.argv[1:1] = ["report"]
main()
"""


def test_a_reader_needs_neither_root_nor_a_writable_directory(root):
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        writer = Writer(path := Path(directory, "run"))
        SimulatedRun(10).record(writer, 100, steps=3)

        def read():
            command = [sys.executable, "-c", READ_AS_NOBODY, path]
            return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)

        assert "chown" in read().stderr
        path.chmod(0o444)
        assert "GROWING" in read().stdout
        writer.close()


WRITE_FOR_EVER = """
import itertools, sys
from tests.simulated_run import SimulatedRun
from tracer.store.writer import Writer
run, writer = SimulatedRun(300), Writer(sys.argv[1])
for step in itertools.count(1):
    writer.add(run.snapshot(10.0 * step))
    writer.wait()
    if step == 2:
        print("ready", flush=True)
"""


def assert_whole(path):
    seconds, held = open_recording(path).history(0)
    assert len(seconds) > 1 and list(held) == [LEAK_RATE * moment for moment in seconds]


def test_a_kill_in_mid_commit_loses_only_that_commit(tmp_path, start):
    path = tmp_path / "run"
    writer = start(sys.executable, "-c", WRITE_FOR_EVER, path, cwd=ROOT)
    for _ in range(5):
        assert_whole(path)

    def stopped_in_mid_commit():
        writer.send_signal(signal.SIGSTOP)
        os.waitpid(writer.pid, os.WUNTRACED)
        with contextlib.suppress(FileNotFoundError):  # the journal's header is written once it is complete
            if Path(f"{path}-journal").read_bytes()[:1].strip(b"\0"):
                return True
        writer.send_signal(signal.SIGCONT)
        return False

    wait_until(stopped_in_mid_commit, "a commit")
    writer.end()
    assert_whole(path)


def test_samples_wait_out_a_full_disk(small_disk):
    run, writer = SimulatedRun(300), Writer(path := small_disk / "run")
    run.record(writer, 20, steps=2)
    filler = fill(small_disk)
    for seconds in range(30, 2000, 10):
        writer.add(run.snapshot(float(seconds)))
        writer.wait()
    assert "full" in writer.problem and recorded_seconds(path) == 20
    with pytest.raises(LeaktopError, match=r"full|No space"):
        Writer(small_disk / "second")
    filler.unlink()
    writer.close(run.snapshot(2000.0))
    assert writer.problem is None and os.listdir(small_disk) == ["run"]
    assert_whole(path)
    assert len(open_recording(path).history(0).seconds) > 60
