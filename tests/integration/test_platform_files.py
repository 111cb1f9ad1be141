"""leaktop runs as root and reads files that the target's owner controls."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.engines import Traced
from tests.support import PATIENCE, Tracer, read_line, total
from tracer.symbols.root import Root
from tracer.target.elf import Elf
from tracer.target.modules import Modules
from tracer.target.process import Process


@pytest.fixture
def plugin(build, tmp_path):
    built = build("platform_library.c", "-shared", "-fPIC", "-fno-builtin", "-DSIZE=70")
    return Path(shutil.copy(built, tmp_path))


@pytest.fixture
def host(root, build, start):
    return start(build("platform_hazards.cpp", "-fno-builtin"))


def _overwrite(path, where, content):
    with path.open("r+b") as file:
        file.seek(where if isinstance(where, int) else Elf(file, path.name).section(where).offset)
        file.write(content)


def test_damaged_section_headers_cost_only_a_blind_spot(host, plugin, attach):
    _overwrite(plugin, 40, b"\xff" * 7)
    assert host.ask(f"load {plugin}") == "ok"
    tracer = attach(host.pid)
    assert host.ask("plugin") == "ok"
    result = tracer.finish()
    assert total(result, "site_plugin") == total(result, "main") == 70
    assert any(plugin.name in spot for spot in result["blind_spots"])


def test_a_damaged_eh_frame_cuts_stacks_and_says_so(host, plugin):
    _overwrite(plugin, ".eh_frame", b"\xf0\xff\xff\x7f")
    assert host.ask(f"load {plugin}") == "ok"
    with Traced(host) as traced:
        assert host.ask("plugin") == "ok"
        assert traced.held() == {"site_plugin": (1, 70)} and traced.says(plugin.name, "damaged unwind")
        assert not any(stack.complete for _, _, stack in traced.sites(traced.engine.totals()))


def test_a_file_that_is_ruined_after_its_load_is_a_blind_spot(host, plugin):
    assert host.ask(f"load {plugin}") == "ok"
    _overwrite(plugin, 0, b"junk")
    with Traced(host) as traced:
        assert host.ask("leak") == "ok"
        assert traced.held() == {"site_leak": (1, 100)} and traced.says(plugin.name, "not an ELF file")


def test_a_library_that_keeps_returning_is_opened_once(host, plugin):
    with Process(host.pid) as process:
        modules, seen = Modules(process), set()
        for request in [f"load {plugin}", "unload"] * 5:
            assert host.ask(request) == "ok" and modules.refresh()
            seen |= {module.elf for module in modules.loaded if module.name == plugin.name}
    assert len(seen) == 1


def test_escape_sequences_never_reach_the_terminal(root, build, start, children, tmp_path):
    escapes = "\x1b]0;title\x07\x1b[2J\x9b"
    program = tmp_path / f"named{escapes}"
    command = ["objcopy", "-g", f"--redefine-sym=leak=evil{escapes}", build("recorded.c"), program]
    subprocess.run(command, check=True)
    _overwrite(program, ".eh_frame", b"\xf0\xff\xff\x7f")  # so that a blind spot names it too
    children.append(tracer := Tracer("top", start(program).pid, "--batch", "--interval", 1))
    shown, deadline = "", time.monotonic() + PATIENCE
    while "evil" not in shown:
        line = read_line(tracer.stdout)
        assert line and time.monotonic() < deadline, shown
        shown += line
    tracer.terminate()
    shown += b"".join(tracer.communicate()).decode()
    assert tracer.returncode == 0 and "evil\\x1b]0;title" in shown and "named\\x1b" in shown
    assert shown.replace("\n", "").isprintable()


def test_paths_stay_inside_the_root(tmp_path):
    inside = tmp_path / "root"
    (inside / "etc").mkdir(parents=True)
    (inside / "secret").write_text("inside")
    (tmp_path / "secret").write_text("outside")
    links = {"up": "../../secret", "absolute": "/secret", "host": tmp_path / "secret", "loop": "loop"}
    for name, target in links.items():
        (inside / "etc" / name).symlink_to(target)
    os.mkfifo(inside / "etc" / "pipe")
    root = Root(str(inside))
    for path in ("/etc/up", "/etc/absolute", "/../secret", "etc/../../../secret"):
        with root.open(path) as file:
            assert file.read() == b"inside"
    for path in ("/etc/host", "/etc/loop", "/etc/pipe", "/etc"):
        with pytest.raises(OSError):
            root.open(path)
    root.close()


@pytest.mark.parametrize("fault", [None, "owner", "mode", "parent"])
def test_the_cache_is_not_where_another_user_can_write(root, tmp_path, fault):
    asked = tmp_path / "parent" / "cache"
    asked.mkdir(0o755, parents=True)
    asked.parent.chmod(0o777 if fault == "parent" else 0o755)
    asked.chmod(0o1777 if fault == "mode" else 0o755)
    os.chown(asked, 65534 * (fault == "owner"), -1)
    code = "from tracer.symbols.jobs.cache import private_cache; print(private_cache(), end='')"
    environment = os.environ | {"DEBUGINFOD_CACHE_PATH": str(asked), "XDG_CACHE_HOME": str(tmp_path)}
    chosen = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert Path(chosen) == (tmp_path / "debuginfod_client" if fault else asked)
