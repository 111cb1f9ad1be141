"""Leaks a block of a size of its own in each kind of place, and answers with what traceback said there."""

import asyncio
import ctypes
import json
import sys
import threading
import traceback

libc = ctypes.CDLL(None)  # releases the GIL around each call
kept, expected = [], {}


def noted(size):
    stack = traceback.extract_stack(sys._getframe(1))
    expected[size] = [[frame.name, frame.filename, frame.lineno] for frame in reversed(stack)]
    return size


def hold(size):
    kept.append(bytearray(noted(size) - 1))


def without_the_gil(size):
    libc.malloc(noted(size))


def two_lines():
    hold(70_001)
    hold(70_002)


def generator():
    yield
    yield hold(70_003)


class Made:
    def __init__(self):
        hold(70_004)

    @property
    def größe(self):
        return [hold(size) for size in (70_005,)]

    def 名前(self):
        try:
            raise ValueError
        except ValueError:
            hold(
                70_006,
            )


async def coroutine():
    await asyncio.sleep(0)
    hold(70_007)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
def compare(*_):
    hold(70_008)
    return 0


def recurse(depth, size):
    return recurse(depth - 1, size) if depth else hold(size)


def generated():
    """Each code object is freed at once, and the next takes its address."""
    for number in range(10):
        source = "\n" * number + f"def made_{number}():\n    hold({71_000 + number})\nmade_{number}()"
        scope = {"hold": hold}
        exec(compile(source, f"<generated {number}>", "exec"), scope)
        scope.clear()
    exec("x = 1\n" * 3000 + "\n" * 300 + "hold(70_009)", {"hold": hold})


def in_threads():
    go = threading.Event()

    def later(size):
        go.wait()
        without_the_gil(size)

    threads = [threading.Thread(target=later, args=(72_000 + number,)) for number in range(3)]
    threads.append(threading.Thread(target=hold, args=(70_010,)))
    for thread in threads:
        thread.start()
    go.set()
    for thread in threads:
        thread.join()


def everywhere():
    two_lines()
    sum(1 for _ in generator())
    made = Made()
    assert made.größe
    made.名前()
    asyncio.run(coroutine())
    libc.qsort(ctypes.create_string_buffer(2), 2, 1, compare)
    recurse(20, 70_011)
    recurse(300, 73_000)
    without_the_gil(70_012)
    generated()
    in_threads()


print("ready", flush=True)
for _ in sys.stdin:
    everywhere()
    print(json.dumps(expected), flush=True)
