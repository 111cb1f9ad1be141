"""The few calls into libbpf that leaktop makes."""

from __future__ import annotations

import ctypes
import errno
import functools
import logging
import mmap
import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.built import built
from tracer.errors import LeaktopError

_POINTER, _INT, _SIZE, _TEXT = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t, ctypes.c_char_p
_ON_RECORD = ctypes.CFUNCTYPE(_INT, _POINTER, _POINTER, _SIZE)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "libbpf_set_print": (_POINTER, _POINTER),
    "libbpf_get_error": (ctypes.c_long, _POINTER),
    "bpf_object__open_mem": (_POINTER, _TEXT, _SIZE, _POINTER),
    "bpf_object__load": (_INT, _POINTER),
    "bpf_object__close": (None, _POINTER),
    "bpf_object__find_map_by_name": (_POINTER, _POINTER, _TEXT),
    "bpf_object__find_program_by_name": (_POINTER, _POINTER, _TEXT),
    "bpf_map__set_max_entries": (_INT, _POINTER, ctypes.c_uint32),
    "bpf_map__reuse_fd": (_INT, _POINTER, _INT),
    "bpf_map_delete_batch": (_INT, _INT, _POINTER, _POINTER, _POINTER),
    "bpf_map__fd": (_INT, _POINTER),
    "bpf_program__fd": (_INT, _POINTER),
    "bpf_program__set_autoload": (_INT, _POINTER, ctypes.c_bool),
    "bpf_map_lookup_batch": (_INT, _INT, *[_POINTER] * 6),
    "bpf_program__attach_iter": (_POINTER, _POINTER, _POINTER),
    "bpf_link__fd": (_INT, _POINTER),
    "bpf_iter_create": (_INT, _INT),
    "ring_buffer__new": (_POINTER, _INT, _ON_RECORD, _POINTER, _POINTER),
    "ring_buffer__consume": (_INT, _POINTER),
    "ring_buffer__free": (None, _POINTER),
}
_BATCH = 4096  # entries of a map in one system call, which holds up the probes for as long as it takes
_ON_MESSAGE = ctypes.CFUNCTYPE(_INT, _INT, _TEXT, _POINTER)  # a level, a format and a va_list
_LIBBPF_WARN = 0
_LAST_LINES = 40  # of a message: the verifier lists a whole program, and gives its reason at the end

_log = logging.getLogger(__name__)


REQUIREMENT = "Linux 5.10 or later, or the kernel of EL 8.10 or EL 9"
_WITHOUT_BPF = "`leaktop scan` and `leaktop mem` work without BPF."
# The text of these errors says nothing of their meaning for a program. 524 is the kernel's own ENOTSUPP.
_LOAD_ERRORS = {errno.E2BIG: "its verifier gave up on them", 524: "its JIT could not compile them"}


class BpfUnavailable(LeaktopError):
    remedy = f"Tracing needs root and {REQUIREMENT}, with BPF allowed: see `leaktop doctor`. {_WITHOUT_BPF}"


def _log_message(level: int, template: bytes, arguments: int) -> int:
    if level == _LIBBPF_WARN and _log.isEnabledFor(logging.INFO):
        libc, text = ctypes.CDLL(None), _TEXT()
        if libc.vasprintf(ctypes.byref(text), template, _POINTER(arguments)) >= 0:
            lines = (text.value or b"").decode(errors="replace").splitlines()
            libc.free(text)
            _log.info("%s", "\n".join(lines[-_LAST_LINES:]))
    return 0


_MESSAGE_CALLBACK = _ON_MESSAGE(_log_message)  # libbpf keeps only the pointer


@functools.cache
def _library() -> Any:
    library = ctypes.CDLL(str(built("libbpf.so")), use_errno=True)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    library.libbpf_set_print(_MESSAGE_CALLBACK)
    return library


def _failure(action: str, number: int) -> BpfUnavailable:
    return BpfUnavailable(f"The kernel refused to {action}: {os.strerror(number)}.")


def _load_failure(number: int) -> BpfUnavailable:
    if number not in _LOAD_ERRORS:
        return _failure("load the BPF programs", number)
    return BpfUnavailable(
        f"Linux {os.uname().release} refused the BPF programs: {_LOAD_ERRORS[number]}.",
        f"Tracing needs {REQUIREMENT}. If this is one, the fault is leaktop's: "
        f"please report it, with the output of `leaktop -v doctor`. {_WITHOUT_BPF}",
    )


