"""`leaktop scan NAME` takes a server's processes in turn, and one of them may end before its turn."""

import threading

import pytest

from tracer.cli import scan
from tracer.errors import TargetGone
from tracer.session.inspection import of_process
from tracer.target.process import Process


def test_only_the_end_of_the_main_process_spoils_a_scan(root, start, build, monkeypatch, capsys):
    monkeypatch.setattr(scan, "stop_on_signals", threading.Event)  # pytest keeps its own handlers
    lasting, brief = start(build("family.c")), start(build("family.c"))
    with Process(lasting.pid) as one, Process(brief.pid) as other:
        main, worker, ended_main = (of_process(each, swap_in=False) for each in (one, other, other))
        brief.end()
        scan._inspect([main, worker], duration=None, contents=False, output=None, force=False)
        assert main.heap and not worker.last
        assert f"process {brief.pid} ended before it could be scanned" in capsys.readouterr().err
        with pytest.raises(TargetGone):
            scan._inspect([ended_main, main], duration=None, contents=False, output=None, force=False)
