"""A frame is named from the library that was mapped when its stack was taken, or not at all."""

import contextlib
import os
import shutil

import pytest

from tests.engines import ENGINES, Traced
from tests.support import total
from tracer.errors import MalformedFile
from tracer.symbols.tables import CODE, covering, symbol_tables

AMPLE = 100_000  # percent, so that every call is recorded
FIRST, SECOND = "site_aaa", "site_bbb"


def overwrite(source, path):
    """Keeps the inode, the size and the time of the last change."""
    before = path.stat()
    shutil.copyfile(source, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_ino, path.stat().st_size) == (before.st_ino, before.st_size)
    return path


def rename_over(source, path):
    return shutil.copyfile(source, path.with_suffix(".new")).replace(path)


def put_beside(source, path):
    return shutil.copyfile(source, path.with_name("other.so"))


class Host:
    def __init__(self, target, plugins, path):
        self.target, self.plugins, self.path = target, plugins, path
        shutil.copyfile(plugins[FIRST], path)

    def load(self):
        self.address = self.target.ask(f"load {self.path}")

    def swap(self, name, put=overwrite):
        self.target.ask("unload")
        assert self.target.ask(f"load {put(self.plugins[name], self.path)}") == self.address

    def leak(self, size):
        assert self.target.ask(f"leak {size}") == self.address


@pytest.fixture
def host(root, start, build, tmp_path):
    def started(*flags):
        plugins = {
            name: build("twin_plugin.c", "-shared", "-fPIC", f"-DNAME={name}", *flags)
            for name in (FIRST, SECOND)
        }
        return Host(start(build("plugin_host.c")), plugins, tmp_path / "live.so")

    return started


def name_of(frame):
    with contextlib.suppress(MalformedFile):
        for table in symbol_tables(frame.module.elf, print) if frame.module else ():
            if found := covering(table, CODE, [frame.offset]):
                return found[frame.offset][0]
    return None


def blamed(traced):
    """For each size that the plugin was told to leak, its name, and whether the stack is whole."""
    blocks, stacks = traced.engine.recorder.blocks(), traced.engine.recorder.stacks
    return {
        size: (name_of(stacks[site].frames[1]), stacks[site].complete)
        for size, site in zip(blocks.size.tolist(), blocks.site.tolist())
        if 10_000 < size < 10_010
    }


def notice_the_change(traced):
    before = traced.engine.modules.loaded
    traced.until(lambda: traced.engine.modules.loaded != before)


@pytest.mark.parametrize(
    ("engine", "put"),
    [
        pytest.param("gate", overwrite, marks=pytest.mark.kernels),
        ("uprobe", overwrite),
        ("gate", rename_over),
        ("gate", put_beside),
    ],
)
def test_a_library_in_anothers_place_is_told_apart_from_its_first_call(host, engine, put):
    plugin = host()
    with Traced(plugin.target, engine, AMPLE) as traced:
        plugin.load()
        notice_the_change(traced)
        plugin.leak(10_001)
        plugin.swap(SECOND, put)
        plugin.leak(10_002)  # leaktop has not looked yet
        notice_the_change(traced)
        plugin.leak(10_003)
        assert blamed(traced) == {10_001: (FIRST, True), 10_002: (SECOND, False), 10_003: (SECOND, True)}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_library_that_came_and_went_unseen_does_not_get_its_successors_names(host, engine):
    plugin = host()
    with Traced(plugin.target, engine, AMPLE) as traced:
        plugin.load()
        plugin.leak(10_001)
        plugin.swap(SECOND)
        plugin.leak(10_002)
        assert blamed(traced) == {10_001: (None, False), 10_002: (SECOND, False)}


def test_a_library_that_was_seen_before_is_named_after_a_short_visit(host):
    plugin = host()
    with Traced(plugin.target, "gate", AMPLE) as traced:
        plugin.load()
        notice_the_change(traced)
        plugin.swap(SECOND)
        notice_the_change(traced)
        plugin.swap(FIRST)
        plugin.leak(10_001)
        plugin.swap(SECOND)
        plugin.leak(10_002)
        assert blamed(traced) == {10_001: (FIRST, False), 10_002: (SECOND, True)}


def test_frames_from_before_an_overwrite_are_not_named_from_the_new_contents(host):
    plugin = host()
    plugin.load()  # before the attach, so leaktop keeps no copy of it
    with Traced(plugin.target, "gate", AMPLE) as traced:
        plugin.leak(10_001)
        plugin.swap(SECOND)
        assert blamed(traced) == {10_001: (None, True)}
        notice_the_change(traced)
        plugin.leak(10_002)
        assert blamed(traced) == {10_001: (None, True), 10_002: (SECOND, True)}


def test_without_build_ids_a_twin_is_told_apart_once_leaktop_has_looked(host):
    plugin = host("-Wl,--build-id=none")
    with Traced(plugin.target, "gate", AMPLE) as traced:
        plugin.load()
        notice_the_change(traced)
        plugin.leak(10_001)
        plugin.swap(SECOND, shutil.copyfile)
        notice_the_change(traced)
        plugin.leak(10_002)
        assert blamed(traced) == {10_001: (FIRST, True), 10_002: (SECOND, True)}


@pytest.mark.parametrize("loaded_late", [False, True])
def test_a_library_stays_itself_when_it_is_paged_out_touched_or_deleted(host, loaded_late):
    plugin = host()
    if not loaded_late:
        plugin.load()
    with Traced(plugin.target, "gate", AMPLE) as traced:
        if loaded_late:
            plugin.load()
            notice_the_change(traced)
        for change in (plugin.path.touch, plugin.path.unlink):
            change()
            assert not traced.engine.modules.refresh()
        plugin.target.ask("evict")
        plugin.leak(10_001)
        assert blamed(traced) == {10_001: (FIRST, True)}


def test_the_result_blames_each_plugin_for_its_own_blocks(host, attach):
    plugin = host()
    tracer = attach(plugin.target.pid, "--budget", AMPLE)
    plugin.load()
    plugin.swap(SECOND)
    plugin.leak(10_002)
    result = tracer.finish()
    assert (total(result, FIRST), total(result, SECOND)) == (0, 10_002)
