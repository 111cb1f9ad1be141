"""Reads a file that even root is refused, because a user has mounted it with FUSE.

That is how Apptainer mounts an image. The kernel lets only that user in, or only processes in the user's own
namespace. So a helper becomes the user, enters the namespace, and copies the file into leaktop's memory. The
user controls both the helper and the server behind the mount, so the copy has limits on its time and size.
"""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import time
from typing import BinaryIO

from tracer.target.memory_file import memory_file
from tracer.target.process import Process
from tracer.text import format_bytes

_PATIENCE_SECONDS = 10.0  # for one file; squashfuse unpacks about a hundred megabytes a second
_CHUNK_BYTES = 1 << 20


def _receive(source: int, copy: BinaryIO, most_bytes: int) -> None:
    deadline, news = time.monotonic() + _PATIENCE_SECONDS, select.poll()
    news.register(source)
    while (left := deadline - time.monotonic()) > 0 and news.poll(1000 * left):
        if not (chunk := os.read(source, _CHUNK_BYTES)):
            return copy.flush()
        if copy.tell() + len(chunk) > most_bytes:
            raise OSError(f"it is on a user's FUSE mount, and only {format_bytes(most_bytes)} more is copied")
        copy.write(chunk)
    raise TimeoutError("the user's FUSE mount that it is on does not answer")


def copy_as_its_user(process: Process, handle: int, most_bytes: int) -> BinaryIO:
    """`handle` is an O_PATH descriptor of a file that the process has mapped. Raises OSError."""
    status = process.status()
    user, group = (int(status[name].split()[0]) for name in ("Uid", "Gid"))
    command, passed = ["cat", f"/proc/self/fd/{handle}"], [handle]
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as unless_whole:
        namespace = stack.enter_context(open(process.path("ns/user"), "rb", buffering=0)).fileno()
        if not os.path.samestat(os.fstat(namespace), os.stat("/proc/self/ns/user")):
            command = ["nsenter", f"--user=/proc/self/fd/{namespace}", "--preserve-credentials", *command]
            passed.append(namespace)
        copy = unless_whole.enter_context(memory_file("leaktop-module"))
        # It is the user before it enters, and has no terminal, environment or folder of root's.
        helper = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=passed,
            user=user,
            group=group,
            extra_groups=[],
            env={"PATH": os.defpath},
            cwd="/",
            start_new_session=True,
        )
        assert helper.stdout
        stack.enter_context(helper.stdout)
        stack.callback(helper.kill)  # and no wait, as a request that the server sits on outlasts a kill
        _receive(helper.stdout.fileno(), copy, most_bytes)
        with contextlib.suppress(subprocess.TimeoutExpired):
            helper.wait(_PATIENCE_SECONDS)
        if helper.returncode != 0:
            raise OSError("its file system lets in neither root nor the process's own user")
        unless_whole.pop_all()
    return copy
