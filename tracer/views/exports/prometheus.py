"""Offers a run to Prometheus: as a file for node_exporter, or over HTTP."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterable
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, generate_latest, start_http_server
from prometheus_client.registry import Collector

from tracer.errors import LeaktopError
from tracer.model import Snapshot
from tracer.text import printable
from tracer.views.exports.metrics import Metrics
from tracer.views.exports.status_file import StatusFile

_LOOPBACK = "127.0.0.1"


class _Collector(Collector):
    """Does its work when it is scraped, not when a snapshot comes."""

    def __init__(self, **labels: str) -> None:
        self.snapshot: Snapshot | None = None
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._metrics = Metrics(**labels)
        self._lock = threading.Lock()

    def collect(self) -> Iterable[Metric]:
        with self._lock:
            return self._metrics.of(self.snapshot) if self.snapshot else []

    def render(self, snapshot: Snapshot) -> bytes:
        self.snapshot = snapshot
        return generate_latest(self.registry)


def render(snapshot: Snapshot) -> bytes:
    return _Collector().render(snapshot)


class Exporter:
    def __init__(self, textfile: str | os.PathLike[str] | None = None, listen: str | None = None) -> None:
        self._file = None
        self._served = _Collector()
        self._server = None
        if textfile is not None:
            # node_exporter merges its files, and refuses series that two of them have.
            collector = _Collector(textfile=printable(Path(textfile).stem))
            self._file = StatusFile(textfile, collector.render)
        if listen is not None:
            host, port = parse_address(listen)
            try:
                self._server, _ = start_http_server(port, host, self._served.registry)
            except (OSError, UnicodeError) as error:
                cause = getattr(error, "strerror", None) or error
                remedy = "Choose a free port, and an address of this host."
                raise LeaktopError(f"cannot listen on {host} port {port}: {cause}", remedy) from None
            self._server.handle_error = lambda *_: None  # type: ignore[method-assign]  # a client hung up

    @property
    def url(self) -> str | None:
        if self._server is None:
            return None
        host, port = self._server.socket.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"

    @property
    def problem(self) -> str | None:
        return self._file.problem if self._file else None

    def add(self, snapshot: Snapshot) -> None:
        self._served.snapshot = snapshot
        if self._file:
            self._file.add(snapshot)

    def close(self) -> None:
        if self._file:
            self._file.close()
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None


def parse_address(address: str) -> tuple[str, int]:
    """Loopback unless a host is named."""
    match = re.fullmatch(r"(?:(?:\[([^\]]+)\]|([^:\[\]]*)):)?([0-9]{1,5})", str(address))
    if not match or int(match[3]) > 65535:
        raise LeaktopError(f"{address!r} is not [HOST:]PORT", "Try 9477, 192.0.2.7:9477 or [::1]:9477.")
    return match[1] or match[2] or _LOOPBACK, int(match[3])
