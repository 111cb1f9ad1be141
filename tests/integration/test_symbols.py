import contextlib
import http.server
import json
import lzma
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.support import PATIENCE, PROGRAMS, ROOT, require_tool, wait_until
from tracer.engine.recording.callers import Location, RawStack
from tracer.model import Frame, Stack
from tracer.session import naming
from tracer.symbols import resolver
from tracer.symbols.jobs.worker import Job
from tracer.symbols.rename import rename
from tracer.symbols.runtimes import lead_index
from tracer.symbols.sandbox import Sandbox
from tracer.symbols.symbolizer import Symbolizer
from tracer.symbols.tables import data_symbols
from tracer.target.elf import Elf
from tracer.target.modules import Modules
from tracer.target.process import Process

SOURCE = PROGRAMS / "call_sites.cpp"


def line_of(mark):
    return next(n for n, text in enumerate(SOURCE.read_text().split("\n"), 1) if f"line:{mark}" in text)


WHOLE = [
    ("queue::Job::reserve()", line_of("reserve"), True),
    ("queue::prepare", line_of("prepare"), True),
    ("queue::submit(int)", line_of("submit"), False),
]
NAME_ONLY = [("queue::submit(int)", None, False)]
NAMELESS = [(None, None, False)]


def outline(frames):
    return [(frame.function, frame.line, frame.inlined) for frame in frames]


def run(*command, **options):
    require_tool(command[0])
    subprocess.run(command, check=True, **options)


def section_of(path, name):
    with open(path, "rb") as stream:
        return Elf(stream, "").section(name)


def build_id_path(program):
    with open(program, "rb") as stream:
        build_id = Elf(stream, "").build_id
    return f"usr/lib/debug/.build-id/{build_id[:2]}/{build_id[2:]}.debug"


def place(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    return source.rename(destination)


def split(program, link=False):
    debug = program.with_name("detached.dbg")
    run("objcopy", "--only-keep-debug", program, debug)
    run("objcopy", "--strip-all", *([f"--add-gnu-debuglink={debug}"] if link else []), program)
    return debug


class Watched:
    def __init__(self, child):
        self.child = child
        with Process(child.pid) as process:
            self.modules = Modules(process)
            self.symbolizer = Symbolizer(process.path("root"))

    def locate(self, request):
        address = int(self.child.ask(request), 16)
        module = self.modules.at(address)
        return module, address - module.bias

    def name(self, module, offset):
        self.symbolizer.request(module, [offset])
        return self.symbolizer.collect(PATIENCE)[module, offset]

    def frames(self, request="submit"):
        return self.name(*self.locate(request))

    @property
    def blind_spots(self):
        return " ".join(spot.text for spot in self.symbolizer.blind_spots)


@pytest.fixture(autouse=True)
def no_debuginfod(monkeypatch, tmp_path):
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)
    monkeypatch.setenv("DEBUGINFOD_CACHE_PATH", str(tmp_path / "cache"))


@pytest.fixture
def program(build, tmp_path):
    def copy(*flags):
        (tmp_path / "jail" / "bin").mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(build("call_sites.cpp", "-Wl,--build-id", *flags), tmp_path / "jail" / "bin"))

    return copy


@pytest.fixture
def watch(root, start):
    watched = []

    def watch_command(*command):
        watched.append(Watched(start(*command)))
        return watched[-1]

    yield watch_command
    for each in watched:
        each.symbolizer.close()


@pytest.mark.parametrize("flags", [(), ("-gdwarf-4",), ("-gz",), ("-no-pie",), ("-flto",)])
def test_dwarf_gives_lines_and_inlined_functions(program, watch, flags):
    target = watch(path := program(*flags))
    frames = target.frames()
    assert outline(frames) == WHOLE
    assert {(frame.file, frame.module) for frame in frames} == {(str(SOURCE), str(path))}
    assert frames[-1].symbol == "_ZN5queue6submitEi" and frames[-1].build_id
    assert not target.blind_spots


def test_split_dwarf_gives_a_line(program, watch):
    target = watch(program("-gsplit-dwarf"))
    assert outline(target.frames()) == [("queue::submit(int)", line_of("reserve"), False)]
    assert not target.blind_spots


