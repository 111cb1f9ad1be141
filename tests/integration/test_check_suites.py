"""Real test suites under `run --fail-on-leak`, each clean and with one leaking test."""

import json
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import PROGRAMS, compile_program, leaktop, require_tool

pytestmark = pytest.mark.usefixtures("root")

CMAKE_LISTS = """
cmake_minimum_required(VERSION 3.10)
project(example C)
enable_testing()
add_executable(unit {source})
target_compile_definitions(unit PRIVATE _GNU_SOURCE)
target_link_libraries(unit dl pthread)
foreach(mode freed held held_by_a_thread local)
  add_test(NAME ${{mode}} COMMAND unit ${{mode}})
endforeach()
"""
PYTHON_TESTS = """\
import parser_under_test

def test_text():
    assert parser_under_test.parse("abc") == 3

def test_empty():
    assert parser_under_test.parse("") == 0
"""


def make_ctest_project(folder):
    """Gives the commands of the clean suite and of the leaking one."""
    require_tool("cmake")
    (folder / "CMakeLists.txt").write_text(CMAKE_LISTS.format(source=PROGRAMS / "short_test.c"))
    for step in (["-S", folder, "-B", folder / "build"], ["--build", folder / "build"]):
        subprocess.run(["cmake", *step], check=True, capture_output=True)
    whole = ["ctest", "--test-dir", folder / "build", "-j2"]
    return [*whole, "-E", "local"], whole


def make_pytest_suite(folder):
    flags = "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"
    shutil.copy(compile_program("short_extension.c", *flags), folder / "parser_under_test.so")
    (folder / "test_parser.py").write_text(PYTHON_TESTS)
    whole = [
        "env",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1",
        sys.executable,
        "-m",
        "pytest",
        "--rootdir",
        folder,
        folder,
    ]
    return [*whole, "-k", "not empty"], whole


def finding_of(clean, leaking):
    done = leaktop("run", "--fail-on-leak", "--", *clean)
    assert done.returncode == 0 and "passed" in done.stdout, done.stderr
    done = leaktop("run", "--fail-on-leak", "--format", "json", "--", *leaking)
    assert done.returncode == 3, done.stderr
    document = json.loads(done.stdout)
    (finding,) = document["findings"]
    (site,) = [site for site in document["sites"] if site["id"] in finding["site_ids"]]
    return finding, site


def test_ctest(tmp_path):
    finding, site = finding_of(*make_ctest_project(tmp_path))
    assert finding["note"].endswith("unit.") and site["frames"][0]["function"] == "lose_a_local"


def test_pytest_with_an_extension(tmp_path):
    _, site = finding_of(*make_pytest_suite(tmp_path))
    line = next(frame for frame in site["frames"] if frame["language"] == "python")
    assert (site["frames"][0]["function"], line["function"], line["line"]) == ("parse", "test_empty", 7)
