"""Who holds the heap, in programs whose containers are known."""

import json
import shutil
import subprocess

import pytest

from tests.scanning import EAGER, check_owners_add_up, owner, scan
from tests.support import leaktop

pytestmark = pytest.mark.usefixtures("root")

# What scan_holders.cpp has in its variables: the kind of container, its elements, and all its blocks.
VARIABLES = {
    "job_queue": ("std::map", 2000, 12000),  # though its jobs point into the pool, and an iterator into it
    "pool": ("std::unordered_map", 3000, 6001),
    "recent": ("std::deque", 700, 745),
    "shared_jobs": ("std::vector", 600, 601),
    "transcript": ("std::string", 30000, 1),
    "seen": ("std::map", 1100, 1100),
    "first_link": ("linked structure", 900, 900),  # though a cursor leads into its middle
    "root": ("linked structure", 800, 1600),
    "buckets": ("array", 1500, 1500),
}


def described(found):
    return found["container"], found["elements"], found["blocks"]


@pytest.fixture
def holders(build):
    return build("scan_holders.cpp", EAGER, "-rdynamic")


@pytest.fixture
def stripped(holders, tmp_path):
    subprocess.run(["strip", "-o", tmp_path / "holders", holders], check=True)
    return tmp_path / "holders"


def test_containers_are_known_by_their_shape_in_a_stripped_program(stripped, start):
    document = scan(start(stripped).pid)
    check_owners_add_up(document)
    assert {name: described(owner(document, name)) for name in VARIABLES} == VARIABLES
    assert {"type": "Job", "bytes": 2000 * 72, "blocks": 2000} in owner(document, "job_queue")["types"]
    assert described(owner(document, "server", "Server+0x10")) == ("std::list", 500, 1000)
    assert described(owner(document, "server", "Server+0x30")) == ("std::unordered_map", 1000, 2001)
    assert described(owner(document, "server", "Server+0x68")) == ("std::vector", None, 1)
    assert owner(document, "sessions", "[]", "+0x28", "Session+0x8")["blocks"] == 3003
    (local,) = (
        each
        for each in document["owners"]
        if each["path"][0] == "the stack of the main thread" and each["container"]
    )
    assert described(local) == ("std::map", 1100, 1100)
    assert {(each["verdict"], each["bytes_per_second"]) for each in document["owners"]} == {
        ("undecided", None)
    }


def check_member_names(document):
    assert described(owner(document, "server", "log")) == ("std::list", 500, 1000)  # of a base class
    assert described(owner(document, "server", "cache", "entries")) == ("std::unordered_map", 1000, 2001)
    assert described(owner(document, "server", "samples")) == ("std::vector", 30000, 1)
    assert owner(document, "sessions", "[]", "+0x28", "history")["blocks"] == 3003
    assert {
        name: described(owner(document, name)) for name in VARIABLES if name != "seen"
    }.items() <= VARIABLES.items()


def test_debug_information_names_the_members(holders, start):
    check_member_names(scan(start(holders).pid))


def test_a_separate_debug_file_names_variables_and_members(build, start, tmp_path):
    program = shutil.copy(build("scan_holders.cpp", EAGER), tmp_path / "holders")
    subprocess.run(["objcopy", "--only-keep-debug", program, tmp_path / "holders.debug"], check=True)
    subprocess.run(["strip", program], check=True)
    nameless = scan(start(program).pid)["owners"]
    assert (
        nameless[0]["path"][0].startswith("holders+0x") and described(nameless[0]) == VARIABLES["job_queue"]
    )

    linked = tmp_path / "linked"
    subprocess.run(["objcopy", f"--add-gnu-debuglink={tmp_path}/holders.debug", program, linked], check=True)
    check_member_names(scan(start(linked).pid))


def test_paths_compare_across_a_restart(holders, start, tmp_path):
    first, second = start(holders), start(holders, "another", "length", "of", "arguments")
    for _ in range(5):
        second.ask("more")
    before, after = (
        scan(child.pid, "-o", tmp_path / name) for child, name in ((first, "old"), (second, "new"))
    )
    assert sorted(each["path"] for each in before["owners"]) == sorted(
        each["path"] for each in after["owners"]
    )

    assert (
        json.loads(leaktop("report", tmp_path / "new", "--format", "json").stdout)["owners"]
        == after["owners"]
    )
    compared = leaktop("diff", tmp_path / "old", tmp_path / "new")
    assert compared.returncode == 0 and "server -> cache -> entries" in compared.stdout


def test_the_text_names_the_largest_owners(holders, start):
    text = leaktop("scan", start(holders).pid).stdout
    assert "Nothing is lost" in text and "job_queue: std::map of 2,000 elements" in text


def test_the_way_in_that_names_the_holder_wins(build, start):
    document = scan(start(build("scan_tangles.cpp", EAGER, "-rdynamic", "-s")).pid)
    check_owners_add_up(document)
    # The variable that points into the ring has its one task.
    assert {"type": "Task", "bytes": 1999 * 56, "blocks": 1999} in owner(document, "registry", "+0x8")[
        "types"
    ]
    assert owner(document, "pool")["blocks"] == 8
    assert owner(document, "top_context", "+0x28")["blocks"] == 9
    assert described(owner(document, "waiters")) == ("linked structure", 1000, 1001)
    assert described(owner(document, "jobs", "[]", "+0x8")) == ("std::string", 600_000, 20)
    assert described(owner(document, "recycled_jobs", "[]", "+0x8")) == ("std::string", 9000, 120)


def test_one_torn_bucket_joins_no_table_to_a_tree(build, start):
    document = scan(start(build("scan_torn_bucket.cpp", EAGER, "-rdynamic", "-s")).pid)
    assert [owner(document, name)["blocks"] for name in ("tree", "table")] == pytest.approx(
        [5000, 5000], abs=5
    )