class BpfObject:
    """A compiled object of bpf/, loaded into the kernel."""

    def __init__(
        self,
        name: str,
        sizes: Mapping[str, int],
        leave_out: Collection[str] = (),
        shared: Mapping[str, int] | None = None,
    ) -> None:
        """`shared` has the descriptors of existing maps, to be used in place of new ones."""
        self._bpf = bpf = _library()
        self._rings: list[Any] = []
        code = built(name).read_bytes()
        self._object = bpf.bpf_object__open_mem(code, len(code), None)
        if error := bpf.libbpf_get_error(self._object):
            raise _failure("open the BPF programs", -error)
        for map_name, entries in sizes.items():
            bpf.bpf_map__set_max_entries(self._map(map_name), entries)
        for map_name, descriptor in (shared or {}).items():
            if error := bpf.bpf_map__reuse_fd(self._map(map_name), descriptor):
                self.close()
                raise _failure(f"share the map {map_name}", -error)
        for program in leave_out:
            bpf.bpf_program__set_autoload(self._program(program), False)
        if error := bpf.bpf_object__load(self._object):
            self.close()
            raise _load_failure(-error)

    def close(self) -> None:
        while self._rings:
            self._bpf.ring_buffer__free(self._rings.pop()[0])
        self._bpf.bpf_object__close(self._object)
        self._object = None

    def _map(self, name: str) -> Any:
        return self._bpf.bpf_object__find_map_by_name(self._object, name.encode())

    def _program(self, name: str) -> Any:
        return self._bpf.bpf_object__find_program_by_name(self._object, name.encode())

    def map_descriptor(self, name: str) -> int:
        return int(self._bpf.bpf_map__fd(self._map(name)))

    def program_descriptor(self, name: str) -> int:
        return int(self._bpf.bpf_program__fd(self._program(name)))

    def view(self, name: str, dtype: np.dtype[Any], count: int = 1) -> NDArray[Any]:
        """The first elements of an array map, shared with the kernel."""
        memory = mmap.mmap(self.map_descriptor(name), dtype.itemsize * count)
        return np.frombuffer(memory, dtype)

    def read_all(self, name: str, dtype: np.dtype[Any]) -> tuple[NDArray[np.uint64], NDArray[Any]]:
        """The keys and values of a hash map. In small batches, as each holds up the target's probes."""
        descriptor, position = self.map_descriptor(name), ctypes.c_uint64()
        all_keys: list[NDArray[np.uint64]] = []
        all_values: list[NDArray[np.uint8]] = []
        while True:
            keys, values = np.empty(_BATCH, np.uint64), np.empty(_BATCH * dtype.itemsize, np.uint8)
            count, after = ctypes.c_uint32(_BATCH), ctypes.byref(position)
            arguments = (keys.ctypes.data, values.ctypes.data, ctypes.byref(count), None)
            ended = self._bpf.bpf_map_lookup_batch(descriptor, after if all_keys else None, after, *arguments)
            if ended and ctypes.get_errno() != errno.ENOENT:
                raise _failure(f"read the map {name}", ctypes.get_errno())
            all_keys.append(keys[: count.value])
            all_values.append(values[: count.value * dtype.itemsize])
            if ended:
                return np.concatenate(all_keys), np.concatenate(all_values).view(dtype)

    def attach_iterator(self, name: str) -> int:
        """The descriptor of its link, for `iterate`. It lasts as long as leaktop."""
        link = self._bpf.bpf_program__attach_iter(self._program(name), None)
        if error := self._bpf.libbpf_get_error(link):
            raise _failure(f"attach {name}", -error)
        return int(self._bpf.bpf_link__fd(link))

    def iterate(self, link: int) -> bytes:
        """Runs an iterator program, and gives what it wrote."""
        if (descriptor := self._bpf.bpf_iter_create(link)) < 0:
            raise _failure("run an iterator", -descriptor)
        with open(descriptor, "rb") as output:
            return output.read()

    def delete(self, name: str, keys: NDArray[np.uint64]) -> None:
        """From a hash map that has them all."""
        for start in range(0, len(keys), _BATCH):
            batch = np.ascontiguousarray(keys[start : start + _BATCH])
            count = ctypes.byref(ctypes.c_uint32(len(batch)))
            if self._bpf.bpf_map_delete_batch(self.map_descriptor(name), batch.ctypes.data, count, None):
                _log.warning("entries stay in the map %s: %s", name, os.strerror(ctypes.get_errno()))

    def open_ring(self, name: str) -> list[bytes]:
        """The list to which `drain_rings` appends this ring's records."""
        records: list[bytes] = []

        def keep(_context: int, data: int, size: int) -> int:
            records.append(ctypes.string_at(data, size))
            return 0

        callback = _ON_RECORD(keep)
        ring = self._bpf.ring_buffer__new(self.map_descriptor(name), callback, None, None)
        if error := self._bpf.libbpf_get_error(ring):
            raise _failure(f"map the ring {name}", -error)
        self._rings.append((ring, callback))
        return records

    def drain_rings(self) -> None:
        for ring, _ in self._rings:
            self._bpf.ring_buffer__consume(ring)
