"""Makes small objects on request. Each line is a function of this file and its arguments."""

import collections
import ctypes
import gc
import os
import sys
import threading
import time
import tracemalloc

kept = collections.deque()


class Event:
    __slots__ = ("a", "b", "c")


def keep(count):
    for _ in range(count):
        kept.append(Event())


def churn(count):
    for _ in range(count):
        Event()


def rare_beside_churn(count):
    """The two lines make the same objects, from the same native caller."""
    for number in range(count):
        Event()
        if number % 20_000 == 0:
            kept.append(Event())


def keep_large(count):
    for _ in range(count):
        kept.append(bytes(1000))


def keep_shrunk(count):
    """Each is made large, and then cut down to what was read."""
    reading, writing = os.pipe()
    for _ in range(count):
        os.write(writing, b"short")
        kept.append(os.read(reading, 4000))
    os.close(reading), os.close(writing)


def drop():
    kept.clear()


def blocks():
    gc.collect()
    return sys.getallocatedblocks()


def allocators():
    """The functions of the table's two entries for small blocks, or of what tracemalloc has saved of them."""
    words = []
    for domain in (1, 2):
        entry = (ctypes.c_uint64 * 5)()
        ctypes.pythonapi.PyMem_GetAllocator(domain, entry)
        words += (ctypes.c_uint64 * 5).from_address(entry[0]) if entry[0] else entry
    return words


def trace():
    tracemalloc.start()


def untrace():
    tracemalloc.stop()


def traced_bytes():
    return tracemalloc.get_traced_memory()[0]


def exercise():
    """Checks the contents of objects of every small size as they grow, in threads and generators."""

    def sizes():
        for size in range(600):
            grown = bytearray()
            for byte in range(0, size, 37):
                grown += bytes([byte % 256]) * 37
            yield size, bytes(size), grown, [str(each) for each in range(size % 70)]

    def check():
        for size, zeros, grown, names in list(sizes()):
            assert zeros.count(0) == size and names == list(map(str, range(size % 70)))
            assert all(grown[at] == grown[at + 36] == at % 256 for at in range(0, size, 37))
        done.append(True)

    done, threads = [], [threading.Thread(target=check) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(done) == len(threads)


def in_child():
    """Whether a forked child has the table as it was at the start."""
    if not (child := os.fork()):
        os._exit(allocators() != at_start)
    return os.waitpid(child, 0)[1] == 0


def stay_busy():
    """Keeps one object in a hundred, until it is asked how many."""

    def work():
        while not stop.is_set():
            churn(99)
            keep(1)

    threading.Thread(target=work, daemon=True).start()


def count_kept():
    stop.set()
    time.sleep(0)
    return len(kept)


at_start, stop = allocators(), threading.Event()
print("ready", flush=True)
for line in sys.stdin:
    name, *arguments = line.split()
    answer = globals()[name](*map(int, arguments))
    print("ok" if answer is None else answer, flush=True)
