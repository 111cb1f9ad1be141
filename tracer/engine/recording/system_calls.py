"""The system calls of x86-64 that make or end a descriptor or a mapping."""

from __future__ import annotations

from typing import NamedTuple

_BY_EFFECT = {
    "OPEN": {
        "open": 2,
        "creat": 85,
        "openat": 257,
        "openat2": 437,
        "open_by_handle_at": 304,
        "mq_open": 240,
        "socket": 41,
        "accept": 43,
        "accept4": 288,
        "dup": 32,
        "pidfd_open": 434,
        "pidfd_getfd": 438,
        "eventfd": 284,
        "eventfd2": 290,
        "epoll_create": 213,
        "epoll_create1": 291,
        "timerfd_create": 283,
        "inotify_init": 253,
        "inotify_init1": 294,
        "fanotify_init": 300,
        "userfaultfd": 323,
        "memfd_create": 319,
        "memfd_secret": 447,
        "perf_event_open": 298,
        "io_uring_setup": 425,
        "open_tree": 428,
        "fsopen": 430,
        "fsmount": 432,
        "fspick": 433,
    },
    "SIGNALFD": {"signalfd": 282, "signalfd4": 289},
    "FCNTL": {"fcntl": 72},
    "BPF": {"bpf": 321},
    "DUP2": {"dup2": 33, "dup3": 292},
    "PIPE": {"pipe": 22, "pipe2": 293},
    "SOCKETPAIR": {"socketpair": 53},
    "RECVMSG": {"recvmsg": 47},
    "RECVMMSG": {"recvmmsg": 299},
    "CLONE": {"clone": 56},
    "CLONE3": {"clone3": 435},
    "CLOSE": {"close": 3},
    "CLOSE_RANGE": {"close_range": 436},
    "MMAP": {"mmap": 9},
    "MUNMAP": {"munmap": 11},
    "MREMAP": {"mremap": 25},
    "EXEC": {"execve": 59, "execveat": 322},
}


class SystemCall(NamedTuple):
    name: str
    effect: str  # one of layout.EFFECTS


BY_NUMBER = {
    number: SystemCall(name, effect) for effect, calls in _BY_EFFECT.items() for name, number in calls.items()
}
