"""Modules are found wherever their code lies, and their files are let go when they are unloaded."""

import contextlib
import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from tests import safety
from tests.engines import ENGINES, Traced
from tests.support import wait_until
from tracer.errors import EngineUnavailable

LIBRARY = ("platform_library.c", "-shared", "-fPIC", "-fno-builtin")


@pytest.mark.parametrize("flags", [(), ("-no-pie", "-Wl,-z,noseparate-code")], ids=["pie", "headers-too"])
@pytest.mark.parametrize("moved", [["moved_code"], ["libc.so"], ["moved_code", "libc.so"]], ids="+".join)
def test_code_on_anonymous_memory_is_traced(root, build, start, flags, moved):
    target = start(build("moved_code.c", "-fno-builtin", *flags))
    for name in moved:
        assert target.ask(f"move {name}") == "ok"
    with Traced(target, "gate") as traced:
        assert target.ask("leak") == "ok"
        assert traced.held() == {"site_leak": (1, 100)}
        assert all(stack.complete for _, _, stack in traced.sites(traced.engine.totals()))


def test_a_module_stays_the_same_when_its_code_is_moved(root, build, start):
    target = start(build("moved_code.c", "-fno-builtin"))
    with Traced(target, "gate") as traced:
        assert target.ask("move moved_code") == "ok"
        assert not traced.engine.modules.refresh()
    assert not safety.slots_on_gate(target.pid)


def test_uprobes_are_refused_for_an_allocator_that_was_moved(root, build, start):
    target = start(build("moved_code.c", "-fno-builtin"))
    assert target.ask("move libc.so") == "ok"
    with pytest.raises(EngineUnavailable, match="moved off its file"):
        Traced(target, "uprobe")


def test_a_32_bit_program_is_refused_as_such(root, start, tmp_path):
    pause, base, headers = b"\xb8\x1d\0\0\0\xcd\x80\xeb\xf7", 0x8048000, 52 + 32
    size = headers + len(pause)
    header = struct.pack("<2H5I6H", 2, 3, 1, base + headers, 52, 0, 0, 52, 32, 1, 0, 0, 0)
    segment = struct.pack("<8I", 1, 0, base, base, size, size, 5, 4096)
    (program := tmp_path / "old").write_bytes(b"\x7fELF\1\1\1".ljust(16, b"\0") + header + segment + pause)
    program.chmod(0o700)
    with pytest.raises(EngineUnavailable, match="not built for x86-64") as refusal:
        Traced(start(program, ready=False))
    assert "static" not in str(refusal.value)


def holders_of(path):
    """This process and its helpers, if they have the file open, or a probe on it."""
    pids = [os.getpid(), *safety.children_of(os.getpid())]
    holders = []
    for pid in pids:
        with contextlib.suppress(OSError):
            if any(str(path) in each for each in safety.open_files(pid)):
                holders.append(pid)
    return holders


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("early", [True, False], ids=["before-the-attach", "during-the-run"])
def test_an_unloaded_library_is_let_go_and_still_named(root, build, start, tmp_path, engine, early):
    target = start(build("platform_hazards.cpp", "-fno-builtin"))
    plugin = Path(shutil.copy(build(*LIBRARY, "-DSIZE=70", "-Wl,-z,now"), tmp_path / "unpacked.so"))
    assert not early or target.ask(f"load {plugin}") == "ok"
    with Traced(target, engine) as traced:

        def is_loaded():
            return plugin.name in {module.name for module in traced.engine.modules.loaded}

        assert early or target.ask(f"load {plugin}") == "ok"
        traced.until(is_loaded)
        assert bool(holders_of(plugin)) == early
        traced.until(
            lambda: "site_plugin" in {name for name, *_ in traced.sites(traced.engine.totals())}, "plugin"
        )
        assert target.ask("unload") == "ok"
        plugin.unlink()
        traced.until(lambda: not is_loaded())
        assert not holders_of(plugin)
        traced._names.clear()
        assert "site_plugin" in traced.held()


def test_a_plugin_can_be_replaced_at_once_on_a_disk_with_room_for_one(root, build, start, tmp_path):
    original, plugin = build(*LIBRARY, "-DSIZE=70"), tmp_path / "unpacked.so"
    size = f"size={original.stat().st_size + 4096}"
    target = start(build("platform_hazards.cpp", "-fno-builtin"))
    subprocess.run(["mount", "-t", "tmpfs", "-o", size, "tmpfs", tmp_path], check=True)
    try:
        assert target.ask(f"load {shutil.copy(original, plugin)}") == "ok"
        with Traced(target, "gate"):
            assert target.ask("unload") == "ok"
            plugin.unlink()
            assert target.ask(f"load {shutil.copy(original, plugin)}") == "ok"
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_copies_of_one_plugin_are_kept_once(root, build, start, tmp_path):
    target = start(build("platform_hazards.cpp", "-fno-builtin"))
    with Traced(target, "uprobe") as traced:
        seen = set()
        for number in range(3):
            plugin = shutil.copy(build(*LIBRARY, "-DSIZE=70"), tmp_path / f"copy{number}.so")
            assert target.ask(f"load {plugin}") == "ok" and traced.engine.modules.refresh()
            seen |= {module.elf for module in traced.engine.modules.late}
            assert target.ask("unload") == "ok"
    assert len(seen) == 1


def test_the_probes_on_an_unloaded_allocator_go(root, build, start, tmp_path):
    target = start(build("platform_hazards.cpp", "-fno-builtin"))
    plugin = shutil.copy(build(*LIBRARY, "-DALLOCATOR"), tmp_path)
    with Traced(target, "uprobe") as traced:
        target.ask(f"load {plugin}")
        traced.until(lambda: len(safety.guards_of(os.getpid())) == 2)
        assert target.ask("unload") == "ok"
        traced.until(lambda: not traced.engine.modules.late)
        wait_until(lambda: len(safety.guards_of(os.getpid())) == 1, "its guard to end")
