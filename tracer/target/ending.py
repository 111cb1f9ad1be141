"""Learns how a process that is not leaktop's child has ended.

Only a parent gets an exit status. The kernel's process connector, however, announces every exit and exec on
the host over netlink, and a socket filter lets through just those of the target. To its victim the OOM killer
is a SIGKILL like any other, so the kernel's log is asked about that one.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import logging
import os
import re
import signal
import socket
import struct
from typing import NamedTuple

_log = logging.getLogger(__name__)

# Of <linux/netlink.h>, <linux/connector.h> and <linux/cn_proc.h>.
_NETLINK_CONNECTOR, _NLMSG_DONE = 11, 3
_CN_PROC = 1  # its index, its value and its multicast group
_LISTEN, _IGNORE = 1, 2
_EXEC, _EXIT = 0x2, 0x8000_0000
_REQUEST = struct.Struct("=IHHII IIIIHH I")  # nlmsghdr, cn_msg, proc_cn_mcast_op
_WHAT_AT, _THREAD_AT, _PROCESS_AT, _STATUS_AT = 36, 52, 56, 60  # in a message
_SO_ATTACH_FILTER = 26
# Events carry the host's pids, which mean nothing in a container. This is PROC_PID_INIT_INO.
_HOSTS_PID_NAMESPACE = 0xEFFFFFFC

# An exit is announced only once the address space is freed, which takes about 0.1 s for each GB.
_PATIENCE_SECONDS = 2.0
_LONGEST_EVENT = 256  # they have 76 bytes today
_LONGEST_RECORD = 8192  # of /dev/kmsg, which refuses a shorter read
_VICTIM = re.compile(rb"Killed process (\d+) \(")
_MOST_VICTIMS = 256  # that are remembered; each is asked about soon after its death


class Ending(NamedTuple):
    words: str  # they complete "the target ..."
    was_killed: bool = False


UNKNOWN = Ending("exited, or replaced itself by exec")


def _filter(pid: int) -> bytes:
    """Classic BPF that passes the process's execs, its main thread's exit, and any exit with a status."""
    load, if_equal, give = 0x20, 0x15, 0x06
    wanted = socket.htonl(pid)  # loads are big-endian
    steps = [  # operation, steps to skip if equal, steps to skip if not, operand
        (load, 0, 0, _PROCESS_AT),
        (if_equal, 0, 8, wanted),
        (load, 0, 0, _WHAT_AT),
        (if_equal, 5, 0, socket.htonl(_EXEC)),
        (if_equal, 0, 5, socket.htonl(_EXIT)),
        (load, 0, 0, _THREAD_AT),
        (if_equal, 2, 0, wanted),
        (load, 0, 0, _STATUS_AT),
        (if_equal, 1, 0, 0),
        (give, 0, 0, 0xFFFF),  # the whole message
        (give, 0, 0, 0),  # none of it
    ]
    return b"".join(struct.pack("HBBI", *step) for step in steps)


def _request(operation: int) -> bytes:
    return _REQUEST.pack(_REQUEST.size, _NLMSG_DONE, 0, 0, 0, _CN_PROC, _CN_PROC, 0, 0, 4, 0, operation)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:  # a real-time signal
        return f"signal {number}"


def _sees_the_hosts_pids() -> bool:
    return os.stat("/proc/self/ns/pid").st_ino == _HOSTS_PID_NAMESPACE


class OomKills:
    """The victims that the kernel's log has named since this was made. None, where it cannot be read."""

    def __init__(self) -> None:
        self._log: int | None = None
        self._victims: collections.deque[int] = collections.deque(maxlen=_MOST_VICTIMS)
        try:
            if _sees_the_hosts_pids():
                self._log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
                os.lseek(self._log, 0, os.SEEK_END)
        except OSError:
            _log.info("an OOM kill will not be told from another", exc_info=True)

    def _catch_up(self) -> None:
        while self._log is not None:
            try:
                self._victims.extend(map(int, _VICTIM.findall(os.read(self._log, _LONGEST_RECORD))))
            except BrokenPipeError:  # older records were overwritten, and reading goes on after them
                continue
            except OSError:  # there is no more
                break

    def __contains__(self, pid: int) -> bool:
        self._catch_up()
        return pid in self._victims

    def forget(self, pid: int) -> None:
        """Another process has that pid now."""
        while pid in self:
            self._victims.remove(pid)

    def close(self) -> None:
        if self._log is not None:
            os.close(self._log)
        self._log = None


class EndingWatch:
    """Make it while the process lives. Where the kernel does not tell, the ending is UNKNOWN."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._undo = contextlib.ExitStack()
        self._events: socket.socket | None = None
        self._oom_kills = self._undo.enter_context(contextlib.closing(OomKills()))
        try:
            if _sees_the_hosts_pids():
                self._events = self._listen()
        except OSError:
            _log.info("how process %d ends may not be known", pid, exc_info=True)

    def _listen(self) -> socket.socket:
        events = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_CONNECTOR)
        self._undo.enter_context(events)
        code = _filter(self._pid)
        buffer = ctypes.create_string_buffer(code)
        program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
        events.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
        events.bind((0, _CN_PROC))
        events.send(_request(_LISTEN))
        self._undo.callback(events.send, _request(_IGNORE))  # older kernels do not notice a close
        return events

    def close(self) -> None:
        self._events = None
        self._undo.close()

    def _last_event(self) -> bytes | None:
        last = None
        if self._events:
            self._events.settimeout(_PATIENCE_SECONDS)
            with contextlib.suppress(OSError):  # there is no more
                while True:
                    last = self._events.recv(_LONGEST_EVENT)
                    self._events.setblocking(False)
        return last

    def ending(self) -> Ending:
        """To be asked once, when its address space has gone."""
        if not (event := self._last_event()):
            return UNKNOWN
        (what,), (status,) = (struct.unpack_from("I", event, at) for at in (_WHAT_AT, _STATUS_AT))
        if what == _EXEC:
            return Ending("replaced itself by exec")
        if not os.WIFSIGNALED(status):
            return Ending(f"exited with status {os.WEXITSTATUS(status)}" if status else "exited")
        number = os.WTERMSIG(status)
        by_oom = number == signal.SIGKILL and self._pid in self._oom_kills
        return Ending(f"was killed by {'the OOM killer' if by_oom else signal_name(number)}", was_killed=True)
