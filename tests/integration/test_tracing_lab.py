"""Totals and stacks on HTCondor's real leaks; tests/condor/README.md has the ground truth."""

import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.support import functions, sites_through, total, wait_until

FOR_WHOLE_TOTALS = ("--budget", 20)  # on a loaded machine, the default can make the gate leave


def test_late_materialization_is_measured_while_the_schedd_keeps_answering(lab, attach):
    tracer = attach(lab.start(), *FOR_WHOLE_TOTALS)
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(lab.load, "factory", 1000)
        while not loading.done():
            lab.schedd("run", "condor_q")
            wait([loading], timeout=1)
        loading.result()
    document = tracer.finish()
    lab.schedd("run", "condor_q")

    assert document["engine"] == "gate"
    assert total(document, "QmgmtHandleSetJobFactory") == pytest.approx(1000 * 5264, rel=0.15)
    for site in sites_through(document, "QmgmtHandleSetJobFactory"):
        assert site["stack_complete"] and "dc_main(int, char**)" in functions(site)


def test_a_child_that_shares_the_heap_is_counted_and_forked_workers_are_not(lab, attach):
    def spawns():
        return (
            (lab.directory / "root/pool/log/SchedLog").read_text().count("Create_Process: using fast clone")
        )

    schedd = lab.start("noisy-cron", "SCHEDD_DEBUG=D_FULLDEBUG")
    lab.load("fill", 50)  # a burst would thin the calls around it
    tracer = attach(schedd, "--budget", 100)
    first = spawns()
    for _ in range(5):
        lab.schedd("run", "condor_q", "-long")
    wait_until(lambda: spawns() > first + 6, "the cron job to run")
    document = tracer.finish()

    [leak] = [
        site for site in sites_through(document, "CreateProcessForkit::exec") if site["live_bytes"] % 65 == 0
    ]
    assert 5 <= leak["live_blocks"] == leak["live_bytes"] / 65 <= spawns()
    assert "ForkWorker::Fork: New child" in (lab.directory / "root/pool/log/SchedLog").read_text()
    assert not sites_through(document, "QueryJobAdsContinuation::finish")


def test_only_the_leaky_event_log_reader_holds_its_events(lab, start, attach):
    events, runs = 80_000, {}
    for variant in ("leaky", "old", "fixed"):
        script = lab.scripts / "eventlog_leak.py"
        child = start(
            sys.executable, script, variant, "--events", events, "--rate", 5000, "--seconds", 600, ready=False
        )
        child.line()
        before = int(re.match(r"events=(\d+)", child.line())[1])
        child.send_signal(signal.SIGSTOP)
        runs[variant] = child, attach(child.pid, *FOR_WHOLE_TOTALS), events - before
    for child, _, _ in runs.values():
        child.send_signal(signal.SIGCONT)

    for variant, (_, tracer, traced) in runs.items():
        document = tracer.result()
        if variant != "leaky":
            assert total(document, "instantiateEvent", "live_blocks") < traced / 100
            continue
        assert total(document, "readEventNormal") == pytest.approx(133 * traced, rel=0.15)
        frames = [frame for site in document["sites"] for frame in site["frames"]]
        makers = [frame for frame in frames if (frame["function"] or "").startswith("instantiateEvent")]
        assert makers and all(
            frame["file"].endswith("condor_event.cpp") and frame["line"] for frame in makers
        )
