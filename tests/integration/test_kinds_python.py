"""Python frames are those that the interpreter's own traceback gives."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests import safety
from tests.support import PROGRAMS, ROOT, Tracer, functions, require, sites_through, wait_until
from tracer.engine import layout
from tracer.target import cpython

SCRIPT = PROGRAMS / "python_leaks.py"
TOO_DEEP = 73_000
SLEEPS = ("23", "230", "270")  # select, clock_nanosleep, pselect6
EVERY_CALL = ("--engine", "uprobe")


def _prefix(version):
    prefix = ROOT / "build" / "python" / ("oldest" if version == "3.9" else version)
    require((prefix / "bin" / "python").exists(), f"Python {version}: run scripts/setup --tests")
    return prefix


def _python_frames(site):
    frames = (frame for frame in site["frames"] if frame["language"] == "python")
    return [[frame["function"], frame["file"], frame["line"]] for frame in frames]


def _rests(pid):
    return Path(f"/proc/{pid}/syscall").read_text().split()[0] in SLEEPS


def _waits(pid):
    return int(re.search(r"\nvoluntary_ctxt_switches:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def _check(target, tracer, saw_it_start=False):
    expected = {int(size): frames for size, frames in json.loads(target.ask("")).items()}
    result = tracer.finish()
    assert len(expected) == 26
    # With every call recorded, the imports can outrun a leaktop that waits for a processor.
    assert saw_it_start or not [spot for spot in result["blind_spots"] if "Python" in spot]
    sites = [site for site in result["sites"] if site["kind"] == "heap"]
    by_size = {site["live_bytes"] // site["live_blocks"]: site for site in sites}
    threads = [site for site in sites if site["live_bytes"] == 72_000 + 72_001 + 72_002]
    assert [_python_frames(site) for site in threads] == [expected[72_000]]
    for size in expected.keys() - {72_000, 72_001, 72_002, TOO_DEEP}:
        assert _python_frames(by_size[size]) == expected[size], size
        assert by_size[size]["stack_complete"]
        modules = [os.path.basename(frame["module"] or "") for frame in by_size[size]["frames"]]
        assert not [module for module in modules if module.startswith(("python3", "libpython"))]

    deep = _python_frames(by_size[TOO_DEEP])
    assert len(deep) > 30 and deep == expected[TOO_DEEP][: len(deep)]
    assert not by_size[TOO_DEEP]["stack_complete"]

    # Native code that Python called, and that called Python, stands between the two.
    frames = by_size[70_008]["frames"]
    names = [frame["function"] if frame["language"] == "python" else frame["module"] for frame in frames]
    assert names[:2] == ["hold", "compare"]
    assert any("libc.so" in name for name in names[2 : names.index("everywhere")])
    assert names[names.index("everywhere") + 1] == "<module>"


@pytest.mark.parametrize("minor", cpython.VERSIONS)
def test_each_version_agrees_with_its_traceback(start, attach, minor):
    target = start(_prefix(f"3.{minor}") / "bin" / "python", SCRIPT)
    _check(target, attach(target.pid, *EVERY_CALL))


def test_a_stripped_static_python(start, attach):
    require(Path("/usr/bin/python3").exists(), "the distribution's Python")
    target = start("/usr/bin/python3", SCRIPT)
    _check(target, attach(target.pid, *EVERY_CALL))


def test_a_shared_python_that_is_loaded_late_in_another_pid_namespace(build, start, attach):
    prefix = _prefix("3.12")
    command = [build("python_embedded.c"), prefix / "lib" / "libpython3.12.so", SCRIPT]
    target = start(
        "unshare", "--pid", "--kill-child", *command, env={**os.environ, "PYTHONHOME": str(prefix)}
    )
    pid = int(Path(f"/proc/{target.pid}/task/{target.pid}/children").read_text())
    tracer = attach(pid, *EVERY_CALL)
    assert target.ask("") == "ready"
    libraries = set(re.findall(r"r-xp .* (/.*)", Path(f"/proc/{pid}/maps").read_text()))
    wait_until(
        lambda: all(safety.has_read(tracer.pid, library) for library in libraries), "leaktop to open them"
    )
    # A stack may have made it open them, and then it takes them in only after its next rest.
    wait_until(lambda: _rests(tracer.pid), "its next rest")
    waits = _waits(tracer.pid)
    wait_until(lambda: _waits(tracer.pid) > waits and _rests(tracer.pid), "the rest after that")
    _check(target, tracer, saw_it_start=True)


@pytest.mark.parametrize(("version", "words"), [("3.8", "older than 3.9"), ("3.14t", "free-threaded")])
def test_other_builds_get_native_frames_and_a_blind_spot(start, attach, version, words):
    target = start(_prefix(version) / "bin" / "python", SCRIPT)
    tracer = attach(target.pid, *EVERY_CALL)
    target.ask("")
    result = tracer.finish()
    [site] = [site for site in result["sites"] if site["live_bytes"] == 70_012]
    assert "_PyEval_EvalFrameDefault" in functions(site) and not _python_frames(site)
    assert any(words in spot and "no Python lines" in spot for spot in result["blind_spots"])


@pytest.mark.parametrize("minor", cpython.VERSIONS)
def test_offsets_are_those_of_the_headers(build, minor):
    headers = _prefix(f"3.{minor}") / "include" / f"python3.{minor}"
    program = build("python_offsets.c", "-isystem", headers, "-isystem", headers / "internal")
    said = dict(map(str.split, subprocess.check_output(program, text=True).splitlines()))
    ours = {name: offset for name, offset in cpython.offsets_of(minor).items() if offset != layout.NO_OFFSET}
    if minor <= 10:
        assert ours.pop("bytecode") == ours["lines"] + 8
    assert {name: int(offset) for name, offset in said.items()} == ours


def test_the_event_log_leak_shows_the_script_and_the_library(lab, start, children):
    script = lab.scripts / "eventlog_leak.py"
    target = start(script, "leaky", "--seconds", "600", ready=False)
    assert target.line().startswith("pid=")
    children.append(tracer := Tracer("top", target.pid, "--format", "json", "--duration", "3"))
    [site, *_] = sites_through(tracer.result(), "instantiateEvent")
    line = 1 + script.read_text().splitlines().index("    count = sum(1 for _ in log.events(0))")
    assert ["read_log", str(script), line] in _python_frames(site)
    wanted = (
        "instantiateEvent",
        "_job_event_log_next",
        "__next__",
        "<genexpr>",
        "read_log",
        "main",
        "<module>",
    )
    assert [name for name in (each.partition("(")[0] for each in functions(site)) if name in wanted] == list(
        wanted
    )
    assert site["stack_complete"]
