"""What a process's descriptors are open on."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import ipaddress
import os
import stat
import struct
from collections.abc import Hashable

from tracer.target.process import Process
from tracer.text import decode

_AT_FDCWD, _AT_STATX_DONT_SYNC, _STATX_TYPE, _STATX_INO = -100, 0x4000, 0x1, 0x100
_STATX = struct.Struct("<28xH2xQ96xII112x")  # the mode, the inode, and its device
_TCP_STATES = {1: "established", 2: "connecting", 8: "closed by the peer"}
_LISTENING = 10
_LOCAL, _PEER, _STATE, _INODE = 1, 2, 3, 9  # columns of /proc/net/tcp


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _statx(path: bytes) -> tuple[int, ...]:
    """Unlike stat, this asks no file server, which might never answer. Zeroes if it fails."""
    answer = ctypes.create_string_buffer(_STATX.size)
    _libc().statx(_AT_FDCWD, path, _AT_STATX_DONT_SYNC, _STATX_TYPE | _STATX_INO, answer)
    return _STATX.unpack(answer)


def is_directory(directory: str, descriptor: int) -> bool:
    return stat.S_ISDIR(_statx(os.fsencode(f"{directory}/{descriptor}"))[0])


def inspect(directory: str, descriptor: int) -> tuple[Hashable, str] | None:
    """The identity of its file, which a rename does not change, and its link's text. None if it is closed."""
    path = os.fsencode(f"{directory}/{descriptor}")
    try:
        link = decode(os.readlink(path))
    except OSError:
        return None
    return (_statx(path)[1:] if link.startswith("/") else link), link


def is_unique(link: str) -> bool:
    """Whether its link has an inode number in it, which the next socket or pipe will not have."""
    return link.startswith(("socket:", "pipe:"))


def _endpoint(text: bytes) -> tuple[str, int]:
    """The kernel prints an address as 32-bit words in the machine's byte order, and all of it in hex."""
    words, _, port = text.decode().partition(":")
    raw = b"".join(bytes.fromhex(words[at : at + 8])[::-1] for at in range(0, len(words), 8))
    address = ipaddress.ip_address(raw)
    return str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)


def tcp_connections(process: Process, links: set[str]) -> dict[str, str]:
    """Describes those of these links that are TCP sockets, without the ports that are picked at random."""
    rows = []
    for table in ("net/tcp", "net/tcp6"):
        with contextlib.suppress(OSError):
            rows += [line.split() for line in process.read_file(table).splitlines()[1:]]
    served = {int(row[_LOCAL][-4:], 16) for row in rows if int(row[_STATE], 16) == _LISTENING}
    described = {}
    for row in rows:
        if (link := f"socket:[{int(row[_INODE])}]") in links:
            (_, port), (peer, peer_port) = _endpoint(row[_LOCAL]), _endpoint(row[_PEER])
            state = int(row[_STATE], 16)
            where = f"from {peer} to port {port}" if port in served else f"to {peer} port {peer_port}"
            described[link] = (
                "listening TCP socket"
                if state == _LISTENING
                else f"TCP connection {where}, {_TCP_STATES.get(state, 'closing')}"
            )
    return described


def describe(directory: str, descriptor: int, link: str) -> str:
    """A name that descriptors of the same sort share, such as "UDP socket", "eventfd" or a file's path."""
    if link.startswith("socket:"):
        try:
            protocol = os.getxattr(f"{directory}/{descriptor}", "system.sockprotoname")
        except OSError:
            return "socket"
        return decode(protocol).rstrip("\0").partition("-")[0] + " socket"
    if link.startswith("anon_inode:"):
        return link.partition(":")[2].strip("[]")
    return link if link.startswith("/") else link.partition(":[")[0]
