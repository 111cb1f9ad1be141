import json
import os
import re
import socket
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import sample_run
from tracer.blind_spots import BlindSpot
from tracer.errors import LeaktopError
from tracer.model import Job
from tracer.session.joining import joined, part_of, renumbered
from tracer.standing import Board, Standing
from tracer.views import formats
from tracer.views.exports import classad, memleak, metrics, prometheus
from tracer.views.exports.collectors import Collectors
from tracer.views.exports.standings import board_of, with_firsts_of_names

EMPTY = sample_run.snapshot(sites=(), findings=(), memory=None, growth=None, cost=None, smallest_leak=None)
FRAMELESS = sample_run.CACHE._replace(stack=sample_run.CACHE.stack._replace(frames=(), complete=False))


def text(name, snapshot=None):
    return formats.render(name, sample_run.Recorded(snapshot or sample_run.snapshot())).decode()


@pytest.mark.parametrize("name", [name for name in formats.FORMATS if name not in formats.BINARY])
def test_text_from_the_target_cannot_drive_a_terminal(name):
    rendered = text(name, sample_run.hostile_snapshot())
    assert "owned" in rendered and not re.search("[\x00-\x08\x0b-\x1f\u202e]", rendered)


@pytest.mark.parametrize("name", formats.FORMATS)
def test_every_format_takes_a_run_with_no_site_or_no_frame(name):
    empty = formats.render(name, sample_run.Recorded(EMPTY))
    assert formats.render(name, sample_run.Recorded(EMPTY._replace(sites=(FRAMELESS,)))) != empty


def test_folded_stacks_start_at_the_root_and_add_up():
    lines = text("folded").splitlines()
    assert "main;Sessions::remember;malloc 2000000" in lines
    assert "[incomplete stack];main;parse;malloc 1000" in lines
    assert sum(int(line.split()[-1]) for line in lines) == 11_061_000
    assert text("folded", EMPTY._replace(sites=(sample_run.site(1, "a;b"),))) == "main;a:b;malloc 1000\n"


def test_speedscope_has_a_profile_for_each_measure():
    file = json.loads(text("speedscope"))
    totals = {profile["name"]: profile["endValue"] for profile in file["profiles"]}
    assert totals == {"live bytes": 11_061_000, "growth an hour": 3000 * 3600, "open descriptors": 30}
    (stack,) = file["profiles"][2]["samples"]
    assert [file["shared"]["frames"][index]["name"] for index in stack] == ["main", "dial", "socket"]


def test_loss_records_call_lost_only_what_a_scan_found_lost():
    records = text("valgrind")
    assert "==4242== 20,000 bytes in 40 blocks are definitely lost in loss record 4 of 7\n" in records
    assert "==4242==    by 0x1234: Digest::load(char const*) (digest.cpp:69)\n" in records
    assert "2,000,000 bytes in 500 blocks are still reachable" in records
    assert "indirectly lost: 20,000 bytes in 40 blocks" in records
    assert "30 open file descriptors" in records
    unscanned = text(
        "valgrind",
        EMPTY._replace(sites=(sample_run.TABLE,), scanned=None, blind_spots=(BlindSpot("dark", "Dark."),)),
    )
    assert "lost" not in unscanned and "not scanned: 9,000,000 bytes in 1 blocks" in unscanned
    assert "Blind spot: Dark." in unscanned


def test_memleaks_layout_ends_with_the_largest_stack():
    assert re.match(r"\[\d\d:\d\d:\d\d\] Top 10 stacks with outstanding allocations:\n", text("memleak"))
    assert text("memleak").endswith(
        "\t9000000 bytes in 1 allocations from stack\n"
        "\t\t0x0000000000001234\tload_config() [queued]\n"
        "\t\t0x0000000000001234\tmain [queued]\n"
    )


def test_memleaks_options():
    def report(**options):
        return memleak.render_live(sample_run.Live(sample_run.snapshot()), memleak.Layout(**options)).decode()

    assert re.findall(r"(\d+) allocations", report(top=2, sort="count")) == ["60", "500"]
    assert "\t2048 bytes in 4 allocations" in report(older=28)
    assert "\taddr = 1d000 size = 512\n" in report(older=29, show_blocks=True)
    assert "from stack" not in report(older=30)


def attributes(snapshot):
    return dict(line.split(" = ", 1) for line in classad.render(snapshot).decode().splitlines())


def test_a_classad_says_undefined_rather_than_zero_when_it_cannot_tell():
    leaking, blind = attributes(sample_run.snapshot()), attributes(EMPTY)
    assert leaking.keys() == blind.keys()
    assert (leaking["LeaktopBytesPerHour"], leaking["LeaktopTopFunction"]) == ("10800000", '"Digest::load"')
    assert (blind["LeaktopBytesPerHour"], blind["LeaktopVerdict"]) == ("undefined", '"undecided"')
    assert attributes(EMPTY._replace(sites=(sample_run.TABLE,)))["LeaktopBytesPerHour"] == "0"
    unscanned = attributes(EMPTY._replace(sites=(sample_run.CACHE,), scanned=None))
    assert (unscanned["LeaktopBytesPerHour"], unscanned["LeaktopLostBytesPerHour"]) == (
        "7200000",
        "undefined",
    )


def series(exposition, name):
    samples = (sample for family in text_string_to_metric_families(exposition) for sample in family.samples)
    return [(sample.labels, sample.value) for sample in samples if sample.name == name]


