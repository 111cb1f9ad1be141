"""Each export, read by the program that it is meant for."""

import json
import re
import socket
import subprocess
import urllib.parse
import urllib.request

import pytest

from tests import sample_run
from tests.leaktop_cron import ad_path, cron_settings, shown_in_pool
from tests.support import PATIENCE, ROOT, require_tool, wait_until
from tracer.blind_spots import BlindSpot
from tracer.views.exports import classad, pprof, prometheus
from tracer.views.exports.collectors import Collectors
from tracer.views.exports.standings import board_of

CONTRIB = ROOT / "contrib"
RULES = CONTRIB / "prometheus" / "leaktop.rules.yml"


def run(*command, **options):
    require_tool(command[0])
    done = subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_pprof_reads_the_profile(tmp_path):
    (path := tmp_path / "heap.pb.gz").write_bytes(
        pprof.render(sample_run.snapshot(blind_spots=(BlindSpot("dark", "Dark."),)))
    )

    def report(*options):
        return run("go", "tool", "pprof", "-nodefraction=0", *options, path)

    top = report("-top", "-unit=B", "-lines")
    assert "Type: inuse_space" in top and "of 11061000B total" in top and "Blind spot: Dark." in top
    assert "File: queued" in top and re.search(r"\n +9000000B .* load_config", top)
    assert re.search(r" 60000B .* Digest::load /src/digest.cpp:69\n", top)
    assert re.search(r"_M_realloc_insert.* \(inline\)", top)
    assert "60000B" in report("-top", "-unit=B", "-tagfocus=verdict=lost")
    assert "of 30 total" in report("-top", "-sample_index=descriptors")
    assert "of 631 total" in report("-top", "-inuse_objects")


@pytest.mark.parametrize("snapshot", [sample_run.snapshot(), sample_run.hostile_snapshot()])
def test_promtool_has_no_complaint(snapshot):
    assert run("promtool", "check", "metrics", input=prometheus.render(snapshot).decode()) == ""


def test_the_alerts_fire_on_a_leak_a_death_and_a_silence_and_on_nothing_else(tmp_path):
    """Each process is on a host of its own name. There is a sample a minute."""

    def host(name, lost="0x90", growing="0x90", updated="0+60x90", up="1x90", running="1x90", room="1e12x90"):
        labels = f'process="{name}",instance="{name}"'
        values = {
            f'leak_bytes_per_second{{{labels},verdict="lost"}}': lost,
            f'leak_bytes_per_second{{{labels},verdict="growing"}}': growing,
            f"headroom_bytes{{{labels}}}": room,
            f"running{{{labels}}}": running,
            f"target_up{{{labels}}}": up,
            f"update_time_seconds{{{labels}}}": updated,
        }
        return [{"series": f"leaktop_{series}", "values": value} for series, value in values.items()]

    def alert(name, severity, summaries, by=("process", "instance")):
        expected = [
            {
                "exp_labels": dict.fromkeys(by, process) | {"severity": severity},
                "exp_annotations": {"summary": words},
            }
            for process, words in summaries.items()
        ]
        return {"eval_time": "80m", "alertname": name, "exp_alerts": expected}

    inputs = [
        *host("live", lost="1000x90", room="7200000x90"),
        *host("flickering", lost="0x19 1000x9 0 1000x9 stale 1000x14 0 1000x34", growing="1000x19 0x70"),
        *host("cache", growing="0x49 50000x9 0x30"),
        *host("stale", lost="1000x90", updated="0x90"),
        *host("stopped", lost="1000x90", updated="0x90", running="0x90"),
        *host("dead", lost="1000x90", up="1x49 0x40"),
        *({**each, "values": "1x30 stale"} for each in host("gone")),
        {"series": 'leaktop_target_up{process="job",pid="7"}', "values": "0x90"},
    ]
    alerts = [
        alert(
            "MemoryLeak",
            "warning",
            {name: f"{name} grows by 3.6MB an hour" for name in ("live", "flickering")},
        ),
        alert("LeakExhaustsMemory", "critical", {"live": "live runs out of memory in 2h 0m 0s"}),
        alert("LeaktopTargetDown", "warning", {"dead": "dead is not running"}),
        alert(
            "LeaktopStalled",
            "warning",
            {"stale": "leaktop no longer reports on stale, and did not end in order"},
        ),
        alert(
            "LeaktopVanished",
            "warning",
            {"gone": "leaktop's series from gone have vanished"},
            by=["instance"],
        ),
    ]
    plan = {
        "rule_files": [str(RULES)],
        "tests": [{"interval": "1m", "input_series": inputs, "alert_rule_test": alerts}],
    }
    (tmp_path / "plan.yml").write_text(json.dumps(plan))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "plan.yml")
    exposition = prometheus.render(sample_run.snapshot()).decode()
    assert all(f"\n{name}{{" in exposition for name in re.findall(r"leaktop_\w+", RULES.read_text()))


def test_prometheus_scrapes_the_exporter(tmp_path, start):
    require_tool("prometheus")
    exporter = Collectors(None, "0", None)
    exporter.offer(lambda: board_of(sample_run.snapshot()))
    job = {
        "job_name": "leaktop",
        "static_configs": [{"targets": [urllib.parse.urlparse(exporter.url).netloc]}],
    }
    settings = {"global": {"scrape_interval": "1s"}, "rule_files": [str(RULES)], "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = ("--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}")
    server = start("prometheus", *options, "--log.level=error", ready=False, cwd=tmp_path)
    query = urllib.parse.quote('leaktop_site_leak_bytes_per_second{verdict="lost"} > 0')

    def answer():
        assert server.poll() is None
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://{address}/api/v1/query?query={query}") as reply:
                return json.load(reply)["data"]["result"]
        except OSError:
            return None

    try:
        (leak,) = wait_until(answer, "a scrape")
    finally:
        exporter.close()
    assert (leak["metric"]["function"], leak["value"][1]) == ("Digest::load", "1000")


@pytest.mark.parametrize("name", ["leaktop@.service", "leaktop-watch.service"])
def test_systemd_accepts_the_unit(name, tmp_path):
    """It would complain of a program that is not installed."""
    text = (CONTRIB / "systemd" / name).read_text()
    (unit := tmp_path / name).write_text(text.replace("ExecStart=leaktop", "ExecStart=true"))
    assert "leaktop" not in run("systemd-analyze", "verify", "--man=no", unit)


def test_condor_status_shows_what_the_cron_job_prints(lab):
    lab.start(*cron_settings())
    odd = sample_run.site(1, 'a"b\\ $(X)', verdict="growing", bytes_per_second=1.0)
    for snapshot, expected in (
        (sample_run.snapshot(), "lost 10800000 Digest::load"),
        (sample_run.snapshot(sites=(odd,), findings=()), "growing 3600 a?b? $"),
        (sample_run.snapshot(sites=(sample_run.TABLE,), findings=()), "steady 0 undefined"),
    ):
        ad_path(lab).write_bytes(classad.render(snapshot))
        wait_until(lambda expected=expected: shown_in_pool(lab) == expected, expected)
