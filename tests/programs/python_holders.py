"""Holds objects in each of the ways that a Python program can, in numbers that tell them apart."""

import asyncio
import collections
import functools
import sys
import threading
import types


class Item:
    def __init__(self, number):
        self.number = number


def items(count):
    return [Item(number) for number in range(count)]


class Tracker:
    registry = items(1001)

    def __init__(self):
        for number in range(20):  # so many alike attributes could pass for an array
            setattr(self, f"table{number}", {"key": []})
        self.seen = {f"secret-{number}": Item(number) for number in range(1002)}
        self.recent = collections.deque(items(1003))


class Slotted:
    __slots__ = ("first", "kept")


def make_counter():
    history = items(1005)
    return lambda: len(history)


@functools.cache
def lookup(number):
    return Item(number)


def produce():
    backlog = items(1007)
    yield len(backlog)


async def consume(started):
    pending = items(1008)
    started.set()
    await asyncio.sleep(3600)
    return pending


class Server:
    def __init__(self, count):
        self.clients = items(count)

    async def handle(self):
        await asyncio.sleep(3600)

    async def watch(self):
        await asyncio.sleep(3600)


async def serve(started):
    """A server is named by the coroutine that made it, not by those that use it. Another has only those."""
    server = Server(1016)
    handlers = [server.handle() for _ in range(100)]
    await asyncio.gather(*handlers, server.watch(), Server(1017).watch(), consume(started))


def remember(number, memo={}):  # noqa: B006
    memo[number] = Item(number)


def fail(number):
    item = Item(number)
    raise ValueError(item.number)


def failure(number):
    try:
        fail(number)
    except ValueError as error:
        return error


tracker = Tracker()
slotted = Slotted()
slotted.kept = set(items(1004))
counter = make_counter()
for key in range(1006):
    lookup(key)
for key in range(1014):
    remember(key)
producer = produce()
next(producer)
errors = [failure(number) for number in range(1009)]
tenants = {"secret-tenant": Slotted()}
tenants["secret-tenant"].kept = items(1010)
guests = {f"secret-{size}": Item(types.SimpleNamespace(logs={"secret": items(size)})) for size in (0, 1015)}
opened = Tracker.__new__(Tracker)
vars(opened)["log"] = items(1011)
disguised = Item(0)
vars(disguised)["".join(["secret", "_key"])] = items(1013)


def waits_for_events(thread):
    epoll_wait, epoll_pwait = "232", "281"
    with open(f"/proc/self/task/{thread.native_id}/syscall") as file:
        return file.read().split()[0] in (epoll_wait, epoll_pwait)


def main():
    sessions = items(1012)
    started = threading.Event()
    thread = threading.Thread(target=asyncio.run, args=(serve(started),), daemon=True)
    thread.start()
    started.wait()
    while not waits_for_events(thread):  # a scan may misname what is still in motion
        pass
    print("ready", flush=True)
    sys.stdin.read()
    return sessions


main()
