import os
import random
import re
import sqlite3
import subprocess
import sys
import textwrap
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import sample_run
from tests.support import LEAKTOP, PATIENCE, ROOT
from tracer.blind_spots import filters
from tracer.errors import LeaktopError
from tracer.model import BlockGroup, Evidence, Frame, Heap, Loss, Owner, Reachability, Suppressed, TypeShare
from tracer.store import limits, samples, schema, tables
from tracer.store.recording import open_recording
from tracer.store.writer import Writer, save


def record(path, *snapshots, **options):
    writer = Writer(path, **options)
    for snapshot in snapshots[:-1]:
        writer.add(snapshot)
        writer.wait()
    writer.close(snapshots[-1])
    assert writer.problem is None
    return path


def listed(snapshot):
    return snapshot._replace(sites=list(snapshot.sites), findings=list(snapshot.findings))


def moment(seconds, *sites):
    return sample_run.snapshot(seconds=float(seconds), sites=sites, findings=())


def rising(seconds):
    return moment(seconds, sample_run.site(7, "leak", live_bytes=100 * seconds, live_blocks=seconds))


EVIDENCE = Evidence("scans", 5000.0, 30.0, 12, 1, 1e-6)


def heap(seconds):
    pool = Owner(
        ("pool", "+8"), 1000 * seconds, seconds, seconds, (TypeShare(None, 99, 9),), "growing", 1000.0
    )
    losses = (Loss("Job", 24, seconds, "lost", 24.0, 1.0, EVIDENCE, 2),)
    return Heap(seconds - 0.5, 1024 * seconds, 2 * seconds, (pool._replace(evidence=EVIDENCE),), losses, 7, 8)


