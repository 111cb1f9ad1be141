"""Verdicts on the demo and on HTCondor's real leaks; tests/condor/README.md has the ground truth."""

import functools
import json
import re
import sys

import pytest

from tests.leaktop_cron import ad_path, cron_settings, shown_in_pool
from tests.support import Tracer, functions, leaktop, sites_through, wait_until
from tracer.errors import LeaktopError
from tracer.store.recording import open_recording


def verdicts(document, function):
    return {site["verdict"] for site in sites_through(document, function)}


def sites_of(document, finding):
    return [site for site in document["sites"] if site["id"] in finding["site_ids"]]


def lost(document):
    return [finding for finding in document["findings"] if finding["verdict"] == "lost"]


def passes(site, function):
    return any(function in name for name in functions(site))


def start_script(start, lab, script, *arguments):
    """Its pid, once it has loaded the bindings and made its first calls."""
    child = start(sys.executable, lab.scripts / script, *arguments, "--seconds", 300, ready=False)
    pid = int(re.match(r"pid=(\d+)", child.line())[1])
    assert child.line()
    return pid


def is_growing(path, function):
    try:
        findings = open_recording(path).latest().findings
    except LeaktopError:  # it has no sample yet
        return False
    return any(function in (frame.function or "") for finding in findings for frame in finding.frames)


def test_the_demo_has_two_losses_a_hoard_a_cache_and_a_one_off(root, children):
    children.append(
        tracer := Tracer("demo", "--duration", 25, "--scan", "--format", "json", "--fail-on-leak")
    )
    document = tracer.result(status=3)
    found = [(each["verdict"], each["kind"], each["frames"][0]["function"]) for each in document["findings"]]
    assert [(verdict, kind, name.partition("(")[0]) for verdict, kind, name in found] == [
        ("lost", "heap", "QueueClient::query"),
        ("lost", "file", "LogReader::reopen"),
        ("growing", "heap", "JobHistory::append"),
    ]
    assert document["findings"][-1]["owner"][0] == "jobHistory"
    assert verdicts(document, "SessionCache::") == verdicts(document, "loadConfiguration") == {"steady"}


def test_the_schedds_leaks_are_told_from_its_caches_and_its_queue(lab, attach, tmp_path):
    pid = lab.start("noisy-cron", *cron_settings())
    # The total is to be nearly exact. On a small budget the gate may leave, or miss the start of the burst
    # where that shares a bucket with churn.
    tracer = attach(pid, "--budget", 100, "--scan", "-o", tmp_path / "run", "--classad", ad_path(lab))
    lab.load("plain", 20)
    lab.load("control", 2000, 2)
    lab.load("throughput", 1)
    buffer_grows = functools.partial(is_growing, tmp_path / "run", "StderrHandler")
    wait_until(buffer_grows, "the buffer's verdict")  # first, as the rate of a burst fades after its end
    lab.load("factory", 400)
    wait_until(buffer_grows, "the buffer's verdict")
    document = tracer.finish()

    first, *others = lost(document)
    assert first == document["findings"][0]
    assert all(passes(site, "QmgmtHandleSetJobFactory") for site in sites_of(document, first))
    assert first["live_bytes"] == pytest.approx(400 * 5264, rel=0.15)
    # Spawning the cron job leaks too.
    assert all(passes(site, "CreateProcessForkit") for each in others for site in sites_of(document, each))
    assert sites_through(document, "KeyCacheEntry")
    (buffer,) = (site for site in sites_through(document, "StderrHandler") if site["live_bytes"] > 100_000)
    assert buffer["verdict"] == "growing" and 1000 < buffer["bytes_per_second"] < 2 * 16384  # load slows cron

    hourly = round(3600 * sum(finding["bytes_per_second"] for finding in document["findings"]))
    # The pool shows earlier ads of the run first. Rounding may differ in the last digit.
    last_ads = [["lost", str(hourly + off)] for off in (-1, 0, 1)]
    wait_until(lambda: shown_in_pool(lab).split()[:2] in last_ads, "the last ClassAd")
    assert shown_in_pool(lab).split()[2] in str(first["frames"][0]["function"])


def test_submit_is_lost_and_query_is_not(lab, start, attach):
    lab.start()
    pids = [start_script(start, lab, "bindings_leak.py", call) for call in ("submit", "query")]
    tracers = [attach(pid, "--scan", "--duration", 8) for pid in pids]
    submit, query = (tracer.result() for tracer in tracers)
    first = submit["findings"][0]
    assert first["verdict"] == "lost" and lost(query) == []
    for function in ("insert_macro", "setup_macro_defaults"):
        assert any(passes(site, function) for site in sites_of(submit, first))


def test_the_event_log_leak_is_lost_and_diff_shows_that_other_versions_lack_it(lab, start, attach, tmp_path):
    variants = leaky, old, fixed = [tmp_path / name for name in ("leaky", "old", "fixed")]
    pids = [start_script(start, lab, "eventlog_leak.py", path.name) for path in variants]
    tracers = [attach(pid, "--scan", "--duration", 20, "-o", path) for pid, path in zip(pids, variants)]
    document, *controls = (tracer.result() for tracer in tracers)
    (finding,) = document["findings"]
    assert finding["verdict"] == "lost" and any(
        passes(s, "instantiateEvent") for s in sites_of(document, finding)
    )
    assert [control["findings"] for control in controls] == [[], []]

    def diff(before, after):
        done = leaktop("diff", before, after, "--format", "json", "--fail-on-leak")
        return done.returncode, [
            difference["change"] for difference in json.loads(done.stdout)["differences"]
        ]

    assert diff(old, leaky) == (3, ["new"])
    assert diff(leaky, fixed) == diff(leaky, old) == (0, ["fixed"])
    assert diff(leaky, leaky) == (0, ["unchanged"])
    assert diff(old, fixed) == (0, [])
