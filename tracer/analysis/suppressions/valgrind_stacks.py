"""The frames that valgrind shows in place of the allocator that a program called."""

from __future__ import annotations

from tracer.model import Frame, Kind
from tracer.symbols.runtimes import qualified_name

_PRELOAD = "/usr/libexec/valgrind/vgpreload_memcheck-amd64-linux.so"
_LIBC = "/usr/lib/x86_64-linux-gnu/libc.so.6"
_NEW_FORMS = ("", "RKSt9nothrow_t", "St11align_val_t", "St11align_val_tRKSt9nothrow_t")

# Each way in which an allocator can appear, innermost frame first. valgrind's own allocators call one
# another, and which calls leave a frame depends on its version and compiler. A realloc of NULL is a malloc.
_SEEN_AS: dict[str, list[tuple[str, ...]]] = {
    "operator new": [(f"_Znwm{form}",) for form in _NEW_FORMS],
    "operator new[]": [(f"_Znam{form}",) for form in _NEW_FORMS],
    "realloc": [("realloc",), ("malloc",), ("malloc", "realloc")],
    "reallocarray": [
        ("reallocarray",),
        ("realloc",),
        ("malloc",),
        ("malloc", "realloc"),
        ("realloc", "reallocarray"),
        ("malloc", "reallocarray"),
        ("malloc", "realloc", "reallocarray"),
    ],
    "posix_memalign": [("posix_memalign",), ("memalign", "posix_memalign")],
    "aligned_alloc": [("aligned_alloc",), ("memalign",), ("memalign", "aligned_alloc")],
    "valloc": [("valloc",), ("memalign",), ("memalign", "valloc")],
}


def allocator_names(allocator: str) -> list[tuple[str, ...]]:
    return _SEEN_AS.get(allocator, [(allocator,)])


def allocator_frames(kind: Kind, allocator: str) -> list[tuple[Frame, ...]]:
    if kind != "file":
        return [tuple(Frame(name, _PRELOAD, None) for name in names) for names in allocator_names(allocator)]
    # valgrind knows a FILE only as a block that the C library has allocated.
    plain = allocator.removesuffix("64")
    openers = [Frame(name, _LIBC, None) for name in (plain, f"{plain}64")]
    malloc, internal = Frame("malloc", _PRELOAD, None), Frame("__fopen_internal", _LIBC, None)
    inner = [(malloc,), (malloc, internal)] if plain == "fopen" else [(malloc,)]
    return [*((*frames, opener) for frames in inner for opener in openers), (malloc, internal)]


def identifier(function: str) -> str:
    """`push_back` of `std::vector<int>::push_back(int)`. It is all that valgrind knows of an inlined call."""
    return qualified_name(function).rpartition("::")[2]