def test_site_metrics_add_up_to_the_whole():
    exposition = text("prometheus")
    assert sum(value for _, value in series(exposition, "leaktop_site_live_bytes")) == 11_061_000
    labels = {"process": "queued", "kind": "heap", "function": "Digest::load", "module": "libqueue.so"}
    assert ({**labels, "verdict": "lost"}, 1000) in series(exposition, "leaktop_site_leak_bytes_per_second")


def test_site_labels_are_bounded_and_outlast_a_change_of_rank():
    sites = [
        sample_run.site(n, f"f{n}", live_bytes=999 - n, verdict="growing", bytes_per_second=1.0)
        for n in range(500)
    ]
    exported = metrics.Metrics()

    def functions(ranked):
        families = exported.of(board_of(EMPTY._replace(sites=ranked)))
        (rates,) = (family for family in families if family.name == "leaktop_site_leak_bytes_per_second")
        assert sum(sample.value for sample in rates.samples) == len(ranked)
        return {sample.labels["function"] for sample in rates.samples}

    first = functions(sites)
    assert first == {"[other]", *(f"f{n}" for n in range(metrics.MOST_SUSPECTS))}
    assert functions([sites[0], *reversed(sites[1:])]) == first
    assert functions(sites[:1]) == first - {"[other]"}
    assert "f499" in functions(sites[::-1])
    assert len(functions(sites[300:])) <= metrics.MOST_SUSPECTS + metrics.MOST_HOLDERS + 1


def sample_board():
    return board_of(sample_run.snapshot())


def test_the_textfile_is_public_and_says_when_the_run_has_ended(tmp_path):
    exporter = Collectors(path := tmp_path / "queue.prom", None, None)
    exporter.offer(sample_board)
    assert series(path.read_text(), "leaktop_attached") == [({"process": "queued", "textfile": "queue"}, 1)]
    exporter.close()
    assert series(path.read_text(), "leaktop_attached")[0][1] == 0
    assert os.listdir(tmp_path) == [path.name] and path.stat().st_mode & 0o777 == 0o644


def test_a_status_file_fails_early_or_not_at_all(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for name in ("fifo", "missing/file"):
        with pytest.raises(LeaktopError, match=name):
            Collectors(None, None, tmp_path / name)
    (directory := tmp_path / "comes and goes").mkdir()
    file = Collectors(None, None, directory / "ad")
    directory.rmdir()
    file.offer(sample_board)
    assert "No such file" in str(file.problems)
    directory.mkdir()
    file.close()
    assert not file.problems and "LeaktopAttached = false" in (directory / "ad").read_text()


def test_a_step_of_the_clock_does_not_make_the_figures_look_old():
    snapshot = sample_run.snapshot()
    exposition = prometheus.Exposition().render(board_of(snapshot, now=snapshot.started + 9e6)).decode()
    assert series(exposition, "leaktop_update_time_seconds")[0][1] == snapshot.started + 9e6
    assert all(
        value > snapshot.started + 9e6 for _, value in series(exposition, "leaktop_limit_time_seconds")
    )


def test_a_successor_does_not_inherit_the_rate_of_the_dead():
    dead, heir = sample_run.snapshot(), EMPTY._replace(target=EMPTY.target._replace(pid=7))
    dead, heir = renumbered(dead, 0), renumbered(heir, 1)
    run = joined(heir, [dead])._replace(parts=(part_of(heir, 1, 0, [dead]),))
    assert run.findings and not series(text("prometheus", run), "leaktop_leak_bytes_per_second")
    assert (attributes(run)["LeaktopPid"], attributes(run)["LeaktopLostBytesPerHour"]) == ("7", "undefined")


def test_processes_of_one_name_and_jobs_have_labels_and_ads_of_their_own(tmp_path):
    first = Standing("condor_schedd", 1, "waiting", 0)
    job = first._replace(pid=3, job=Job("12.0", "slot1_2", 'al"ice'))
    files = Collectors(tmp_path / "host.prom", None, tmp_path / "host.ad")
    files.offer(lambda: Board(with_firsts_of_names([job, first, first._replace(pid=2)])))
    assert [labels for labels, _ in series((tmp_path / "host.prom").read_text(), "leaktop_running")] == [
        {"process": "condor_schedd", "textfile": "host", **own}
        for own in (
            {"pid": "3", "job_id": "12.0", "slot": "slot1_2", "job_owner": 'al"ice'},
            {},
            {"pid": "2"},
        )
    ]
    assert 'LeaktopJobId = "12.0"' in (tmp_path / "host.ad").read_text()
    assert sorted(os.listdir(tmp_path)) == ["host-schedd.2.ad", "host-schedd.ad", "host.ad", "host.prom"]
    files.offer(lambda: Board((first,)), at_once=True)
    assert sorted(os.listdir(tmp_path)) == ["host.ad", "host.prom"]


def test_it_listens_on_loopback_unless_told_otherwise():
    exporter = Collectors(None, "0", None)
    try:
        assert exporter.url.startswith("http://127.0.0.1:")
        exporter.offer(sample_board)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(exporter.url) as answer:
            assert series(answer.read().decode(), "leaktop_resident_bytes")[0][1] == 40_000_000
    finally:
        exporter.close()


def test_addresses():
    parsed = [prometheus.parse_address(text) for text in ("80", ":80", "[::1]:80", "localhost:80")]
    assert [host for host, _ in parsed] == ["127.0.0.1", "127.0.0.1", "::1", "localhost"]
    for wrong in ("", "localhost", "65536", "::1:80", "-1"):
        with pytest.raises(LeaktopError, match="is not"):
            prometheus.parse_address(wrong)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(LeaktopError, match="in use"):
        prometheus.Server(str(taken.getsockname()[1]))
