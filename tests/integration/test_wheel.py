"""Tries the wheel that scripts/test has built from the sdist."""

import json
import re
import subprocess
import zipfile

import pytest

from tests.support import PATIENCE, ROOT, require, sites_through

HOST_LIBRARIES = {
    "libc.so.6",
    "libm.so.6",
    "libpthread.so.0",
    "libdl.so.2",
    "librt.so.1",
    "ld-linux-x86-64.so.2",
    "libstdc++.so.6",
}
IMPORT_EVERYTHING = """
import importlib, pkgutil, tracer
for module in pkgutil.walk_packages(tracer.__path__, "tracer."):
    if module.name != "tracer.__main__":
        importlib.import_module(module.name)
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


@pytest.mark.parametrize("python", ["oldest", "newest"])
def test_it_finds_the_demos_leaks_from_an_empty_venv(root, wheel, tmp_path, python):
    interpreter = ROOT / "build" / "python" / python / "bin" / "python"
    require(interpreter.exists(), "other Pythons: run scripts/setup --tests")
    subprocess.run([interpreter, "-m", "venv", tmp_path], check=True)
    subprocess.run(
        [tmp_path / "bin/pip", "install", "--quiet", "--no-compile", "--only-binary=:all:", wheel], check=True
    )
    assert (tmp_path / "share/man/man1/leaktop.1").exists()

    def leaktop(*arguments):
        command = [tmp_path / "bin/leaktop", *arguments]
        return subprocess.check_output(
            command, cwd="/", env={"PATH": "/nonexistent"}, timeout=PATIENCE, text=True
        )

    document = json.loads(leaktop("demo", "--duration", "5", "--format", "json"))
    for function in ("LogReader::reopen()", "QueueClient::query(int)"):
        assert any(
            site["live_blocks"] and site["frames"][0]["line"] for site in sites_through(document, function)
        )
    subprocess.run([tmp_path / "bin/python", "-c", IMPORT_EVERYTHING], cwd="/", check=True)
