"""`diff` on recordings of a real program: it says FIXED only where it saw the fix."""

import functools
import json
import shutil
import subprocess

import pytest
from click.testing import CliRunner

from tests.support import Child, Tracer, leaktop, require_tool, wait_until
from tracer.cli import leaktop as commands
from tracer.errors import LeaktopError
from tracer.store.recording import open_recording

pytestmark = pytest.mark.xdist_group("diff")  # so that the recordings are made once


def leaks_with_stacks(path):
    return _leaks_with_stacks(path, path.stat().st_mtime_ns)


@functools.cache
def _leaks_with_stacks(path, version):
    try:
        return sum(bool(finding.sites) for finding in open_recording(path).latest().findings)
    except LeaktopError as error:
        assert "holds no sample" in str(error)
        return 0


@pytest.fixture(scope="module")
def runs(root, build, tmp_path_factory):
    """The directory of the recordings, which are all made at once."""
    require_tool("strip")
    directory = tmp_path_factory.mktemp("runs")
    (rules := directory / "rules").write_text("leak:submit\n")
    leaky, mended, added = (
        build("two_versions.c", *flags) for flags in ([], ["-DMENDED"], ["-DMENDED", "-DADDED"])
    )

    def stripped(program, name):
        (directory / "debug").mkdir(exist_ok=True)
        shutil.copy(program, directory / "debug" / name)
        (directory / f"{name}.bin").mkdir()
        subprocess.run(["strip", "-o", copy := directory / f"{name}.bin" / program.name, program], check=True)
        return copy

    plans = {  # the command, and leaktop's options
        "leaky": ([leaky, 20], []),
        "lighter": ([leaky, 80], []),
        "mended": ([mended, 20], []),
        "idle": ([mended, 0], []),
        "filtered": ([leaky, 20], ["--module", "libm.so"]),
        "suppressed": ([leaky, 20], ["--suppressions", rules]),
        "stripped": ([stripped(leaky, "old"), 20], []),
        "stripped-added": ([stripped(added, "new"), 20], []),
    }
    started = []
    try:
        tracers = {}
        for name, (command, options) in plans.items():
            started.append(target := Child(command))
            assert target.line() == "ready"
            options = ["--format", "json", *options, "-o", directory / name]
            started.append(tracer := Tracer("record", target.pid, *options))
            tracers[name] = tracer
        for tracer in tracers.values():
            tracer.wait_for("attached")
        leaks = {"leaky": 2, "lighter": 2, "mended": 1, "stripped": 2, "stripped-added": 2}
        wait_until(
            lambda: all(leaks_with_stacks(directory / name) == leaks[name] for name in leaks), "findings"
        )
        for tracer in tracers.values():
            tracer.terminate()
        for tracer in tracers.values():
            tracer.result()
    finally:
        for child in reversed(started):
            child.end()
    return directory


def diff(runs, old, new, *options):
    """The exit status, and each difference by its function or else by the size of its blocks."""
    words = ("diff", runs / old, runs / new, "--format", "json", "--fail-on-leak", *options)
    done = CliRunner().invoke(
        commands, list(map(str, words))
    )  # Starting leaktop would take most of the time.
    differences = {}
    for each in json.loads(done.stdout)["differences"]:
        side = "old" if each["old"]["leaked_share"] else "new"
        if each["frames"]:
            size = each[side]["live_bytes"] // each[side]["live_blocks"]
            differences[each["frames"][0]["function"] or (side, size)] = each
    return done.exit_code, differences


def changes(*arguments):
    status, differences = diff(*arguments)
    return status, {name: each["change"] for name, each in differences.items()}


def test_a_real_fix_is_fixed(runs):
    assert changes(runs, "leaky", "mended") == (0, {"submit": "fixed", "reload": "unchanged"})
    assert changes(runs, "mended", "leaky") == (3, {"submit": "new", "reload": "unchanged"})
    text = leaktop("diff", runs / "leaky", runs / "mended").stdout
    assert "FIXED: submit" in text and "Builds that differ:\n  two_versions: " in text


