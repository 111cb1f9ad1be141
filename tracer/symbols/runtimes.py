"""Tells the program's own code from the allocator and the language runtimes beneath it."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from tracer.model import Frame

# The C and C++ libraries, the allocators, the loader, the gate, and Python with its own extensions.
_MODULE = re.compile(
    r"(?:^|/)(?:lib(?:c|m|dl|rt|pthread|stdc\+\+|c\+\+|c\+\+abi|gcc_s|unwind|jemalloc|tcmalloc\w*|mimalloc|std)"
    r"|ld)(?:[-.][\w.-]*)?\.so[.\d]*$|^\[vdso\]$|^/memfd:leaktop-gate"
    r"|/(?:lib|platform-)?python[\d.]*t?(?:\.so[.\d]*)?$|/lib-dynload/|/libffi[-.][\w.-]*$"
)
# Headers and sources of the standard libraries, whose code is compiled into the program's own modules.
_SOURCE = re.compile(
    r"/include/(?:[\w-]+/)?c\+\+/|/libstdc\+\+-v3/|/libcxx(?:abi)?/|^/usr/include/(?:[\w-]+/)?bits/"
    r"|^/rustc/\w+/library/|/rust/deps/hashbrown"
)
_PYTHON_LIBRARY = re.compile(r"^<frozen |/lib(?:64)?/python3\.\d+/(?!(?:site|dist)-packages/)")
# For a runtime that is linked in, where only the name tells.
_FUNCTION = re.compile(
    r"(?:std|__gnu_cxx|__cxxabiv1|__rustc|tcmalloc)::"
    r"|_?Py[A-Za-z]*_\w+$"
    r"|operator (?:new|delete)\b|(?:fallback_impl|fallbackNewImpl|newImpl)$"  # the latter are jemalloc's
    r"|(?:__cxa_|__rust_|__rdl_|__rg_|__libc_|_IO_|_rjem_)\w+$"
    r"|_?(?:je|tc|mi)_\w*(?:alloc|new|memalign)\w*$"
    r"|_*(?:[mcv]alloc|realloc|reallocarray|aligned_alloc|posix_memalign|memalign|strn?dup|v?asprintf"
    r"|fd?open|fopen64|getline|getdelim)$"
)
# A C++ program may have namespaces of these names, but its functions have parameter lists.
_RUST_FUNCTION = re.compile(r"(?:<&?(?:mut )?(?:[^:]* as )?)?(?:alloc|core|std|hashbrown)::")
# `<alloc::vec::Vec<T> as app::Store>::add` begins as the library's functions do, but is the program's.
_RUST_OWN_TRAIT = re.compile(r"<.* as (?!(?:alloc|core|std|hashbrown)::)[^<>]*(?:<.*>)?>::\w+$")
_INNERMOST_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)")


def qualified_name(function: str) -> str:
    """Without the return type that a C++ template has: `std::string parse<int>()` is not in std.

    Brackets are removed from the inside out, and the last word that remains is the name. What follows the
    keyword `operator` is set aside first, since it may be a bracket itself.
    """
    name = function.replace("(anonymous namespace)", "anonymous")
    name, keyword, operator = re.sub(r"\boperator\b", "\0", name, count=1).partition("\0")
    count = 1
    while count:
        name, count = _INNERMOST_BRACKETS.subn("", name)
    if keyword:
        return re.split(r"[ *&]", re.sub(r" const\b", "", name))[-1] + "operator" + operator
    words = [word for word in re.sub(r" const\b", "", name).split() if word.strip("&*")]
    return words[-1] if words else ""


@functools.lru_cache(maxsize=4096)
def _in_runtime(function: str | None, module: str | None, file: str | None) -> bool:
    if (module and _MODULE.search(module)) or (file and _SOURCE.search(file)):
        return True
    if not function:
        return False
    is_cpp = function.endswith((")", " const", "&")) or bool(file and not file.endswith(".rs"))
    if not is_cpp and _RUST_FUNCTION.match(function):
        return not _RUST_OWN_TRAIT.match(function)
    return not function.startswith("<") and bool(_FUNCTION.match(qualified_name(function)))


def in_runtime(frame: Frame) -> bool:
    if frame.language == "python":
        return bool(frame.file and _PYTHON_LIBRARY.search(frame.file))
    return _in_runtime(frame.function, frame.module, frame.file)


def lead_index(frames: Sequence[Frame]) -> int:
    """The first frame that is the program's own; failing that, the first with a name."""
    own = (index for index, frame in enumerate(frames) if not in_runtime(frame))
    named = (index for index, frame in enumerate(frames) if frame.function)
    return next(own, next(named, 0))
