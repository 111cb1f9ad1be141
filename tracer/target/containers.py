"""Finds a container's processes by its control group, which every runtime names after the container's id."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from tracer.target.table import Entry

# Such as docker-ID.scope, libpod-ID.scope, cri-containerd-ID.scope or the bare ID.
# The group of a container's monitor, conmon, has the id too.
_GROUP = re.compile(r"(?!.*conmon)(?:.*[-:])?([0-9a-f]{64})(?:\.scope)?$")
_USERS_OWN = re.compile(r"user@\d+\.service$")
# What a runtime keeps running beside the work. None is the user's code, and to stop a FUSE server would stop
# whatever reads from it.
_HELPER = re.compile(
    rb".*/((apptainer|singularity)/bin/starter(-suid)?|squashfuse(_ll)?|fuse-overlayfs|fuse2fs|gocryptfs"
    rb"|tini|docker-init|catatonit|dumb-init)$"
)


class Container(NamedTuple):
    id: str
    path: tuple[str, ...]  # of its control group

    @property
    def is_rootless(self) -> bool:
        """Then a user chose its id, and could have chosen another container's."""
        return any(map(_USERS_OWN.match, self.path))


def is_a_runtimes_helper(entry: Entry) -> bool:
    return bool(_HELPER.match(entry.executable()))


def containers_called(start_of_id: str, table: Iterable[Entry]) -> dict[Container, list[Entry]]:
    """Those whose id begins so, with their processes. Root's hide a user's."""
    found: dict[Container, list[Entry]] = {}
    for entry in table:
        inside = (
            Container(named[1], tuple(path[: depth + 1]))
            for path in entry.control_groups()
            for depth, named in enumerate(map(_GROUP.match, path))
            if named and named[1].startswith(start_of_id)
        )
        if container := next(inside, None):
            found.setdefault(container, []).append(entry)
    return {each: members for each, members in found.items() if not each.is_rootless} or found