@pytest.mark.parametrize(
    ("new", "reason"),
    [("idle", "made no allocation there"), ("filtered", "--module libm.so"), ("suppressed", "leak:submit")],
)
def test_a_run_that_did_not_see_the_code_confirms_nothing(runs, new, reason):
    submit = diff(runs, "leaky", new)[1]["submit"]
    assert submit["change"] == "unconfirmed" and reason in submit["note"]


def test_the_same_bug_under_another_load_is_unchanged(runs):
    for pair in (("leaky", "lighter"), ("lighter", "leaky")):
        assert changes(runs, *pair) == (0, {"submit": "unchanged", "reload": "unchanged"})


def test_unnamed_code_of_another_build_is_neither_merged_nor_fixed(runs):
    doubtful = {("old", 220): "unconfirmed", ("old", 3000): "unconfirmed"}
    assert changes(runs, "stripped", "stripped-added") == (
        3,
        doubtful | {("new", 3000): "new", ("new", 2200): "new"},
    )
    assert changes(runs, "stripped", "mended")[1] == doubtful | {"reload": "new"}


def test_one_build_matches_itself_with_and_without_its_symbols(runs):
    assert changes(runs, "stripped", "leaky") == (0, {"submit": "unchanged", "reload": "unchanged"})


def test_debug_files_tell_the_leaks_of_stripped_builds_apart(runs):
    pair, expected = (
        ("stripped", "stripped-added"),
        {"submit": "fixed", "reload": "unchanged", "audit": "new"},
    )
    assert changes(runs, *pair, "--debug-dir", runs / "debug") == (3, expected)
    assert changes(runs, *pair, "--debug-dir", runs / "debug/old", "--debug-dir", runs / "debug/new") == (
        3,
        expected,
    )


def test_a_debug_file_of_another_build_is_named_with_both_ids(runs):
    done = leaktop("report", runs / "stripped", "--debug-dir", runs / "debug/new", "--format", "json")
    result = json.loads(done.stdout)
    spot = result["blind_spots"][result["blind_spot_codes"].index("debug-file-of-another-build")]
    assert result["findings"][0]["frames"][0]["build_id"] in spot and "debug/new" in spot


def test_a_report_shows_the_filters_that_it_was_recorded_with(runs):
    assert "--module libm.so" in leaktop("report", runs / "filtered").stdout
    assert "--module libm.so" in leaktop("report", runs / "filtered", "--format", "html").stdout
    result = json.loads(leaktop("report", runs / "suppressed", "--module", "two", "--format", "json").stdout)
    assert result["filters"] == {"modules": ["two"], "suppressions": [str(runs / "rules")]}


@pytest.mark.parametrize("flags", [("-rdynamic", "-s"), ("-s",)], ids=["exported", "unnamed"])
def test_the_owners_of_two_scans_are_compared_across_versions(root, build, start, tmp_path, flags):
    for name, version, names in (("old", (), 2000), ("new", ("-DNEXT",), 12_000)):
        target = start(build("two_heaps.cpp", *flags, *version), names)
        assert leaktop("scan", target.pid, "-o", tmp_path / name).returncode == 0
    result = json.loads(leaktop("diff", tmp_path / "old", tmp_path / "new", "--format", "json").stdout)
    pool, *others = result["owners"]
    assert (pool["old"]["elements"], pool["new"]["elements"]) == (2000, 12_000)
    moved = [each for each in others if (each["old"] or each["new"])["elements"] == 1000]
    assert len(moved) == 2 and all(abs(each["change_bytes"]) < 1000 for each in moved)
    assert all(each["old"]["path"] != each["new"]["path"] for each in moved)
    report = json.loads(leaktop("report", tmp_path / "new", "--format", "json").stdout)
    assert report["owners"][0]["bytes"] == pool["new"]["bytes"]
