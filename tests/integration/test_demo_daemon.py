import re
import subprocess

from tests.support import PATIENCE, require_tool
from tracer.built import built


def test_it_imports_its_allocator_and_ends_with_its_input(start):
    daemon = start(built("leaktop-demo"))
    for name in ("leaktop-demo", "libdemo_utils.so"):
        assert b"U _Znwm" in subprocess.check_output(["nm", "--dynamic", built(name)])
    daemon.stdin.close()
    assert daemon.wait(PATIENCE) == 0


def test_valgrind_finds_its_two_losses_and_no_other(start):
    require_tool("valgrind")
    # It reads at most 256 bytes a tick, so this input lasts for 20 ticks.
    command = ["valgrind", "--leak-check=full", "--show-leak-kinds=all", built("leaktop-demo")]
    daemon = start(*command, stderr=subprocess.PIPE)
    report = daemon.communicate(b"x" * 256 * 20, timeout=PATIENCE)[1].decode()
    records = re.split(r"\n==\d+== \n", report)
    lost = [record for record in records if "are definitely lost" in record]
    assert lost and all("QueueClient::query" in record for record in lost)
    assert any("indirectly lost" in record and "QueueClient::fetchAd" in record for record in records)
    assert any("fdopen" in record and "LogReader::reopen" in record for record in records)
    assert any("still reachable" in record and "JobHistory::append" in record for record in records)
    assert not any("handleRequest" in record for record in records)
