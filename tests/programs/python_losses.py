"""Forgets references as a faulty extension would. Each line of input is a function's name and a count."""

import collections
import ctypes
import gc
import json
import random
import sys
import weakref

forget = ctypes.pythonapi.Py_IncRef
forget.argtypes, forget.restype = [ctypes.py_object], None
allocate = ctypes.pythonapi.PyObject_Malloc
allocate.argtypes, allocate.restype = [ctypes.c_size_t], None
kept = []


class Session:
    def __init__(self, number):
        self.payload = bytearray(b"%100d" % number)


class Watched:
    pass


class Knot:
    def __init__(self):
        self.others = [self, {"knot": self}]


class Tangle(Knot):
    pass


class Settings:
    pass


settings = Settings()


def leaves(number):
    forget(b"%90d" % number)


def trees(number):
    forget(Session(number))


def watched(_):
    forget(each := Watched())
    kept.append(weakref.ref(each))


def garbage(_):
    gc.disable()
    Knot()


def suspended(_):
    """Each generator has had garbage high on its stack, and has something of its own at the bottom."""

    def work():
        for _ in [Watched()]:
            max(0, 0, id(Knot()))
            yield

    gc.disable()
    kept.append(work())
    next(kept[-1])


def cycles(_):
    forget(Tangle())


def buffers(_):
    allocate(400)


def large(_):
    forget(bytes(1 << 20))


def references(_):
    forget(settings)


def names(number):
    """Each name stays until the last, so that it has an address and a place in Python's cache of its own."""
    kept.append(f"missing_{number}")
    getattr(Settings, kept[-1], None)


def clear(_):
    kept.clear()


def generated(seed):
    """Makes classes of every layout, and frees some of their objects at random."""
    choices = random.Random(seed)
    for index, base in enumerate((object, dict, list, tuple, set, Exception, str, int, float)):
        for slots in ({}, {"__slots__": ()}):
            kind = type(f"Made{seed}_{index}_{len(slots)}", (base,), dict(slots))
            made = [kind() for _ in range(choices.randrange(1, 400))]
            kept.append([each for each in made if choices.random() < 0.7])


def census():
    made = collections.Counter(type(each).__name__ for group in kept for each in group)
    functions = list(map(type, gc.get_objects())).count(type(census))
    return {"made": made, "functions": functions, "blocks": sys.getallocatedblocks()}


print("ready", flush=True)
for line in sys.stdin:
    name, count = line.split()
    for serial in range(int(count)):
        globals()[name](serial)
    print(json.dumps(census()) if name == "generated" else "done", flush=True)