def test_symtab_names_static_functions(program, watch):
    run("objcopy", "--strip-debug", path := program())
    assert outline(watch(path).frames("hidden")) == [("hidden()", None, False)]


def test_a_stripped_function_does_not_take_its_neighbours_name(program, watch):
    split(path := program("-rdynamic"))
    target = watch(path)
    assert outline(target.frames()) == NAME_ONLY
    assert outline(target.frames("hidden")) == NAMELESS
    assert not target.blind_spots


def test_mini_debug_info(program, watch):
    debug = split(path := program())
    run("objcopy", "--strip-debug", debug)
    debug.write_bytes(lzma.compress(debug.read_bytes()))
    run("objcopy", f"--add-section=.gnu_debugdata={debug}", path)
    assert outline(watch(path).frames()) == NAME_ONLY


@pytest.mark.parametrize(
    "where", ["{build_id}", "bin/detached.dbg", "bin/.debug/detached.dbg", "usr/lib/debug/bin/detached.dbg"]
)
def test_debug_files_in_a_chroot_are_found_even_after_the_exit(program, watch, tmp_path, where):
    debug = split(path := program("-static"), link=True)
    place(debug, tmp_path / "jail" / where.format(build_id=build_id_path(path)))
    target = watch("chroot", tmp_path / "jail", "/bin/call_sites")
    location = target.locate("submit")
    target.child.end()
    assert outline(target.name(*location)) == WHOLE


def test_a_link_cannot_lead_out_of_the_chroot(program, watch, tmp_path):
    outside = place(split(path := program("-static")), tmp_path / "outside")
    link = tmp_path / "jail" / build_id_path(path)
    link.parent.mkdir(parents=True)
    link.symlink_to(outside)
    target = watch("chroot", tmp_path / "jail", "/bin/call_sites")
    assert outline(target.frames()) == NAMELESS
    place(outside, tmp_path / "jail" / outside.relative_to("/"))
    assert outline(target.frames()) == WHOLE


def test_without_a_build_id_the_checksum_decides(program, watch):
    debug = split(path := program("-Wl,--build-id=none"), link=True)
    target = watch(path)
    assert outline(target.frames()) == WHOLE
    debug.write_bytes(debug.read_bytes() + b"\0")
    assert outline(target.frames()) == NAMELESS
    assert "another build" in target.blind_spots


def test_after_an_upgrade_the_running_file_is_used_and_the_new_debug_file_is_not(program, watch):
    split(path := program("-rdynamic"), link=True)
    target = watch(path)
    path.unlink()
    split(program("-O1"), link=True)
    assert outline(target.frames()) == NAME_ONLY
    assert "another build" in target.blind_spots


def test_a_dwz_supplement_is_read_or_missed_aloud(program, watch, tmp_path):
    path = program("-gdwarf-4")
    run("dwz", "-m", tmp_path / "shared.dwz", path, shutil.copy(path, tmp_path / "twin"))
    assert outline(watch(path).frames()) == WHOLE
    (tmp_path / "shared.dwz").unlink()
    target = watch(path)
    assert outline(target.frames()) == NAME_ONLY
    assert "shared.dwz" in target.blind_spots