def scanned(seconds, scanned_at=None):
    """A pool grows, and has a site. So does a loss, which has none."""
    at = scanned_at or seconds
    held = Reachability(0, 0, 0, 1000 * at, ("pool", "+8"))
    site = sample_run.site(7, "intern", live_bytes=1000 * seconds, live_blocks=seconds, reachability=held)
    site = site._replace(verdict="growing", bytes_per_second=1000.0, evidence=EVIDENCE)
    owned = sample_run.finding(site)._replace(owner=("pool", "+8"), piled_bytes=10**6, note="A cache?", pid=9)
    lost = owned._replace(sites=(), frames=(), owner=None, verdict="lost", type="Job", sizes=(24,))
    findings = (lost._replace(evidence=EVIDENCE), owned)
    return moment(seconds, site)._replace(findings=findings, heap=heap(at), scanned=at - 0.5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "odd ?#% name.leaktop"


@pytest.mark.parametrize(
    "snapshot",
    [
        sample_run.snapshot(suppressed=(Suppressed("leak:x", 1, 2, 3),), ended="it exited"),
        sample_run.snapshot(lost_earlier=(BlockGroup("FILE", 472, 3),)),
        sample_run.hostile_snapshot(),
        scanned(5)._replace(blind_spots=(filters.MODULE_FILTER_EMPTY(text="x"),)),
        sample_run.snapshot(sites=(), findings=(), memory=None, growth=None, cost=None),
        moment(1, sample_run.site(0, Frame(None, None, 2**64 - 1), pid=77, live_bytes=2**50)),
    ],
)
def test_a_snapshot_comes_back_as_it_was(path, snapshot):
    assert open_recording(record(path, snapshot)).latest() == listed(snapshot)
    assert os.listdir(path.parent) == [path.name]
    assert path.stat().st_mode & 0o777 == 0o600


def test_numpy_numbers_are_stored_as_numbers(path):
    site = sample_run.site(np.int64(3), "f", live_bytes=np.int64(9), exact=np.bool_(False))
    assert open_recording(record(path, moment(1, site))).latest().sites == [site]


def test_history_is_zero_while_a_site_holds_nothing_and_counts_descriptors(path):
    site, sockets = sample_run.site(9, "f"), sample_run.SOCKETS
    recording = open_recording(record(path, moment(1, site), moment(2), moment(3, site, sockets)))
    assert list(recording.history(9).seconds) == [1, 2, 3]
    assert list(recording.history(9).values) == [1000, 0, 1000]
    assert list(recording.history(sockets.id).values) == [0, 0, 30]
    assert recording.resident_history().values == [40_000_000] * 3


def test_every_scan_is_kept_once_though_most_snapshots_are_not(path):
    moments = [scanned(seconds, seconds - seconds % 2) for seconds in range(1000, 1020)]
    recording = open_recording(record(path, *moments))
    assert len(recording.history(7).seconds) < 5
    assert recording.scans() == tuple(heap(seconds) for seconds in range(1000, 1020, 2))


def test_scans_are_thinned_with_age(path, monkeypatch):
    monkeypatch.setattr(tables, "MOST_SCANS", 40)
    moments = [scan.seconds for scan in open_recording(record(path, *map(scanned, range(1, 300)))).scans()]
    assert (moments[0], moments[-1], len(moments)) == (0.5, 298.5, 40)
    assert np.diff(moments).max() < 20 and np.diff(moments)[-1] == 1


def test_a_range_has_its_own_scans_and_what_the_last_of_them_found(path):
    recording = open_recording(record(path, *map(scanned, range(1, 61))), since=10, until=40)
    assert [scan.seconds for scan in recording.scans()] == [seconds + 0.5 for seconds in range(10, 40)]
    assert recording.latest().heap.live_bytes == heap(40).live_bytes
    assert recording.latest().sites[0].reachability.held_bytes == 40_000


def test_the_scans_of_a_process_that_was_restarted_are_not_mixed_with_its_successors(path):
    before = scanned(1)._replace(target=scanned(1).target._replace(pid=1))
    assert open_recording(record(path, before, scanned(2))).scans() == (heap(2),)


def test_save_keeps_a_sources_scans(path):
    source = sample_run.Recorded(scanned(30))
    source.scans = lambda: tuple(map(heap, (10, 20, 30)))
    save(source, path)
    assert open_recording(path).scans() == source.scans()


def test_a_finding_outlives_its_sites(path):
    (lost, owned) = open_recording(record(path, scanned(9)._replace(sites=()))).latest().findings
    assert (lost.verdict, owned.sites, owned.live_bytes, owned.frames[0].function) == (
        "lost",
        (),
        9000,
        "intern",
    )


def test_sites_that_hold_nothing_at_the_end_are_kept_with_their_calls(path):
    emptied = sample_run.site(
        8,
        "churn",
        live_bytes=0,
        live_blocks=0,
        allocated_blocks=5,
        freed_blocks=5,
        age=None,
        exact=False,
        peak=70,
    )
    recording = open_recording(record(path, rising(1)._replace(emptied=[emptied])))
    assert recording.with_emptied_sites().latest().emptied == [emptied]
    unfinished = open_recording(record(path, rising(1), overwrite=True))
    assert unfinished.with_emptied_sites().latest().emptied is None


def test_names_that_arrive_later_replace_the_addresses(path):
    bare, named = sample_run.site(1, Frame(None, "/lib/x.so", 16)), sample_run.site(1, "named")
    assert open_recording(record(path, moment(1, bare), moment(2, named))).latest().sites == [named]


def test_the_file_is_never_more_than_eight_seconds_behind(path):
    writer = Writer(path)
    for seconds in [*range(1, 60), *range(5000, 5030)]:
        writer.add(rising(seconds))
        writer.wait()
        assert seconds - open_recording(path).latest().seconds <= 8
    writer.close()
    assert open_recording(path).latest().seconds == 5029


@pytest.mark.parametrize("lock", ["BEGIN", "BEGIN EXCLUSIVE"])
def test_a_reader_that_keeps_its_lock_neither_delays_nor_loses_a_sample(path, lock):
    writer = Writer(path)
    with closing(sqlite3.connect(path)) as reader:
        reader.execute(lock)
        reader.execute("SELECT * FROM samples").fetchall()
        for seconds in (1, 2):
            writer.add(rising(seconds))
            writer.wait()
            assert open_recording(path).latest() == listed(rising(seconds))
        writer.close(rising(3))
    assert writer.problem is None and os.listdir(path.parent) == [path.name]
    assert list(open_recording(path).history(7).values) == [100, 200, 300]


def test_a_value_that_cannot_be_stored_does_not_end_the_run(path):
    writer = Writer(path)
    writer.add(moment(1, sample_run.site(7, "\udc80")))
    writer.wait()
    assert "surrogate" in writer.problem
    writer.close(rising(2))
    assert open_recording(path).latest() == listed(rising(2))


def test_a_file_is_replaced_only_when_asked_and_only_by_a_sample(path):
    path.write_text("precious")
    with pytest.raises(LeaktopError, match="exists"):
        Writer(path)
    Writer(path, overwrite=True).discard()
    assert path.read_text() == "precious"
    Path(f"{path}-journal").write_text("left by the old file")
    record(path, rising(1), rising(2), overwrite=True)
    assert list(open_recording(path).history(7).values) == [100, 200]
    assert os.listdir(path.parent) == [path.name]
    assert path.stat().st_mode & 0o777 == 0o600


def test_only_a_regular_file_is_replaced(tmp_path):
    (tmp_path / "link").symlink_to("fifo")
    os.mkfifo(tmp_path / "fifo")
    for name in ("link", "fifo", "."):
        with pytest.raises(LeaktopError, match=r"not a regular file|Is a directory"):
            Writer(tmp_path / name, overwrite=True)
    with pytest.raises(LeaktopError, match="No such file"):
        Writer(tmp_path / "missing" / "file")
    assert sorted(os.listdir(tmp_path)) == ["fifo", "link"]


def test_discard_leaves_nothing(path):
    Writer(path).discard()
    assert not os.listdir(path.parent)


def test_save_keeps_a_sources_history(path):
    source = sample_run.Recorded(sample_run.snapshot())
    source.scans = tuple
    save(source, path)
    saved = open_recording(path)
    assert saved.latest() == listed(source.latest())
    for site in source.latest().sites:
        assert list(saved.history(site.id).values) == pytest.approx(source.history(site.id).values, abs=1)
    assert saved.resident_history() == source.resident_history()


KILLED_IN_MID_COMMIT = """
import os, sqlite3, sys
database = sqlite3.connect(sys.argv[1])
database.execute("PRAGMA cache_size = 1")
database.execute("DELETE FROM totals")
database.execute("UPDATE samples SET sites = zeroblob(1000000)")
os.kill(os.getpid(), 9)
"""


def test_a_commit_that_was_cut_short_is_undone_without_touching_the_file(path):
    record(path, rising(1), rising(2))
    subprocess.run([sys.executable, "-c", KILLED_IN_MID_COMMIT, path], cwd=ROOT)
    before = path.read_bytes()
    assert len(before) > 1_000_000 and Path(f"{path}-journal").exists()
    assert list(open_recording(path).history(7).values) == [100, 200]
    assert path.read_bytes() == before


ENDLESS = "WITH RECURSIVE ones(n) AS (SELECT 1 UNION ALL SELECT n FROM ones) SELECT * FROM ones"


def change(path, statement):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(statement)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("PRAGMA user_version = 99", "newer leaktop: it has format 99"),
        ("PRAGMA application_id = 5", "another program's SQLite"),
        ("DROP TABLE sites", "damaged: no such table"),
        ("DELETE FROM frames", "damaged: it refers to a missing entry"),
        ("UPDATE totals SET live_bytes = 'many'", "damaged: totals.live_bytes"),
        ("UPDATE totals SET verdict = 'fine'", "damaged: 'fine' is not one of"),
        ("UPDATE samples SET summary = '{}'", "damaged"),
        ("UPDATE samples SET sites = x'00'", "damaged"),
        ("DELETE FROM samples", "holds no sample"),
        ("UPDATE samples SET summary = json_set(summary, '$.target.command', 5)", "int where str belongs"),
        ("UPDATE findings SET owner = '[[]]'", "list where str belongs"),
        ("UPDATE scans SET result = substr(result, 1, 40)", "a scan is cut short"),
        ("DELETE FROM scans", "missing entry"),
        (f"DROP TABLE frames; CREATE VIEW frames AS {ENDLESS}", "frames is not a table"),
    ],
)
def test_a_bad_database_is_explained(path, statement, cause):
    change(record(path, scanned(1)), statement)
    with pytest.raises(LeaktopError, match=cause):
        open_recording(path).history(7)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b'{"schema": 1}', "it is JSON"),
        (b"\x7fELF", "not an SQLite"),
        (b"SQLite f", "cut short"),
    ],
)
def test_a_foreign_file_is_explained(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(LeaktopError, match=cause):
        open_recording(path)


def endless_zeros():
    """2 GB of them, in 2 MB. Each flush makes the next block independent, so one can be repeated."""
    stream = zlib.compressobj()
    start = stream.compress(bytes([1] * 7)) + stream.flush(zlib.Z_FULL_FLUSH)
    return start + (stream.compress(bytes(7 << 20)) + stream.flush(zlib.Z_FULL_FLUSH)) * 300


@pytest.mark.parametrize(
    ("statement", "value"),
    [
        ("UPDATE samples SET summary = ?", lambda: "[" * 100_000 + "]" * 100_000),
        ("UPDATE samples SET sites = ? WHERE seconds = 3", endless_zeros),
        ("UPDATE scans SET result = ?", endless_zeros),
        ("UPDATE sites SET frames = ?", lambda: str([0] * (limits.MOST_FRAMES_OF_A_STACK + 1))),
        (None, None),
    ],
    ids=["deep summary", "sample", "scan", "stack", "file"],
)
def test_an_oversized_recording_is_refused_in_little_memory(path, statement, value):
    record(path, *map(scanned, range(1, 5)))
    if statement:
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(statement, (value(),))
    else:
        os.truncate(path, limits.MOST_FILE_BYTES + 1)
    command = ["prlimit", "--as=1000000000", *LEAKTOP, "report", path, "--since", "2s"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1 and "too large to be a recording" in done.stderr.splitlines()[0], done.stderr


def test_any_damage_gives_a_message_or_a_result(path):
    whole = record(path, rising(1), sample_run.snapshot()).read_bytes()
    for length in range(100, len(whole), 1500):
        path.write_bytes(whole[:length])
        with pytest.raises(LeaktopError, match="damaged"):
            open_recording(path)
    used = [place for place, byte in enumerate(whole) if byte]
    chance, refused = random.Random(1), 0
    for place in chance.sample(used, 400):
        path.write_bytes(whole[:place] + chance.randbytes(1) + whole[place + 1 :])
        try:
            open_recording(path).history(1)
        except LeaktopError:
            refused += 1
    assert refused > 100


def test_a_later_release_reads_this_format(path, monkeypatch):
    before = record(path, rising(1)).read_bytes()
    monkeypatch.setattr(
        schema, "MIGRATIONS", (*schema.MIGRATIONS, "UPDATE sites SET allocator = 'migrated';")
    )
    assert open_recording(path).latest().sites[0].stack.allocator == "migrated"
    assert path.read_bytes() == before


@given(st.dictionaries(st.integers(0, 2**31), st.integers(-(2**50), 2**50)))
def test_packed_totals_come_back(held):
    packed = samples.pack_sites({"id": list(held), "live_bytes": list(held.values())})
    assert list(zip(*samples.unpack_sites(packed, len(held), ["id", "live_bytes"]).values())) == sorted(
        held.items()
    )


def test_the_documented_recipe_unpacks_a_sample():
    recipe = re.search(
        r"\n(    data = zlib.*?)\n\n", (ROOT / "docs/internals/format.md").read_text(), re.DOTALL
    )
    names = {
        "blob": samples.pack_sites({"id": [900, 4], "live_bytes": [2**40, 7]}),
        "zlib": zlib,
        "numpy": np,
    }
    exec(textwrap.dedent(recipe[1]), names)
    assert (list(names["ids"]), list(names["live_bytes"])) == ([4, 900], [7, 2**40])
