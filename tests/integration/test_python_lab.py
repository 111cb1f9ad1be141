"""Leaks of Python objects in HTCondor's real bindings."""

import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import PATIENCE, Tracer, functions, leaktop

NAMES = ["ClusterId", "ProcId", "JobStatus", "Owner"]
# In 23.9.6 a query loses one `bytes` for each name. With a count it makes so many calls, and then only waits.
POLLER = f"""import os, sys, time, htcondor2
schedd, collector = htcondor2.Schedd(), htcondor2.Collector()
def poll_queue():
    return schedd.query(projection={NAMES})
def find_schedds():
    return collector.locateAll(htcondor2.DaemonType.Schedd)
call, count = globals()[sys.argv[1]], int(sys.argv[2])
for _ in range(count):
    call()
print(os.getpid(), flush=True)
while not count:
    call()
    time.sleep(0.02)
sys.stdin.read()
"""


@pytest.fixture
def poller(lab, start):
    def start_poller(call, count=0):
        command = [lab.scripts / "schedd", "run", "python3", "-c", POLLER, call, count]
        return int(start(*command, ready=False, stderr=subprocess.DEVNULL).line())

    lab.start()
    return start_poller


def test_a_scan_counts_the_lost_bytes_objects(poller):
    scan = json.loads(leaktop("scan", poller("poll_queue", 1000), "--format", "json").stdout)
    lost = sum(group["blocks"] for group in scan["groups"] if group["type"] == "bytes")
    assert lost == pytest.approx(1000 * len(NAMES), rel=0.1)


def test_a_plain_run_leads_with_the_loss_and_its_line(poller, children, tmp_path):
    """Scans come late on a busy machine, so each run lasts until it has a verdict."""

    def run(call):
        recording, deadline = tmp_path / f"{call}.leaktop", time.monotonic() + 2 * PATIENCE
        children.append(tracer := Tracer("top", poller(call), "--batch", "-o", recording))
        while not re.match(r"lost .*\[object\]", line := tracer.line()):
            assert tracer.poll() is None and time.monotonic() < deadline, line
        tracer.terminate()
        tracer.communicate()
        return json.loads(leaktop("report", recording, "--format", "json").stdout)

    calls = ["poll_queue", "find_schedds"]
    with ThreadPoolExecutor() as pool:
        for call, result in zip(calls, pool.map(run, calls)):
            first = result["findings"][0]
            assert (first["verdict"], first["kind"]) == ("lost", "object"), result["findings"]
            sites = [site for site in result["sites"] if site["id"] in first["site_ids"]]
            assert sites and all(call in functions(site) for site in sites)