@pytest.fixture
def debuginfod(monkeypatch):
    """Serves one file on loopback, once `answering` is set."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            server.answering.wait(PATIENCE)
            self.send_response(200)
            self.send_header("Content-Length", str(len(server.file)))
            self.end_headers()
            self.wfile.write(server.file)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.answering = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        monkeypatch.setenv("DEBUGINFOD_URLS", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.answering.set()
        server.shutdown()


def test_names_do_not_wait_for_a_slow_debuginfod(program, watch, debuginfod):
    debuginfod.file = split(path := program("-rdynamic")).read_bytes()
    target = watch(path)
    module, offset = target.locate("submit")
    target.symbolizer.request(module, [offset])
    wait_until(lambda: debuginfod.asked, "the request")
    assert outline(target.symbolizer.collect()[module, offset]) == NAME_ONLY
    assert not target.symbolizer.idle
    debuginfod.answering.set()
    assert outline(target.symbolizer.collect(PATIENCE)[module, offset]) == WHOLE
    assert debuginfod.asked == [f"/buildid/{module.build_id}/debuginfo"]


def test_a_flood_of_stacks_is_named_by_turns_the_largest_first(program, watch, monkeypatch):
    monkeypatch.setattr(naming, "_STACKS_AN_UPDATE", 2)
    target = watch(program())
    submit, hidden = (Location(*target.locate(request)) for request in ("submit", "hidden"))
    raw = [RawStack("heap", "malloc", (submit,) * depth, True) for depth in range(1, 6)]
    held = np.array([0.0, 8, 1, 9, 2])
    with contextlib.closing(naming.Namer("/")) as namer:

        def update():
            before = list(namer.stacks)
            namer.update(raw, held=held)
            assert sum(old is not new for old, new in zip(before, namer.stacks)) <= 2
            return [outline(stack.frames) for stack in namer.stacks]

        assert [len(frames) for frames in update()] == [0, 2, 0, 4, 0]
        assert "without frames" in str(namer.blind_spots)
        wait_until(lambda: update() == [WHOLE * depth for depth in range(1, 6)], "every name")
        assert not namer.blind_spots

        raw += [RawStack("heap", "malloc", (hidden,) * depth, True) for depth in range(1, 6)]
        namer.update(raw, PATIENCE)
        assert all(stack.complete and stack.frames[-1].function == "hidden()" for stack in namer.stacks[5:])
        assert not namer.blind_spots


def test_equal_stacks_are_named_in_the_order_that_they_are_shown(monkeypatch):
    monkeypatch.setattr(naming, "_STACKS_AN_UPDATE", 10)
    raw = [RawStack("heap", "malloc", (Location(None, 1),), True)] * 1000
    with contextlib.closing(naming.Namer("/")) as namer:
        namer.update(raw, held=np.arange(1000.0) % 2)
        assert [site for site, stack in enumerate(namer.stacks) if stack.frames] == list(range(1, 20, 2))


def test_a_final_result_says_that_it_gave_up_waiting(program, watch, debuginfod):
    debuginfod.file = split(path := program()).read_bytes()
    raw = [RawStack("heap", "malloc", (Location(*watch(path).locate("submit")),), True)]
    with contextlib.closing(naming.Namer("/")) as namer:
        namer.update(raw, 0.01)
        assert outline(namer.stacks[0].frames) == NAMELESS and "given up" in str(namer.blind_spots)
        debuginfod.answering.set()
        namer.update(raw, PATIENCE)
        assert outline(namer.stacks[0].frames) == WHOLE and not namer.blind_spots


def test_a_worker_dies_with_leaktop(start, debuginfod):
    debuginfod.file = b""
    code = "from tracer.symbols.rename import *; rename([Frame(None, 'gone', 1, build_id='abcd')])"
    leaktop = start(sys.executable, "-c", code, cwd=ROOT, ready=False)
    wait_until(lambda: debuginfod.asked, "the request")
    [worker] = [
        pid for pid in filter(str.isdigit, os.listdir("/proc")) if status(pid).get("PPid") == str(leaktop.pid)
    ]
    assert os.getsid(int(worker)) == int(worker)
    leaktop.send_signal(signal.SIGKILL)
    wait_until(lambda: status(worker).get("State", "Z")[0] == "Z", "the worker's end")


def status(pid):
    try:
        return dict(
            line.split(":\t", 1)
            for line in Path(f"/proc/{pid}/status").read_text().splitlines()
            if ":\t" in line
        )
    except OSError:
        return {}


@pytest.mark.parametrize("excess", ["bytearray(1 << 30)", "os.abort()", "sum(range(1 << 60))"])
def test_a_worker_is_unprivileged_and_its_answers_outlive_it(root, tmp_path, monkeypatch, excess):
    (tmp_path / "job.py").write_text("import os\ndef answer(code): return bool(eval(code))")
    monkeypatch.syspath_prepend(tmp_path)
    job = Job("job", PATIENCE, memory_bytes=100 << 20, cpu_seconds_each=0.3)
    assert Sandbox().ask(job, ["os.getuid() and os.getgid()", excess, "1"]) == [True]


def test_dwarf_beyond_its_deadline_leaves_the_names(program, watch, monkeypatch):
    monkeypatch.setattr(resolver, "_DWARF", resolver._DWARF._replace(seconds=1e-6))
    target = watch(program("-gz"))
    assert outline(target.frames()) == NAME_ONLY
    assert "too large" in target.blind_spots


@pytest.mark.parametrize("section", [".debug_info", ".debug_abbrev", ".debug_line"])
def test_damaged_dwarf_is_a_blind_spot(program, watch, section):
    found = section_of(path := program(), section)
    with open(path, "r+b") as file:
        file.seek(found.offset)
        file.write(b"\xff" * found.file_size)
    target = watch(path)
    assert outline(target.frames()) == NAME_ONLY
    assert "damaged" in target.blind_spots


def test_mutated_debug_files_always_get_an_answer(program, watch):
    debug = split(path := program("-rdynamic"), link=True)
    target, whole, chance = watch(path), debug.read_bytes(), random.Random(1)
    location = target.locate("submit")
    for _ in range(25):
        mutant = bytearray(whole)
        for _ in range(chance.choice([3, 30, 300])):
            mutant[chance.choice([chance.randrange(len(whole)), -chance.randrange(2500)])] = chance.randrange(
                256
            )
        debug.write_bytes(mutant if chance.random() < 0.9 else mutant[: chance.randrange(len(whole))])
        target.symbolizer._resolver._unusable.clear()
        assert target.name(*location)[-1].function == "queue::submit(int)"
        assert target.symbolizer.idle
    assert target.blind_spots


def test_the_lead_is_past_inlined_standard_templates(program, watch):
    frames = watch(program("-O3")).frames("collect")
    assert frames[0].function.startswith(("std::", "__gnu_cxx::"))
    assert outline(frames)[lead_index(frames)] == (
        "collect(std::vector<long, std::allocator<long> >&)",
        line_of("collect"),
        False,
    )


@pytest.mark.parametrize("flags", [["-g"], ["-g", "-Csymbol-mangling-version=v0"], ["-Cstrip=debuginfo"]])
def test_rust(watch, tmp_path, flags):
    run("rustc", "-O", "--edition=2021", *flags, PROGRAMS / "call_sites.rs", "-o", tmp_path / "program")
    target, frames = watch(tmp_path / "program"), []
    for address in json.loads(target.child.ask("load"))[1:5]:
        module = target.modules.at(address)
        frames += target.name(module, address - module.bias - 1)
    lead = lead_index(frames)
    assert lead > 0 and frames[lead].function == "call_sites::jobs::load"


def test_the_vdso_has_names(program, watch):
    target = watch(program())
    [vdso] = [module for module in target.modules.loaded if module.path == "[vdso]"]
    [symbol] = vdso.elf.dynamic_symbols().defined(["__vdso_time"]).values()
    assert target.name(vdso, symbol.address)[0].function == "time"


def test_globals_are_named(program, watch):
    module, offset = watch(program()).locate("tally")
    assert data_symbols(module.elf, [offset, 1 << 40]) == {offset: ("tally", 8)}


@pytest.mark.parametrize("where", ["{build_id}", "build/src/call_sites.debug", "call_sites", "old/a.out"])
def test_a_stripped_trace_is_named_again_by_build_id(program, watch, tmp_path, where):
    debug = split(path := program())
    python = Frame("loop", None, None, "job.py", 3, "python")
    stack = Stack("heap", "operator new", (*watch(path).frames(), python), True)
    place(debug, tmp_path / "desk" / where.format(build_id=build_id_path(path)))
    os.mkfifo(tmp_path / "desk" / "pipe")
    for copy in range(10):
        shutil.copy(path, tmp_path / "desk" / f"stripped{copy}")
    assert rename(stack.frames).stack(stack) == stack
    renaming = rename(stack.frames, [str(tmp_path / "desk")])
    renamed = renaming.stack(stack)
    assert outline(renamed.frames[:-1]) == WHOLE and renamed.frames[-1] == python
    assert renaming.stack(renamed) == renamed
    other_build = [stack.frames[0]._replace(build_id="00" * 20)]
    assert not rename(other_build, [str(tmp_path / "desk")]).found
