"""Known leaks are counted to the byte, and churn is not counted, whatever the target is built with."""

import os
import subprocess

import pytest

from tests.engines import ENGINES, Traced, glibc
from tests.support import PROGRAMS, ROOT, require, require_tool
from tracer.engine.gate.engine import GateEngine
from tracer.engine.uprobes.engine import UprobeEngine

JEMALLOC = ("-DJEMALLOC", "-ljemalloc")
TCMALLOC = ("-DTCMALLOC", "-l:libtcmalloc_minimal.so.4")
MIMALLOC = ("-DMIMALLOC", "-lmimalloc")
DYNAMIC = {
    "lazy": ("g++", "-Wl,-z,lazy"),
    "bound": ("g++", "-Wl,-z,now,-z,relro"),
    "not-pie": ("g++", "-no-pie", "-fno-pic"),
    "no-plt": ("g++", "-fno-plt"),
    "cet": ("g++", "-fcf-protection", "-Wl,-z,ibtplt"),
    "static-libstdc++": ("g++", "-static-libstdc++", "-static-libgcc"),
    "oldest-glibc": ("gcc",),
    "newest-glibc": ("g++",),
    "musl": ("musl-gcc",),
    "jemalloc": ("g++", *JEMALLOC),
    "tcmalloc": ("g++", *TCMALLOC),
    "mimalloc": ("g++", *MIMALLOC),
}
LINKED_IN = {
    "glibc": ("g++", "-static"),
    "glibc-pie": ("g++", "-static-pie"),
    "musl": ("musl-gcc", "-static"),
    "jemalloc": ("gcc", "-DJEMALLOC", "-l:libjemalloc_pic.a", "-lm"),
}
KEPT = 3
ALIASES = {"memalign": "aligned_alloc"}  # one function in glibc, until 2.38


def _program(build, name, compiler, *flags):
    flags += glibc(name.partition("-")[0]) if name.endswith("est-glibc") else ()
    return build("platform_calls.c", "-fno-builtin", *flags, compiler=compiler)


def _check_counts(traced, name, unseen=()):
    musl = name == "musl"
    if musl:  # it has no unwind information, so a stack ends at its first frame there
        unseen += ("site_fopen", "site_strdup")
    sites = [site.split(":") for site in traced.target.ask(f"5 {KEPT}").split()]
    assert traced.target.ask(f"{3000 if traced.engine.name == 'gate' else 5} 0")
    sites = [site for site in sites if not site[0].startswith(unseen)]
    held = {name: amounts for name, amounts in traced.held().items() if not name.startswith(unseen)}
    file_bytes = 0 if musl else held["site_fopen"].bytes // KEPT
    assert musl or 472 <= file_bytes < 1000
    assert held == {name: (KEPT, KEPT * (int(size) or file_bytes)) for name, _, size in sites}

    totals, wanted = traced.engine.totals(), {site: allocator for site, allocator, _ in sites}
    assert totals.live_blocks.sum() >= KEPT * (len(sites) + 2 * musl)
    for site, index, stack in traced.sites(totals):
        if totals.live_blocks[index] and site in wanted:
            assert stack.complete != musl, site
            called = stack.allocator.removeprefix("operator ")
            assert wanted[site] in ("-", called, ALIASES.get(called)), site


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.kernels] * (name == "lazy")) for name in DYNAMIC]
)
def test_dynamically_linked(root, build, start, name, engine):
    target = start(_program(build, name, *DYNAMIC[name]))
    with Traced(target, engine) as traced:
        if engine == "uprobe" and name.endswith("malloc"):
            _check_counts(traced, name, unseen=("site_new",))
            assert traced.says("operator new")
        else:
            _check_counts(traced, name)
            assert traced.engine.blind_spots() == []
    assert target.ask("5 0")


@pytest.mark.parametrize("name", ["jemalloc", "tcmalloc_minimal", "mimalloc"])
def test_a_preloaded_allocator(root, build, start, name):
    library = f"lib{name}.so.{4 if name.startswith('tc') else 2}"
    target = start(_program(build, "lazy", *DYNAMIC["lazy"]), env=os.environ | {"LD_PRELOAD": library})
    with Traced(target, "gate") as traced:
        assert any(name in module.name for module in traced.engine.modules.loaded)
        _check_counts(traced, name)


@pytest.mark.parametrize("name", LINKED_IN)
def test_a_linked_in_allocator_is_traced_by_uprobes(root, build, start, name):
    with Traced(start(_program(build, name, *LINKED_IN[name]))) as traced:
        assert traced.engine.name == "uprobe" and "linked" in traced.engine.notices[0]
        _check_counts(traced, name)


@pytest.mark.parametrize("engine", [GateEngine, UprobeEngine])
@pytest.mark.parametrize(
    ("table", "words"), [("blocks", "table of blocks was full"), ("stacks", "no frames")]
)
def test_a_full_table_is_a_blind_spot(root, build, start, monkeypatch, engine, table, words):
    monkeypatch.setattr(engine, "capacity", engine.capacity._replace(**{table: 4}))
    with Traced(start(_program(build, "lazy", *DYNAMIC["lazy"])), engine.name) as traced:
        assert not traced.says(words) and traced.target.ask("1 1")
        assert traced.says(words)


def test_rust(root, start, tmp_path):
    require_tool("rustc")
    subprocess.run(
        ["rustc", "-O", "-Awarnings", "--out-dir", tmp_path, PROGRAMS / "platform_leaks.rs"], check=True
    )
    for engine in ENGINES:
        with Traced(start(tmp_path / "platform_leaks"), engine) as traced:
            assert traced.target.ask("") == traced.target.ask("") == "ok"
            assert traced.held() == {"site_leak": (2 * 3, 2 * (100 + 256 + 3000))}


def test_the_mimalloc_inside_python_is_not_taken_for_its_allocator(root, start):
    python = ROOT / "build" / "python" / "newest" / "bin" / "python"
    require(python.exists(), "the newest Python: run scripts/setup --tests")
    with Traced(start(python, "-uc", "print('ready'); input()")) as traced:
        assert traced.engine.name == "gate" and not traced.says("mimalloc")
