"""Orders of ptrace events that a whole check meets too rarely to test them."""

import select
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

from tests.support import wait_until
from tracer.target.process import Stat, stat_fields
from tracer.target.supervisor import Observer, Supervisor
from tracer.target.table import read_file

ONE_THREAD_LEAVES = """
import ctypes, threading
print("ready", flush=True)
input()
(stayer := threading.Thread(target=threading.Event().wait)).start()
print(stayer.native_id, flush=True)
input()
SYS_EXIT = 60
ctypes.CDLL(None).syscall(SYS_EXIT, 0)
"""


def test_a_hold_is_answered_when_the_last_thread_that_it_awaits_exits(root, start):
    child, observer = start(sys.executable, "-c", ONE_THREAD_LEAVES), Mock(Observer)

    def await_stop(tid):
        stat = f"task/{tid}/stat"
        wait_until(lambda: stat_fields(read_file(child.pid, stat))[Stat.STATE] == b"t", "a ptrace stop")

    def supervise():
        supervisor = Supervisor(child.pid, observer)

        def attend_until(condition, what):
            wait_until(lambda: supervisor.attend(0.01) or condition(), what)

        child.send("start a thread")
        attend_until(lambda: select.select([child.stdout], [], [], 0)[0], "the second thread")
        stayer = int(child.line())
        child.send("leave")
        await_stop(child.pid)
        supervisor.hold(child.pid)
        await_stop(stayer)  # the kernel reports the younger thread's stop first
        attend_until(lambda: observer.standing.called, "the answer to the hold")
        return stayer

    with ThreadPoolExecutor(1) as thread:  # its end lets the process go
        stayer = thread.submit(supervise).result()
    pid, threads = observer.standing.call_args.args
    assert (pid, [each.tid for each in threads]) == (child.pid, [stayer])
