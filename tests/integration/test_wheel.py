"""Tries the wheel that scripts/test has built from the sdist."""

import json
import re
import subprocess
import zipfile

import pytest

from tests.packages import IMPORT_EVERYTHING, SHORT_DEMO, assert_has_the_demos_leaks
from tests.support import PATIENCE, ROOT, require

HOST_LIBRARIES = {
    "libc.so.6",
    "libm.so.6",
    "libpthread.so.0",
    "libdl.so.2",
    "librt.so.1",
    "ld-linux-x86-64.so.2",
    "libstdc++.so.6",
}
MINIMAL_CHROOT = """
PATH=/usr/sbin:/usr/bin
mkdir -p "$1/lib64" "$1/run" "$1/tmp"
mount --bind "$2" "$1/lib64"
for shared in /proc /sys /dev "$3" "$4"; do mkdir -p "$1$shared"; mount --bind "$shared" "$1$shared"; done
mkdir "$1/c++"
cp "$3/lib/libstdc++.so.6" "$3/lib/libgcc_s.so.1" "$1/c++"
root=$1 venv=$4
shift 4
LD_LIBRARY_PATH=/c++ exec chroot "$root" "$venv/bin/leaktop" "$@"
"""


@pytest.fixture
def wheel():
    wheels = list((ROOT / "build" / "dist").glob("*.whl"))
    require(wheels, "the wheel: run scripts/test")
    return wheels[0]


def test_it_needs_no_more_than_its_tag_says(wheel, tmp_path):
    promised = int(re.fullmatch(r"leaktop-.*-py3-none-manylinux_2_(\d+)_x86_64.whl", wheel.name)[1])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    built = tmp_path / "tracer" / "_built"
    binaries = [path for path in built.iterdir() if path.is_file() and path.read_bytes()[:4] == b"\x7fELF"]
    headers = subprocess.check_output(["readelf", "--dynamic", "--version-info", *binaries], text=True)
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= promised
    assert set(re.findall(r"Shared library: \[(.*)\]", headers)) <= HOST_LIBRARIES | {
        path.name for path in binaries
    }
    if not list(built.glob("libbpf.so.*")):  # or else it has the build machine's own
        assert promised == 28
        assert {path.name.partition("-")[0] for path in (built / "licenses").iterdir()} == {
            "libbpf",
            "elfutils",
            "zlib",
        }


def install(python, source, venv):
    interpreter = ROOT / "build" / "python" / python / "bin" / "python"
    require(interpreter.exists(), "other Pythons: run scripts/setup --tests")
    subprocess.run([interpreter, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--quiet", "--no-compile", source], check=True)
    assert (venv / "share/man/man1/leaktop.1").exists()
    subprocess.run([venv / "bin/python", "-I", "-c", IMPORT_EVERYTHING], cwd="/", check=True)


def assert_finds_the_demos_leaks(*leaktop):
    command = [*leaktop, *SHORT_DEMO]
    output = subprocess.check_output(command, cwd="/", env={"PATH": "/nowhere"}, timeout=PATIENCE)
    assert_has_the_demos_leaks(json.loads(output))


def test_the_newest_python_installs_it_from_git(root, tmp_path):
    require((ROOT / ".git").exists(), "a clone")
    install("newest", f"git+{ROOT.as_uri()}", tmp_path)
    assert_finds_the_demos_leaks(tmp_path / "bin/leaktop")


def test_it_needs_only_the_oldest_python_and_glibc(root, wheel, tmp_path):
    glibc, python = ROOT / "build/glibc/oldest/lib64", ROOT / "build/python/oldest"
    require(glibc.exists(), "the oldest glibc: run scripts/setup --tests")
    install("oldest", wheel, venv := tmp_path / "venv")
    jail = ["/usr/bin/unshare", "--mount", "/bin/sh", "-ec", MINIMAL_CHROOT, "sh", tmp_path / "root", glibc]
    assert_finds_the_demos_leaks(*jail, python, venv)
